"""Whether a settled group can be trained, and whether so much fails that the run must stop."""

from collections import Counter, deque
from collections.abc import Callable

from skerry.config import RolloutConfig
from skerry.errors import RunError
from skerry.records import Group, GroupDrop

NOT_FAILURES = (None, "unscored", "prompt_too_long")
ADVICE = {
    "dynamic_filter": "In each group all episodes scored the same: the tasks are too hard or too easy. "
    "Change the tasks, raise rollout.group_size or rollout.max_tries, or turn rollout.dynamic_sampling off.",
    "incomplete_group": "Too few episodes of each group had a reward (rollout.min_group_size).",
    "prompt_too_long": "",
}


class Triage:
    def __init__(self, config: RolloutConfig, notice: Callable[[str], None]) -> None:
        self._config, self._notice = config, notice
        self._batch_episodes = max(4, config.groups_per_step) * config.group_size
        # Long enough that a few tasks on which everything fails do not end a healthy run.
        self._failed: deque[bool] = deque(maxlen=4 * self._batch_episodes * (config.max_staleness + 1))
        self._failures = 0
        self._first_errors: dict[str, str] = {}
        self._drops: Counter[str] = Counter()

    def verdict(self, group: Group) -> GroupDrop | None:
        usable = group.usable
        if all(episode.drop_reason == "prompt_too_long" for episode in group.episodes):
            return "prompt_too_long"
        if len(usable) < self._config.min_group_size:
            return "incomplete_group"
        if self._config.dynamic_sampling and len({episode.success for episode in usable}) == 1:
            return "dynamic_filter"
        return None

    def count(self, group: Group, verdict: GroupDrop | None) -> None:
        """Raises when going on would only spin."""
        for episode in group.episodes:
            if (reason := episode.drop_reason) and reason not in self._first_errors:
                self._first_errors[reason] = episode.error or f"An episode was {reason}."
                self._notice(f"The first episode to be dropped as {reason}: {episode.error or 'see the metrics page.'}")
            self._failures += (reason not in NOT_FAILURES) - (
                len(self._failed) == self._failed.maxlen and self._failed[0]
            )
            self._failed.append(reason not in NOT_FAILURES)
        seen = len(self._failed)
        if self._failures == seen >= self._batch_episodes or (
            seen == self._failed.maxlen and 2 * self._failures > seen
        ):
            first = next(error for reason, error in self._first_errors.items() if reason not in NOT_FAILURES)
            raise RunError(f"{self._failures} of the last {seen} episodes failed. The first failure:\n{first}")
        if verdict is not None:
            self._drops[verdict] += 1
            if self._drops.total() >= self._config.max_tries * self._config.groups_per_step:
                raise self.starved("No batch could be filled within rollout.max_tries")

    def batch_filled(self) -> None:
        self._drops.clear()

    def starved(self, what: str) -> RunError:
        counts = ", ".join(f"{count} as {reason}" for reason, count in self._drops.most_common())
        reason = self._drops.most_common(1)[0][0]
        cause = self._first_errors.get(reason) or next(iter(self._first_errors.values()), "")
        return RunError(
            f"{what}: groups were dropped, {counts}. {ADVICE[reason]} {cause}".replace("  ", " ", 1).strip()
        )
