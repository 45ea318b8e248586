"""A run's metrics, computed from its events. docs/metrics.md defines each one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from skerry.storage.events import (
    Evaluated,
    Event,
    GroupDropped,
    GroupSettled,
    GroupStarted,
    LossMeasured,
    RoundMerged,
    Start,
    StepTrained,
)
from skerry.storage.reports import StepReport, UpdateReport
from skerry.telemetry.episode_metrics import (
    UsableEpisodes,
    are_all_known,
    eval_metrics,
    length_metrics,
    reward_metrics,
)
from skerry.telemetry.eval_scores import EvalScores
from skerry.telemetry.metric_rows import DraftRow, Row, mean, ratio, without_unknown

# A group that is dropped for one of these says as much about the policy as any, so its rewards count.
SCORED_DROPS = {"dynamic_filter", "stale"}

# A dropped group's reason, and its summary if it had settled.
Drop = tuple[str, GroupSettled | None]


class MetricsReader:
    """Turns a run's events into metrics, one event at a time. It holds only the groups that are still open.

    If a line of the log is lost, a step's metrics cover the groups that are known.
    """

    def __init__(self) -> None:
        self.stride = 1  # only every such step gets the metrics of its episodes, which take most of the time
        self._start_times: dict[str, float] = {}  # by group
        self._settled: dict[str, GroupSettled] = {}  # by group
        self._drops: list[Drop] = []  # since the last step
        self._success_threshold = 1.0
        self._eval_scores = EvalScores()

    def feed(self, event: Event) -> Row | None:
        """Take the run's next event, and return the metrics that it completes, if any, with their "step"."""
        match event:
            case GroupStarted():
                self._start_times[event.group] = event.time
            case GroupSettled():
                self._settled[event.group] = event
            case GroupDropped():
                self._start_times.pop(event.group, None)
                self._drops.append((event.reason, self._settled.pop(event.group, None)))
            case StepTrained():
                return self._step_metrics(event)
            case Start():
                self._success_threshold = event.success_threshold
            case RoundMerged():
                return _round_metrics(event)
            case Evaluated():
                self._eval_scores.feed(event)
                row = eval_metrics(event.set, event.groups, self._success_threshold, self._eval_scores.lowest)
                return {"step": event.version, **row}
            case LossMeasured():
                return _held_out_loss_metrics(event)
        return None

    def revise(self, rows_by_step: Mapping[int, Row]) -> None:
        """Bring earlier evaluations' scores up to date: their failures count as the lowest score seen by now."""
        for step, name, score in self._eval_scores.with_failures():
            rows_by_step[step][f"eval/{name}"] = score

    def _step_metrics(self, event: StepTrained) -> Row:
        """The metrics of a training step. Its groups, and those dropped since the last step, are then forgotten."""
        trained = [self._settled.pop(group) for group in event.groups if group in self._settled]
        start_times = [self._start_times.pop(group) for group in event.groups if group in self._start_times]
        drops = self._drops
        self._drops = []

        episodes = UsableEpisodes(trained)
        row: DraftRow = {"step": event.step}
        if event.step % self.stride == 0:
            also_scored = [group for reason, group in drops if group is not None and reason in SCORED_DROPS]
            scored = UsableEpisodes(trained + also_scored) if also_scored else episodes
            row |= reward_metrics(scored, self._success_threshold)
            row |= length_metrics(episodes, self._success_threshold)

        row |= _drop_metrics(drops, episodes)
        row |= _staleness_metrics(event.step, trained)
        row |= _trainer_metrics(event.report)
        row |= _speed_metrics(event, episodes, start_times, end_times=[group.time for group in trained])
        return without_unknown(row)


def rows(events: Iterable[Event]) -> list[Row]:
    """A run's metrics, one row a step.

    An evaluation joins the row of the version that it scored, which before training is 0.
    """
    reader = MetricsReader()
    rows_by_step: defaultdict[int, Row] = defaultdict(dict)
    for event in events:
        if row := reader.feed(event):
            rows_by_step[int(row["step"])] |= row

    reader.revise(rows_by_step)
    return [rows_by_step[step] for step in sorted(rows_by_step)]


