"""Metrics as a function of the tape's events. What is unknown is absent, never 0."""

import functools
import math
import statistics
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, compress
from operator import iconcat, itemgetter, mul, truediv
from typing import Any

from skerry.storage.event_log import Event
from skerry.telemetry.eval_scores import EvalScores, Tally

Row = dict[str, float]
Summary = dict[str, Any]  # of one group: see `store.summarize`
SCORED_DROPS = {"dynamic_filter", "stale"}  # such groups' rewards say as much about the policy as any


class Columns(dict[str, list[Any]]):
    """Each quantity over the usable episodes of some groups. It is put together when it is first asked for."""

    def __init__(self, groups: Sequence[Summary]) -> None:
        self.groups, reasons = groups, _joined(map(itemgetter("drop_reason"), groups))
        self.drops = [*filter(None, reasons)]
        self._is_usable = [not reason for reason in reasons] if self.drops else None

    def __missing__(self, name: str) -> list[Any]:
        return self.setdefault(name, self._usable(map(itemgetter(name), self.groups)))

    def part(self, name: str) -> list[float]:
        values = self._usable(group["parts"].get(name) or [None] * len(group["reward"]) for group in self.groups)
        return [value for value in values if value is not None] if None in values else values

    def _usable(self, lists: Iterable[list[Any]]) -> list[Any]:
        return [*compress(_joined(lists), self._is_usable)] if self._is_usable else _joined(lists)


class MetricsReader:
    """Takes events in order, and gives metrics. It holds only the groups that are still open.

    If a line of the log is lost, a step's metrics cover the groups that are known.
    """

    def __init__(self) -> None:
        self._open: dict[str, Summary] = {}
        self._started: dict[str, float] = {}
        self._dropped: list[tuple[str, Summary]] = []
        self._threshold = 1.0
        self._scores = EvalScores()
        self.stride = 1  # only each such step gets the metrics of its episodes, which take most of the time

    def feed(self, event: Event) -> Row | None:
        """The metrics that this event completes, with their step."""
        match event["event"]:
            case "group_started":
                self._started[event["group"]] = event["time"]
            case "group_settled":
                self._open[event["group"]] = event
            case "group_dropped":
                self._started.pop(event["group"], None)
                self._dropped.append((event["reason"], self._open.pop(event["group"], {})))
            case "run_started" | "run_resumed":
                self._threshold = event["success_threshold"]
            case "step_trained":
                return self._step(event)
            case "round_merged":
                names = ("pool", "groups", "bytes_in", "bytes", "seconds")
                row = {f"islands/{name}": event[name] for name in names}
                return {"step": event["round"], "islands/pushes": len(event["shares"])} | row
            case "evaluated":
                self._scores.feed(event)
                found = eval_metrics(event["set"], event["groups"], self._threshold, self._scores.lowest)
                return {"step": event["version"]} | found
            case "loss_measured":
                name, errors = f"eval/{event['set']}", event["errors"] / event["rows"]
                return _known({"step": event["version"], f"{name}-loss": event["loss"], f"{name}-error_ratio": errors})
        return None

    def revise(self, by_step: dict[int, Row]) -> None:
        """Bring earlier evaluations' scores up to date: their failures count as the lowest score seen by now."""
        for step, name, score in self._scores.with_failures():
            by_step[step][f"eval/{name}"] = score

    def _step(self, event: Event) -> Row:
        trained = [self._open.pop(group) for group in event["groups"] if group in self._open]
        starts = [self._started.pop(group) for group in event["groups"] if group in self._started]
        dropped, self._dropped = self._dropped, []
        also_scored = [group for reason, group in dropped if reason in SCORED_DROPS and group]
        columns = Columns(trained)
        reasons = columns.drops + [r for _, group in dropped for r in group.get("drop_reason", ()) if r]
        drops = Counter([reason for reason, _ in dropped] + [r for r in reasons if r != "prompt_too_long"])
        staleness = [
            event["step"] - 1 - group["oldest_version"] for group in trained if group["oldest_version"] is not None
        ]
        row: dict[str, float | None] = {}
        if event["step"] % self.stride == 0:
            row |= _reward_metrics(Columns(trained + also_scored) if also_scored else columns, self._threshold)
            row |= _episode_metrics(columns, self._threshold)
        row |= (
            {f"rollout/dropped/{reason}": count for reason, count in sorted(drops.items())}
            | {"rollout/staleness/mean": _mean(staleness), "rollout/staleness/max": max(staleness, default=None)}
            | _train_metrics(event["report"])
            | _critic_metrics(event["report"].get("critic"))
            | _perf_metrics(event, columns, starts)
        )
        return {"step": event["step"]} | _known(row)


