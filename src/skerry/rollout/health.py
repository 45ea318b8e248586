"""Whether a finished group can be trained, and whether so much fails that the run must stop."""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from typing import Literal, NamedTuple

from skerry.config import RolloutConfig
from skerry.errors import RunError
from skerry.records import Episode, Group, GroupDrop

# An episode with one of these drop reasons shows no fault in the user's code or services.
HARMLESS_DROPS = (None, "unscored", "prompt_too_long")
ADVICE_BY_DROP_REASON = {
    "dynamic_filter": "In each group all episodes scored the same: the tasks are too hard or too easy. "
    "Change the tasks, raise rollout.group_size or rollout.max_tries, or turn rollout.dynamic_sampling off.",
    "incomplete_group": "Too few episodes of each group had a reward (rollout.min_group_size).",
    "prompt_too_long": "",
}
FEWEST_JUDGED_GROUPS = 4  # however small the batch is

EpisodeStatus = Literal["ok", "error", "timeout"]


def group_drop_reason(group: Group, config: RolloutConfig) -> GroupDrop | None:
    """Why a finished group cannot be trained, or None if it can."""
    usable = group.usable
    if all(episode.drop_reason == "prompt_too_long" for episode in group.episodes):
        return "prompt_too_long"
    if len(usable) < config.min_group_size:
        return "incomplete_group"
    if config.dynamic_sampling and len({episode.success for episode in usable}) == 1:
        return "dynamic_filter"
    return None


class GroupOutcome(NamedTuple):
    """What is kept of a finished group until it is its turn to be counted."""

    drop_reason: GroupDrop | None
    episodes: list[EpisodeStatus]
    has_score: bool


