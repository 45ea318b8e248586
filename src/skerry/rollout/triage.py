"""Whether a settled group can be trained, and whether so much fails that the run must stop."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from typing import Literal, NamedTuple

from skerry.config import RolloutConfig
from skerry.errors import RunError
from skerry.records import Episode, Group, GroupDrop

NOT_ERRORS = (None, "unscored", "prompt_too_long")
ADVICE = {
    "dynamic_filter": "In each group all episodes scored the same: the tasks are too hard or too easy. "
    "Change the tasks, raise rollout.group_size or rollout.max_tries, or turn rollout.dynamic_sampling off.",
    "incomplete_group": "Too few episodes of each group had a reward (rollout.min_group_size).",
    "prompt_too_long": "",
}
Health = Literal["well", "error", "timeout"]


class Outcome(NamedTuple):
    """What is kept of a settled group until it is its turn to be judged."""

    verdict: GroupDrop | None
    episodes: list[Health]
    has_score: bool


class Triage:
    """The judge of a run's health.

    It takes groups in the order in which they started. Those that fail tend to end first, so in the order of
    their ends a healthy run can look sick.
    """

    def __init__(self, config: RolloutConfig, notice: Callable[[str], None]) -> None:
        self._config = config
        self._notice = notice
        self._queue: OrderedDict[str, Outcome | None] = OrderedDict()  # None while a group runs
        self._most_drops = config.max_tries * config.groups_per_step
        self._batch_episodes = max(4, config.groups_per_step) * config.group_size
        # Long enough that a few tasks on which everything fails do not end a healthy run.
        self._recent: deque[Health] = deque(maxlen=4 * self._batch_episodes * (config.max_staleness + 1))
        self._recent_counts: Counter[Health] = Counter()
        self._first_causes: dict[str, str] = {}  # by drop reason or kind of failure
        self._drops: Counter[str] = Counter()  # since the last full batch
        self._kept = 0  # groups, since the last full batch
        self._without_score = 0  # kept groups in a row

    def verdict(self, group: Group) -> GroupDrop | None:
        """Why the group cannot be trained, or None if it can."""
        usable = group.usable
        if all(episode.drop_reason == "prompt_too_long" for episode in group.episodes):
            return "prompt_too_long"
        if len(usable) < self._config.min_group_size:
            return "incomplete_group"
        if self._config.dynamic_sampling and len({episode.success for episode in usable}) == 1:
            return "dynamic_filter"
        return None

    def started(self, group: str) -> None:
        self._queue[group] = None

    def cancelled(self, group: str) -> None:
        self._queue.pop(group, None)

    def settled(self, group: Group, verdict: GroupDrop | None, is_batch_waiting: bool) -> None:
        """Count a group that has ended. Raises when going on would only spin."""
        for episode in group.episodes:
            self._note_cause(episode)
        has_score = any(episode.failure is None for episode in group.usable)
        self._queue[group.id] = Outcome(verdict, list(map(_health, group.episodes)), has_score)
        while self._queue:
            oldest = next(iter(self._queue.values()))
            # One group that hangs must not let the others spin without end. It queues again when it settles.
            if oldest is None and len(self._queue) <= self._most_drops * (self._config.max_staleness + 1):
                break
            self._queue.popitem(last=False)
            if oldest is not None:
                self._count_episodes(oldest.episodes)
                self._count_group(oldest)
        if verdict and self._drops.total() >= self._most_drops and not is_batch_waiting:
            raise self.starved("No batch could be filled within rollout.max_tries")

    def check_ending(self) -> None:
        """Raises if every episode of a run failed, though it was too short to be stopped for that."""
        if self._recent and not self._recent_counts["well"]:
            raise self._sick(len(self._recent))

    def starved(self, what: str) -> RunError:
        """The error for a run that has no batch to train on."""
        if not self._drops:
            return RunError(f"{what}: no task was left to draw. See data.train, epochs and steps.")
        counts = ", ".join(f"{count} as {reason}" for reason, count in self._drops.most_common())
        reason = self._drops.most_common(1)[0][0]
        cause = self._first_causes.get(reason) or next(iter(self._first_causes.values()), "")
        return RunError(" ".join(filter(None, [f"{what}: groups were dropped, {counts}.", ADVICE[reason], cause])))

    def _note_cause(self, episode: Episode) -> None:
        reason = episode.drop_reason or episode.failure
        if reason is None or reason in self._first_causes:
            return
        self._first_causes[reason] = episode.error or f"An episode was {reason}."
        fate = f"dropped as {reason}" if episode.drop_reason else f"trained as a failure (agent.on_{reason})"
        self._notice(f"The first episode to be {fate}: {episode.error or 'see the metrics page.'}")

    def _count_episodes(self, episodes: list[Health]) -> None:
        recent, counts = self._recent, self._recent_counts
        for health in episodes:
            if len(recent) == recent.maxlen:
                counts[recent[0]] -= 1
            recent.append(health)
            counts[health] += 1
        if not counts["well"] and len(recent) >= self._batch_episodes:
            raise self._sick(len(recent))
        # Timeouts do not count here: while some episodes finish, training teaches the model to avoid them.
        if len(recent) == recent.maxlen and 2 * counts["error"] > len(recent):
            raise self._sick(counts["error"])

    def _count_group(self, outcome: Outcome) -> None:
        if outcome.verdict:
            self._drops[outcome.verdict] += 1
            return
        self._kept += 1
        if self._kept == self._config.groups_per_step:
            self._kept = 0
            self._drops.clear()
        self._without_score = 0 if outcome.has_score else self._without_score + 1
        if self._without_score >= max(4, self._most_drops):
            causes = " ".join(self._first_causes[kind] for kind in ("limit", "timeout") if kind in self._first_causes)
            raise RunError(
                f"No episode of the last {self._without_score} groups had a score, so nothing is learnt. {causes} "
                "Raise that limit, or give easier tasks. To go on for longer, raise rollout.max_tries."
            )

    def _sick(self, failures: int) -> RunError:
        first = next(cause for reason, cause in self._first_causes.items() if reason not in (*NOT_ERRORS, "limit"))
        return RunError(f"{failures} of the last {len(self._recent)} episodes failed. The first failure:\n{first}")


def _health(episode: Episode) -> Health:
    """A timeout for which the user has named a reward is expected, and so no sign of sickness."""
    if episode.drop_reason not in NOT_ERRORS:
        return "error"
    return "timeout" if episode.has_timed_out_unscored else "well"
