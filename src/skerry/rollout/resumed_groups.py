"""What a resume does with the groups that had finished at its checkpoint, and were waiting to be trained."""

from skerry.config import RolloutConfig
from skerry.rollout.ledger import Ledger
from skerry.rollout.plan import Plan


def review_resumed_groups(ledger: Ledger, plan: Plan, config: RolloutConfig, is_outdated: bool) -> None:
    """Keep the groups that can still be trained under the present settings, and put the others' tasks back.

    `is_outdated` says that the groups were sampled or scored in another way than they would be now.
    """
    kept = 0
    outdated = 0
    for group in list(ledger.open.values()):
        training_step = ledger.step + 1 + kept // config.groups_per_step
        is_past_last_task = plan.positions is not None and group.task.position >= plan.positions
        is_past_last_step = plan.steps is not None and training_step > plan.steps
        is_too_old = training_step > group.version + config.max_staleness + 1

        if is_past_last_task or is_past_last_step:
            ledger.drop(group, "surplus")
        elif is_outdated or is_too_old:
            ledger.drop(group, "outdated")
            outdated += 1
        else:
            # The episode store has the row only as JSON can hold it, so dates and bytes would have lost their types.
            group.task = plan.task_at(group.task.position)
            kept += 1

    if outdated:
        ledger.notice(f"{outdated} waiting groups are drawn again, since the settings, the reward or Skerry changed.")
    if plan.positions is not None:
        ledger.defer(from_position=plan.positions)
