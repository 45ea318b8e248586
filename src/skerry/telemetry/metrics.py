"""Metrics as a function of the tape's events. What is unknown is absent, never 0."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from skerry.telemetry.tape import Event

Row = dict[str, float]
Summary = dict[str, Any]  # of one group: see `store.summarize`
SCORED_DROPS = {"dynamic_filter", "stale"}  # such groups' rewards say as much about the policy as any


class MetricsReader:
    """Takes events in order. It holds only the groups that are still open."""

    def __init__(self) -> None:
        self._open: dict[str, Summary] = {}
        self._dropped: list[tuple[str, Summary]] = []
        self._threshold = 1.0

    def feed(self, event: Event) -> Row | None:
        """The metrics that this event completes, with their step."""
        match event["event"]:
            case "run_started" | "run_resumed":
                self._threshold = event["success_threshold"]
            case "group_started":
                self._open[event["group"]] = {"started": event["time"]}
            case "group_settled":
                self._open[event["group"]] |= event
            case "group_dropped":
                self._dropped.append((event["reason"], self._open.pop(event["group"])))
            case "step_trained":
                return self._step(event)
            case "round_merged":
                names = ("pool", "groups", "bytes_in", "bytes", "seconds")
                row = {f"islands/{name}": event[name] for name in names}
                return {"step": event["round"], "islands/pushes": len(event["shares"])} | row
            case "evaluated":
                return {"step": event["version"]} | eval_metrics(event["set"], event["groups"], self._threshold)
            case "loss_measured":
                name, errors = f"eval/{event['set']}", event["errors"] / event["rows"]
                return {"step": event["version"], f"{name}-loss": event["loss"], f"{name}-error_ratio": errors}
        return None

    def _step(self, event: Event) -> Row:
        trained = [self._open.pop(group) for group in event["groups"]]
        dropped, self._dropped = self._dropped, []
        scored = trained + [group for reason, group in dropped if reason in SCORED_DROPS and "reward" in group]
        everything = trained + [group for _, group in dropped]
        drops = Counter(reason for reason, _ in dropped)
        drops.update(r for group in everything for r in group.get("drop_reason", ()) if r and r != "prompt_too_long")
        staleness = [
            event["step"] - 1 - group["oldest_version"] for group in trained if group["oldest_version"] is not None
        ]
        row = (
            _reward_metrics(scored, self._threshold)
            | _episode_metrics(trained, self._threshold)
            | {f"rollout/dropped/{reason}": count for reason, count in sorted(drops.items())}
            | {"rollout/staleness/mean": _mean(staleness), "rollout/staleness/max": max(staleness, default=None)}
            | _train_metrics(event["report"])
            | _critic_metrics(event["report"].get("critic"))
            | _perf_metrics(event, trained)
        )
        return {"step": event["step"]} | _known(row)


def rows(events: Iterable[Event]) -> list[Row]:
    """One row a step. An evaluation joins the row of the version that it scored, which before training is 0."""
    reader, by_step = MetricsReader(), defaultdict[float, Row](dict)
    for event in events:
        if row := reader.feed(event):
            by_step[row["step"]] |= row
    return [by_step[step] for step in sorted(by_step)]


def eval_metrics(name: str, groups: Sequence[Summary], threshold: float) -> Row:
    """An episode that failed stays in the denominator, and is shown as an error."""
    rewards = [reward for group in groups for reward in group["reward"]]
    scored = [reward for reward in rewards if reward is not None]
    successes = [[-math.inf if value is None else value for value in group["success"]] for group in groups]
    return _known(
        {
            f"eval/{name}": math.fsum(scored) / len(rewards),
            **{f"eval/{name}-pass@{k}": value for k, value in pass_at_k(successes, threshold).items()},
            f"eval/{name}-error_ratio": (len(rewards) - len(scored)) / len(rewards),
            f"eval/{name}-truncated_ratio": _mean(_column(groups, "truncated")),
            f"eval/{name}-response_len": _mean(_column(groups, "tokens")),
        }
    )


def pass_at_k(groups: Sequence[Sequence[float]], threshold: float) -> dict[int, float]:
    """For K = 1, 2, 4 ... n, over the groups that have at least K episodes."""
    counts = [(len(group), sum(value >= threshold for value in group)) for group in groups if group]
    largest = max((size for size, _ in counts), default=0)
    ks = sorted({2**power for power in range(largest.bit_length())} | {largest} - {0})
    return {k: statistics.fmean([1 - math.comb(n - c, k) / math.comb(n, k) for n, c in counts if n >= k]) for k in ks}


def _reward_metrics(groups: Sequence[Summary], threshold: float) -> dict[str, float | None]:
    if not (groups := [group for group in groups if None not in _usable(group, group["reward"])]):
        return {}  # supervised training and distillation need no rewards
    rewards, samples = _column(groups, "reward"), _column(groups, "samples")
    parts: dict[str, list[float]] = defaultdict(list)
    for group in groups:
        for name, values in group["parts"].items():
            parts[name] += [value for value in _usable(group, values) if value is not None]
    successes = [[value for value in group["success"] if value is not None] for group in groups]
    return {
        "rollout/episode_raw_reward": _mean(rewards),
        "rollout/raw_reward": statistics.fmean(rewards, samples),
        **{f"rollout/reward/{name}": _mean(values) for name, values in parts.items()},
        "rollout/zero_std_ratio": _mean([len(set(group["reward"]) - {None}) == 1 for group in groups]),
        **{f"passrate/pass@{k}": value for k, value in pass_at_k(successes, threshold).items()},
    }


def _episode_metrics(groups: Sequence[Summary], threshold: float) -> dict[str, float | None]:
    lengths, successes = _column(groups, "tokens"), _column(groups, "success")
    correct = [
        (length, logprob)
        for length, logprob, success in zip(lengths, _column(groups, "logprob"), successes, strict=True)
        if success is not None and success >= threshold
    ]
    return {
        "rollout/num_episodes": len(lengths),
        "rollout/num_training_samples": sum(_column(groups, "samples")),
        "rollout/response_len/mean": _mean(lengths),
        "rollout/response_len/median": statistics.median(lengths),
        "rollout/response_len/max": max(lengths),
        "rollout/response_len/min": min(lengths),
        "rollout/truncated_ratio": _mean(_column(groups, "truncated")),
        "rollout/turns": _mean(_column(groups, "turns")),
        "rollout/correct/count": len(correct) if any(success is not None for success in successes) else None,
        "rollout/correct/response_len": _mean([length for length, _ in correct]),
        "rollout/correct/neg_log_prob": _mean([-logprob / length for length, logprob in correct]),
    }


def _train_metrics(report: dict[str, Any]) -> dict[str, float | None]:
    sums = dict(report["token_sums"])
    tokens = int(sums.pop("tokens", 0))
    return {
        "train/loss": _mean(report["losses"]),
        "train/grad_norm": _mean(report["grad_norms"]),
        "train/lr": report["lr"],
        **{f"train/{name}": total / tokens for name, total in sums.items()},
        "train/computed_tokens": tokens,
        "train/skipped_updates": report["skipped_updates"],
    }


def _critic_metrics(report: dict[str, Any] | None) -> dict[str, float | None]:
    if report is None:
        return {}
    found = {name.replace("train/", "train/critic/"): value for name, value in _train_metrics(report).items()}
    return found | {"train/critic/explained_variance": report.get("explained_variance")}


def _perf_metrics(event: Event, trained: Sequence[Summary]) -> dict[str, float | None]:
    seconds, report = event["seconds"], event["report"]
    packed = _ratio(report["packed_tokens"], report["unpacked_tokens"])
    return {
        "perf/step_time": seconds["step"],
        "perf/rollout_time": max(group["time"] for group in trained) - min(group["started"] for group in trained),
        "perf/train_time": seconds["train"],
        "perf/wait_time_ratio": _ratio(seconds["wait"], seconds["step"]),
        "perf/islands_wait_time": seconds.get("islands_wait"),
        "perf/islands_codec_time": seconds.get("islands_codec"),
        "perf/tokens_per_sec": _ratio(sum(_column(trained, "tokens")), seconds["step"]),
        "perf/shared_token_ratio": None if packed is None else 1 - packed,
    }


def _usable(group: Summary, values: list[Any]) -> list[Any]:
    reasons = group["drop_reason"]
    return [value for value, reason in zip(values, reasons, strict=True) if not reason] if any(reasons) else values


def _column(groups: Sequence[Summary], name: str) -> list[Any]:
    """One quantity, over the usable episodes."""
    return [value for group in groups for value in _usable(group, group[name])]


def _mean(values: Sequence[float]) -> float | None:
    return _ratio(math.fsum(values), len(values))


def _ratio(top: float, bottom: float) -> float | None:
    return top / bottom if bottom else None


def _known(row: dict[str, float | None]) -> Row:
    return {name: value for name, value in row.items() if value is not None}
