"""What became of each group, by the tape."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from skerry.telemetry.tape import Event


class Books:
    def __init__(self, events: Iterable[Event]) -> None:
        self.started: dict[str, Event] = {}
        self.settled: dict[str, Event] = {}
        self.ends: list[tuple[str, int, str | None]] = []  # group, step, and the drop reason unless it was trained
        self.problems: list[str] = []
        self.island: str | None = None
        step = 0
        for event in events:
            match event["event"]:
                case "group_started":
                    if self.started.setdefault(event["group"], event) is not event:
                        self.problems.append(f"group {event['group']} was started twice")
                case "group_settled":
                    self.settled[event["group"]] = event
                case "group_dropped":
                    self.ends.append((event["group"], step + 1, event["reason"]))
                case "step_trained":
                    if event["step"] != step + 1:
                        self.problems.append(f"step {event['step']} follows step {step}")
                    step = event["step"]
                    self.ends += [(group, step, None) for group in event["groups"]]
                case "elastic_join":
                    self.island = event["island"]
                case "progress_discarded":
                    self.discard(event["after_step"], "unmerged")
        ended = {group for group, _, _ in self.ends}
        self.pending = [group for group in self.started if group not in ended]

    def discard(self, after_step: int, fate: str) -> None:
        """An island's steps that the syncer has not taken are in no surviving weights."""
        self.ends = [(group, step, why or (fate if step > after_step else None)) for group, step, why in self.ends]

    def trained_tasks(self) -> list[int]:
        return [self.started[group]["task"] for group, _, why in self.ends if why is None and group in self.started]

    def faults(self) -> list[str]:
        problems = list(self.problems)
        ends = Counter(group for group, _, _ in self.ends)
        problems += [f"group {group} ended {count} times" for group, count in ends.items() if count > 1]
        problems += [f"group {group} ended but was never started" for group in ends if group not in self.started]
        trained = [group for group, _, reason in self.ends if reason is None and group in self.started]
        problems += [f"group {group} was trained before it settled" for group in trained if group not in self.settled]
        tasks = Counter(self.trained_tasks())
        return problems + [f"task {task} was trained {count} times" for task, count in tasks.items() if count > 1]

    def counts(self) -> tuple[Counter[str], Counter[str]]:
        """Groups and episodes by fate: "started", "trained", "pending" or a drop reason."""
        groups = Counter(started=len(self.started))
        episodes = Counter(started=sum(event["size"] for event in self.started.values()))
        fates = [(group, reason or "trained") for group, _, reason in self.ends]
        for group, fate in fates + [(group, "pending") for group in self.pending]:
            groups[fate] += 1
            if group in self.settled:
                episodes.update(own or fate for own in self.settled[group]["drop_reason"])
            elif group in self.started:
                episodes[fate] += self.started[group]["size"]
        return groups, episodes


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