class HealthMonitor:
    """Counts failed episodes and dropped groups, and stops a run that could not learn.

    It counts groups in the order in which they started. Those that fail tend to end first, so in the order in which
    they end, a healthy run can look broken.
    """

    def __init__(self, config: RolloutConfig, notice: Callable[[str], None]) -> None:
        self._config = config
        self._notice = notice
        self._max_drops = config.max_tries * config.groups_per_step  # for one batch
        self._batch_episodes = max(FEWEST_JUDGED_GROUPS, config.groups_per_step) * config.group_size

        self._uncounted: OrderedDict[str, GroupOutcome | None] = OrderedDict()  # by id; None while a group runs
        # The window is long enough that a few tasks on which everything fails do not end a healthy run.
        window = 4 * self._batch_episodes * (config.max_staleness + 1)
        self._recent: deque[EpisodeStatus] = deque(maxlen=window)
        self._recent_counts: Counter[EpisodeStatus] = Counter()
        self._first_errors: dict[str, str] = {}  # by an episode's drop reason or kind of failure
        self._drops_in_batch: Counter[str] = Counter()  # groups by drop reason, since the last full batch
        self._kept_in_batch = 0
        self._unscored_in_a_row = 0  # kept groups in which no episode had a score

    def group_started(self, group_id: str) -> None:
        self._uncounted[group_id] = None

    def group_cancelled(self, group_id: str) -> None:
        self._uncounted.pop(group_id, None)

    def group_settled(self, group: Group, drop_reason: GroupDrop | None, is_batch_ready: bool) -> None:
        """Count a group that has ended. Raises if the run would only go on failing.

        While a batch is ready to be trained, the run is not stopped for lack of a further one.
        """
        for episode in group.episodes:
            self._report_first_of_its_kind(episode)

        statuses = [_status(episode) for episode in group.episodes]
        has_score = any(episode.failure is None for episode in group.usable)
        self._uncounted[group.id] = GroupOutcome(drop_reason, statuses, has_score)
        self._count_in_order()

        if drop_reason and self._drops_in_batch.total() >= self._max_drops and not is_batch_ready:
            raise self.no_batch_error("No batch could be filled within rollout.max_tries")

    def check_ending(self) -> None:
        """Raise if every episode failed, in a run that was too short to be stopped for that."""
        if self._recent and not self._recent_counts["ok"]:
            raise self._failures_error(len(self._recent))

    def no_batch_error(self, problem: str) -> RunError:
        """The error for a run that has no batch to train on. Its message begins with `problem`."""
        if not self._drops_in_batch:
            return RunError(f"{problem}: no task was left to draw. See data.train, epochs and steps.")

        drops = self._drops_in_batch.most_common()
        counts = ", ".join(f"{count} as {reason}" for reason, count in drops)
        main_reason, _ = drops[0]
        any_error = next(iter(self._first_errors.values()), "")
        sentences = [
            f"{problem}: groups were dropped, {counts}.",
            ADVICE_BY_DROP_REASON[main_reason],
            self._first_errors.get(main_reason) or any_error,
        ]
        return RunError(" ".join(sentence for sentence in sentences if sentence))

    def _report_first_of_its_kind(self, episode: Episode) -> None:
        """Show the user the first episode that is dropped, or fails, for each reason."""
        reason = episode.drop_reason or episode.failure
        if reason is None or reason in self._first_errors:
            return

        self._first_errors[reason] = episode.error or f"An episode was {reason}."
        fate = f"dropped as {reason}" if episode.drop_reason else f"trained as a failure (agent.on_{reason})"
        self._notice(f"The first episode to be {fate}: {episode.error or 'see the metrics page.'}")

    def _count_in_order(self) -> None:
        """Count the finished groups, up to the oldest that is still running."""
        # One group that hangs must not let the others fail without end. Once this many wait behind it, it is passed
        # over, and it queues again when it ends.
        max_uncounted = self._max_drops * (self._config.max_staleness + 1)
        while self._uncounted:
            oldest = next(iter(self._uncounted.values()))
            if oldest is None and len(self._uncounted) <= max_uncounted:
                return

            self._uncounted.popitem(last=False)
            if oldest is not None:
                self._count_episodes(oldest.episodes)
                self._count_group(oldest)

    def _count_episodes(self, statuses: list[EpisodeStatus]) -> None:
        """Add to the window of recent episodes. Raises if all of a batch failed, or most of a full window."""
        for status in statuses:
            if len(self._recent) == self._recent.maxlen:
                self._recent_counts[self._recent[0]] -= 1
            self._recent.append(status)
            self._recent_counts[status] += 1

        total = len(self._recent)
        if total >= self._batch_episodes and not self._recent_counts["ok"]:
            raise self._failures_error(total)
        # Timeouts do not count here: while some episodes finish, training teaches the model to avoid them.
        errors = self._recent_counts["error"]
        if total == self._recent.maxlen and 2 * errors > total:
            raise self._failures_error(errors)

    def _count_group(self, outcome: GroupOutcome) -> None:
        """Count a group towards the next batch. Raises if many in a row were kept without any score."""
        if outcome.drop_reason:
            self._drops_in_batch[outcome.drop_reason] += 1
            return

        self._kept_in_batch += 1
        if self._kept_in_batch == self._config.groups_per_step:
            self._kept_in_batch = 0
            self._drops_in_batch.clear()

        self._unscored_in_a_row = 0 if outcome.has_score else self._unscored_in_a_row + 1
        if self._unscored_in_a_row >= max(FEWEST_JUDGED_GROUPS, self._max_drops):
            causes = " ".join(self._first_errors[kind] for kind in ("limit", "timeout") if kind in self._first_errors)
            raise RunError(
                f"No episode of the last {self._unscored_in_a_row} groups had a score, so nothing is learnt. {causes} "
                "Raise that limit, or give easier tasks. To go on for longer, raise rollout.max_tries."
            )

    def _failures_error(self, failures: int) -> RunError:
        """The error for a run in which too many episodes fail, with the first real fault."""
        harmless = (*HARMLESS_DROPS, "limit")
        first = next(error for reason, error in self._first_errors.items() if reason not in harmless)
        return RunError(f"{failures} of the last {len(self._recent)} episodes failed. The first failure:\n{first}")


def _status(episode: Episode) -> EpisodeStatus:
    """How an episode counts. A timeout for which the user has set a reward is expected, and so is "ok"."""
    if episode.drop_reason not in HARMLESS_DROPS:
        return "error"
    return "timeout" if episode.has_timed_out_unscored else "ok"