def rows(events: Iterable[Event]) -> list[Row]:
    """One row a step. An evaluation joins the row of the version that it scored, which before training is 0."""
    reader, by_step = MetricsReader(), defaultdict[int, Row](dict)
    for row in filter(None, map(reader.feed, events)):
        by_step[int(row["step"])] |= row
    reader.revise(by_step)
    return [by_step[step] for step in sorted(by_step)]


def eval_metrics(name: str, groups: Sequence[Summary], threshold: float, lowest: float = 0.0) -> Row:
    """The metrics of one evaluation.

    An episode that failed is shown as an error. It and a spoiled one count as the lowest score of this evaluation, or
    as `lowest` if that is lower.
    """
    tally = Tally.of(groups)
    rewards = [reward for group in groups for reward in group["reward"]]
    scored, columns = [reward for reward in rewards if reward is not None], Columns(groups)
    successes = [[-math.inf if value is None else value for value in group["success"]] for group in groups]
    return _known(
        {
            f"eval/{name}": tally.mean(min(lowest, tally.lowest)),
            **{f"eval/{name}-pass@{k}": value for k, value in pass_at_k(successes, threshold).items()},
            f"eval/{name}-error_ratio": (len(rewards) - len(scored)) / len(rewards),
            f"eval/{name}-truncated_ratio": _mean(columns["truncated"]),
            f"eval/{name}-response_len": _mean(columns["tokens"]),
        }
    )


def pass_at_k(groups: Sequence[Sequence[float]], threshold: float) -> dict[int, float]:
    """For K = 1, 2, 4 ... n, over the groups that have at least K episodes."""
    counts = [(len(group), len(group) - bisect_left(sorted(group), threshold)) for group in groups if group]
    largest = max(counts, default=(0, 0))[0]
    ks = tuple(sorted({2**power for power in range(largest.bit_length())} | {largest} - {0}))
    by_k = zip(*(_chances(size, right, ks) for size, right in counts), strict=True)
    known = (chances if None not in chances else [c for c in chances if c is not None] for chances in by_k)
    return {k: math.fsum(chances) / len(chances) for k, chances in zip(ks, known, strict=True)}


@functools.lru_cache(4096)
def _chances(size: int, right: int, ks: tuple[int, ...]) -> tuple[float | None, ...]:
    return tuple(1 - math.comb(size - right, k) / math.comb(size, k) if size >= k else None for k in ks)


def _reward_metrics(columns: Columns, threshold: float) -> dict[str, float | None]:
    if None in columns["reward"]:  # supervised training and distillation need no rewards
        columns = Columns([group for group in columns.groups if None not in Columns([group])["reward"]])
    groups, rewards, samples = columns.groups, columns["reward"], columns["samples"]
    if not groups:
        return {}
    known = [group["success"] for group in groups]
    if columns.drops or None in columns["success"]:
        known = [[value for value in values if value is not None] for values in known]
    return {
        "rollout/episode_raw_reward": _mean(rewards),
        "rollout/raw_reward": _ratio(math.fsum(map(mul, rewards, samples)), sum(samples)),
        **{
            f"rollout/reward/{name}": _mean(columns.part(name))
            for name in dict.fromkeys(chain.from_iterable(g["parts"] for g in groups))
        },
        "rollout/zero_std_ratio": _mean([len({*group["reward"], None}) == 2 for group in groups]),
        **{f"passrate/pass@{k}": value for k, value in pass_at_k(known, threshold).items()},
    }


