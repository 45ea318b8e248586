"""What became of each group, by the event log, and the audit that checks it."""

from collections import Counter
from collections.abc import Iterable
from operator import itemgetter
from pathlib import Path
from typing import Any

from skerry.storage import episode_store
from skerry.storage.event_log import Event


class GroupAudit:
    """The fate of each group of a run.

    It keeps no more of an event than it needs, so that a long run opens quickly.
    """

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.started: dict[str, tuple[int, int]] = {}  # each group's task and size
        self.stored: dict[str, int] = {}  # where the settled ones are
        self.evaluated: list[episode_store.Place] = []
        self.ends: list[tuple[str, int, str | None]] = []  # group, step, and the drop reason unless it was trained
        self.problems: list[str] = []
        self.island: str | None = None
        self._own_drops: dict[str, list[str]] = {}  # of episodes
        self._step = 0
        self._cut_off: list[str] = []  # groups that were running when the run last stopped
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
                if self._cut_off:
                    self._expect_ended(self._cut_off, "was cut off by a stop, and the resume did not drop it")
                    self._cut_off = []
            case "evaluated":
                self.evaluated += episode_store.evaluated_places(event)
            case "run_resumed":
                self._cut_off = [group for group in self.started if group not in self.stored]
            case "run_finished":
                self._expect_ended(self.started, "was neither trained nor dropped when the run finished")
            case "damaged":
                self.problems.append(event["text"].removesuffix("."))
            case "elastic_join":
                self.island = event["island"]
            case "progress_discarded":
                self.discard(event["after_step"], "unmerged")

    def place(self, group: str) -> episode_store.Place | None:
        """Where the group is stored, if it settled."""
        return episode_store.Place(self.stored[group], group) if group in self.stored else None

    def check_stores(self, folder: Path) -> None:
        """Add to the problems each damaged line of the run's stores, and each group that is not where it should be."""
        settled = (episode_store.Place(offset, group) for group, offset in self.stored.items())
        self.problems += episode_store.StoredGroups(folder, "train").faults(settled)
        self.problems += episode_store.StoredGroups(folder, "eval").faults(self.evaluated)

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

    def _expect_ended(self, groups: Iterable[str], otherwise: str) -> None:
        ended = {*map(itemgetter(0), self.ends)}
        self.problems += [f"group {group} {otherwise}" for group in groups if group not in ended]


def audit(runs: dict[str, GroupAudit]) -> dict[str, Any]:
    """The groups and episodes of these runs by fate, and what does not add up."""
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
