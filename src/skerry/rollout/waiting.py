"""The finished groups that wait in a checkpoint, under the settings of the start that resumes from it."""

from skerry.config import RolloutConfig
from skerry.rollout.ledger import Ledger
from skerry.rollout.scheduler import Plan


def review(ledger: Ledger, plan: Plan, config: RolloutConfig, is_outdated: bool) -> None:
    """Keep the groups that this start can still train, and give the others' tasks back.

    `is_outdated` says that they were sampled or scored in another way than this start would.
    """
    kept = 0
    outdated = 0
    for group in list(ledger.open.values()):
        step = ledger.step + 1 + kept // config.groups_per_step  # that would train it
        is_past_last_task = plan.positions is not None and group.task.position >= plan.positions
        is_past_last_step = plan.steps is not None and step > plan.steps
        if is_past_last_task or is_past_last_step:
            ledger.drop(group, "surplus")
        elif is_outdated or step > group.version + config.max_staleness + 1:
            ledger.drop(group, "outdated")
            outdated += 1
        else:
            group.task = plan.task_at(group.task.position)  # the store has a row only as JSON can hold it
            kept += 1
    if outdated:
        ledger.notice(f"{outdated} waiting groups are drawn again, since the settings, the reward or Skerry changed.")
    if plan.positions is not None:
        ledger.defer(from_position=plan.positions)
