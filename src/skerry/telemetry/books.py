"""What became of each group, by the tape."""

from collections import Counter
from collections.abc import Iterable
from operator import itemgetter
from typing import Any

from skerry.telemetry.tape import Event


class Books:
    """It keeps no more of an event than it needs, so that a long run opens quickly."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.started: dict[str, tuple[int, int]] = {}  # each group's task and size
        self.stored: dict[str, int] = {}  # where the settled ones are
        self.ends: list[tuple[str, int, str | None]] = []  # group, step, and the drop reason unless it was trained
        self.problems: list[str] = []
        self.island: str | None = None
        self._own_drops: dict[str, list[str]] = {}  # of episodes
        self._step = 0
        for event in events:
            self.feed(event)

    @property
    def pending(self) -> list[str]:
        ended = {group for group, _, _ in self.ends}
        return [group for group in self.started if group not in ended]

    def feed(self, event: Event) -> None:
        match event["event"]:
            case "group_started":
                if (group := event["group"]) in self.started:
                    self.problems.append(f"group {group} was started twice")
                self.started[group] = event["task"], event["size"]
            case "group_settled":
                self.stored[event["group"]], reasons = event["stored"], event["drop_reason"]
                if any(reasons):
                    self._own_drops[event["group"]] = [*filter(None, reasons)]
                if len(reasons) != self.started.get(event["group"], (0, len(reasons)))[1]:
                    self.problems.append(f"group {event['group']} settled with another number of episodes")
            case "group_dropped":
                self.ends.append((event["group"], self._step + 1, event["reason"]))
            case "step_trained":
                if event["step"] != self._step + 1:
                    self.problems.append(f"step {event['step']} follows step {self._step}")
                self._step = step = event["step"]
                self.ends += [(group, step, None) for group in event["groups"]]
            case "elastic_join":
                self.island = event["island"]
            case "progress_discarded":
                self.discard(event["after_step"], "unmerged")

    def discard(self, after_step: int, fate: str) -> None:
        """An island's steps that the syncer has not taken are in no surviving weights."""
        self.ends = [(group, step, why or (fate if step > after_step else None)) for group, step, why in self.ends]

    def trained_tasks(self) -> list[int]:
        return [self.started[group][0] for group, _, why in self.ends if why is None and group in self.started]

    def faults(self) -> list[str]:
        problems = list(self.problems)
        ends = Counter(map(itemgetter(0), self.ends))
        problems += [f"group {group} ended {count} times" for group, count in ends.items() if count > 1]
        problems += [f"group {group} ended but was never started" for group in ends if group not in self.started]
        unsettled = [group for group, _, reason in self.ends if reason is None and group not in self.stored]
        problems += [f"group {group} was trained before it settled" for group in unsettled if group in self.started]
        tasks = Counter(self.trained_tasks())
        return problems + [f"task {task} was trained {count} times" for task, count in tasks.items() if count > 1]

    def counts(self) -> tuple[Counter[str], Counter[str]]:
        """Groups and episodes by fate: "started", "trained", "pending" or a drop reason."""
        fates = [(group, reason or "trained") for group, _, reason in self.ends]
        fates += [(group, "pending") for group in self.pending]
        groups = Counter(fate for _, fate in fates) + Counter(started=len(self.started))
        episodes = Counter(started=sum(size for _, size in self.started.values()))
        for (fate, size), count in Counter((fate, self.started.get(g, (0, 0))[1]) for g, fate in fates).items():
            episodes[fate] += size * count
        for group, fate in fates if self._own_drops else ():
            if own := self._own_drops.get(group):
                episodes.update(own)
                episodes[fate] -= len(own)
        return groups, +episodes


def audit(runs: dict[str, Books]) -> dict[str, Any]:
    totals = {"groups": Counter[str](), "episodes": Counter[str]()}
    problems = [f"{run}: {problem}" for run, books in runs.items() for problem in books.faults()]
    for books in runs.values():
        for total, counts in zip(totals.values(), books.counts(), strict=True):
            total.update(counts)
    report: dict[str, Any] = {}
    for unit, counts in totals.items():
        if counts["started"] != counts.total() - counts["started"]:
            problems.append(f"the {unit} that were started are not those trained, dropped and pending")
        report[unit] = {fate: counts.pop(fate, 0) for fate in ("started", "trained", "pending")}
        report[unit]["dropped"] = dict(sorted(counts.items()))
    return report | {"balanced": not problems, "problems": problems}