def _drop_metrics(drops: Sequence[Drop], trained: UsableEpisodes) -> DraftRow:
    """How many groups, or single episodes, were dropped for each reason."""
    if not drops and not trained.drop_reasons:
        return {}

    dropped = UsableEpisodes([group for _, group in drops if group is not None])
    counts = Counter(trained.drop_reasons + dropped.drop_reasons)
    del counts["prompt_too_long"]  # it drops the whole group, which is counted once, below
    counts.update(reason for reason, _ in drops)
    return {f"rollout/dropped/{reason}": count for reason, count in sorted(counts.items())}


def _staleness_metrics(step: int, groups: Sequence[GroupSettled]) -> DraftRow:
    """By how many versions each group's oldest token lags behind the policy that the step began with."""
    version = step - 1
    lags = [version - group.oldest_version for group in groups if group.oldest_version is not None]
    return {
        "rollout/staleness/mean": mean(lags),
        "rollout/staleness/max": max(lags, default=None),
    }


def _trainer_metrics(report: StepReport) -> DraftRow:
    row = _update_metrics("train", report)
    if report.critic is not None:
        row |= _update_metrics("train/critic", report.critic)
        row["train/critic/explained_variance"] = report.critic.explained_variance
    return row


def _update_metrics(prefix: str, report: UpdateReport) -> DraftRow:
    """The metrics of one model's optimizer updates, under names that start with `prefix`."""
    row: DraftRow = {
        f"{prefix}/loss": mean(report.losses) if are_all_known(report.losses) else None,
        f"{prefix}/grad_norm": mean(report.grad_norms) if are_all_known(report.grad_norms) else None,
        f"{prefix}/lr": report.lr,
    }

    token_count = int(report.token_sums.get("tokens") or 0)
    for name, total in report.token_sums.items():
        if name != "tokens" and total is not None:
            row[f"{prefix}/{name}"] = ratio(total, token_count)

    row[f"{prefix}/computed_tokens"] = token_count
    row[f"{prefix}/skipped_updates"] = report.skipped_updates
    return row


def _speed_metrics(
    event: StepTrained, episodes: UsableEpisodes, start_times: Sequence[float], end_times: Sequence[float]
) -> DraftRow:
    """The `perf/` metrics. Those that depend on the groups are unknown if the log has lost a line of any."""
    seconds = event.seconds
    has_every_group = bool(event.groups) and len(start_times) == len(end_times) == len(event.groups)
    computed_share = ratio(event.report.packed_tokens, event.report.unpacked_tokens)
    return {
        "perf/step_time": seconds.step,
        "perf/rollout_time": max(end_times) - min(start_times) if has_every_group else None,
        "perf/train_time": seconds.train,
        "perf/wait_time_ratio": ratio(seconds.wait, seconds.step),
        "perf/islands_wait_time": seconds.islands_wait,
        "perf/islands_codec_time": seconds.islands_codec,
        "perf/tokens_per_sec": ratio(sum(episodes.token_counts()), seconds.step) if has_every_group else None,
        "perf/shared_token_ratio": None if computed_share is None else 1 - computed_share,
    }


def _round_metrics(event: RoundMerged) -> Row:
    """A syncer's metrics, whose step is the round."""
    return {
        "step": event.round,
        "islands/pushes": len(event.shares),
        "islands/pool": event.pool,
        "islands/groups": event.groups,
        "islands/bytes_in": event.bytes_in,
        "islands/bytes": event.bytes,
        "islands/seconds": event.seconds,
    }


def _held_out_loss_metrics(event: LossMeasured) -> Row:
    row: DraftRow = {
        "step": event.version,
        f"eval/{event.set}-loss": event.loss,
        f"eval/{event.set}-error_ratio": event.errors / event.rows,
    }
    return without_unknown(row)