def _episode_metrics(columns: Columns, threshold: float) -> dict[str, float | None]:
    lengths, successes = columns["tokens"], columns["success"]
    if not lengths:
        return {}
    is_correct, ordered = [success is not None and success >= threshold for success in successes], sorted(lengths)
    correct = [*compress(lengths, is_correct)]
    logprobs = [*compress(columns["logprob"], is_correct)]
    is_known = None not in logprobs and 0 not in correct
    return {
        "rollout/num_episodes": len(lengths),
        "rollout/num_training_samples": sum(columns["samples"]),
        "rollout/response_len/mean": sum(lengths) / len(lengths),
        "rollout/response_len/median": statistics.median(ordered),
        "rollout/response_len/max": ordered[-1],
        "rollout/response_len/min": ordered[0],
        "rollout/truncated_ratio": sum(columns["truncated"]) / len(lengths),
        "rollout/turns": sum(columns["turns"]) / len(lengths),
        "rollout/correct/count": len(correct) if any(success is not None for success in successes) else None,
        "rollout/correct/response_len": _ratio(sum(correct), len(correct)),
        "rollout/correct/neg_log_prob": _ratio(-math.fsum(map(truediv, logprobs, correct)), len(correct))
        if is_known
        else None,
    }


def _train_metrics(report: dict[str, Any]) -> dict[str, float | None]:
    sums = dict(report["token_sums"])
    tokens = int(sums.pop("tokens", None) or 0)
    return {
        "train/loss": None if None in report["losses"] else _mean(report["losses"]),
        "train/grad_norm": None if None in report["grad_norms"] else _mean(report["grad_norms"]),
        "train/lr": report["lr"],
        **{f"train/{name}": _ratio(total, tokens) for name, total in sums.items() if total is not None},
        "train/computed_tokens": tokens,
        "train/skipped_updates": report["skipped_updates"],
    }


def _critic_metrics(report: dict[str, Any] | None) -> dict[str, float | None]:
    if report is None:
        return {}
    found = {name.replace("train/", "train/critic/"): value for name, value in _train_metrics(report).items()}
    return found | {"train/critic/explained_variance": report.get("explained_variance")}


def _perf_metrics(event: Event, trained: Columns, starts: list[float]) -> dict[str, float | None]:
    seconds, report = event["seconds"], event["report"]
    packed = _ratio(report["packed_tokens"], report["unpacked_tokens"])
    ends = [group["time"] for group in trained.groups]
    is_complete = len(starts) == len(ends) == len(event["groups"]) > 0
    return {
        "perf/step_time": seconds["step"],
        "perf/rollout_time": max(ends) - min(starts) if is_complete else None,
        "perf/train_time": seconds["train"],
        "perf/wait_time_ratio": _ratio(seconds["wait"], seconds["step"]),
        "perf/islands_wait_time": seconds.get("islands_wait"),
        "perf/islands_codec_time": seconds.get("islands_codec"),
        "perf/tokens_per_sec": _ratio(sum(trained["tokens"]), seconds["step"]) if is_complete else None,
        "perf/shared_token_ratio": None if packed is None else 1 - packed,
    }


def _joined(lists: Iterable[list[Any]]) -> list[Any]:
    return functools.reduce(iconcat, lists, [])


def _mean(values: Sequence[float]) -> float | None:
    return _ratio(math.fsum(values), len(values))


def _ratio(top: float, bottom: float) -> float | None:
    return top / bottom if bottom else None


def _known(row: dict[str, float | None]) -> Row:
    return {name: value for name, value in row.items() if value is not None}
