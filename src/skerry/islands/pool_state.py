"""A pool of islands, by its syncer's tape. The syncer itself keeps no other state of it."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from skerry.data.draws import Draws
from skerry.errors import UsageError
from skerry.storage.audit import GroupAudit, audit
from skerry.storage.event_log import Event


@dataclass
class IslandState:
    """One stay of an island in the pool."""

    island: str
    name: str
    groups: int  # in its latest push, or expected in its first
    leases: dict[int, int] = field(default_factory=dict)  # each position's number among those granted
    granted: int = 0
    push: str | None = None  # the latest that was accepted
    merged_in: int | None = None  # the round that holds it


class LostEvent(UsageError):
    """A syncer's event contradicts those before it, so one of them is lost."""

    def __init__(self, event: Event) -> None:
        super().__init__(
            f"The syncer's event log has lost a line that a later {event['event']} depends on, so tasks or pushes "
            "could count twice. Restore the file, or start a new pool from an island's model."
        )


class PoolState:
    """Who is in the pool, which tasks each holds, and which pushes wait for the next round."""

    def __init__(self) -> None:
        self.round, self.draws = 0, Draws()
        self.members: dict[str, IslandState] = {}  # by session
        self.pending: dict[str, Event] = {}  # pushes that the next round will hold
        self.accepted_step: dict[str, int] = defaultdict(int)  # by island
        self.data: str | None = None  # a digest of the tasks, from the first island

    def apply(self, event: Event) -> None:
        """Raises `LostEvent`, and changes nothing, if the event cannot follow those before it."""
        if not self._can_follow(event):
            raise LostEvent(event)
        self._change(event)

    def _can_follow(self, event: Event) -> bool:
        member = self.members.get(event.get("session", ""))
        match event["event"]:
            case "tasks_leased":
                draws = Draws(self.draws.next_position, list(self.draws.waiting))
                return member is not None and all(draws.draw() == (task, 0) for task in event["tasks"])
            case "push_accepted":
                tasks = {*event["tasks"], *event["dropped"]}
                return member is not None and member.push not in self.pending and member.leases.keys() >= tasks
            case "round_merged":
                return event["round"] == self.round + 1 and self.pending.keys() >= event["shares"].keys()
            case "pool_leave":
                return member is not None
            case "run_finished":
                return event["step"] <= self.round
        return True

    def _change(self, event: Event) -> None:
        match event["event"]:
            case "pool_join":
                self.members[event["session"]] = IslandState(event["island"], event["name"], event["groups"])
                self.data = event["data"]
            case "tasks_leased":
                member = self.members[event["session"]]
                for position in event["tasks"]:
                    self.draws.draw()
                    member.leases[position], member.granted = member.granted, member.granted + 1
            case "push_accepted":
                member = self.members[event["session"]]
                for position in event["tasks"] + event["dropped"]:
                    member.leases.pop(position, None)
                member.groups, member.push, member.merged_in = len(event["tasks"]), event["push"], None
                self.pending[event["push"]], self.accepted_step[member.island] = event, event["step"]
            case "round_merged":
                self.round = event["round"]
                for push in event["shares"]:
                    if (session := self.pending.pop(push)["session"]) in self.members:
                        self.members[session].merged_in = self.round
            case "pool_leave":
                self.draws.add(self.members.pop(event["session"]).leases)


class PoolAudit(PoolState):
    """A pool, with the count of its tasks for the audit."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        super().__init__()
        self._tasks: Counter[str] = Counter()
        self._merged: dict[str, list[int]] = defaultdict(list)  # by island
        self._problems: list[str] = []
        self._is_finished = False
        for event in events:
            self.apply(event)

    def apply(self, event: Event) -> None:
        """An event that cannot follow those before it is skipped, and is a problem for the audit."""
        if event["event"] == "damaged":
            self._problems.append(event["text"].removesuffix("."))
        elif self._can_follow(event):
            self._count(event)
            self._change(event)
            self._is_finished = event["event"] == "run_finished"
        elif (problem := f"the syncer's {event['event']} contradicts its earlier events") not in self._problems:
            self._problems.append(problem)

    def audit(self, islands: dict[str, GroupAudit]) -> dict[str, Any]:
        settled = {path: self._settled(island) for path, island in islands.items()}
        report, merged = audit(settled), Counter(task for tasks in self._merged.values() for task in tasks)
        problems = self._problems + report["problems"]
        problems += [f"task {task} was merged {n} times" for task, n in merged.items() if n > 1]
        for path, island in settled.items():
            waiting = [
                task for push in self.pending.values() if push["island"] == island.island for task in push["tasks"]
            ]
            if sorted(island.trained_tasks()) != sorted(self._merged[island.island or ""] + waiting):
                problems.append(f"{path}: the tasks that it trained are not those that the syncer took from it")
        pending = sum(len(member.leases) for member in self.members.values())
        pending += sum(len(push["tasks"]) for push in self.pending.values())
        if pending and self._is_finished:
            problems.append(f"{pending} tasks were neither merged nor returned when the pool finished")
        fates = {"merged": merged.total(), "pending": pending} | {k: self._tasks[k] for k in ("dropped", "returned")}
        if sum(fates.values()) != self._tasks["leased"]:
            problems.append("the tasks that were leased are not those merged, pending, dropped and returned")
        return (
            {"tasks": {"leased": self._tasks["leased"]} | fates}
            | report
            | {"balanced": not problems, "problems": problems}
        )

    def _settled(self, island: GroupAudit) -> GroupAudit:
        """A step counts as trained once the syncer has it. An island that was killed could not note the rest."""
        is_live, island = any(member.island == island.island for member in self.members.values()), copy.copy(island)
        island.discard(self.accepted_step.get(island.island or "", 0), "pending" if is_live else "unmerged")
        return island

    def _count(self, event: Event) -> None:
        match event["event"]:
            case "tasks_leased":
                self._tasks["leased"] += len(event["tasks"])
            case "push_accepted":
                self._tasks["dropped"] += len(event["dropped"])
            case "round_merged":
                for push in map(self.pending.__getitem__, event["shares"]):
                    self._merged[push["island"]] += push["tasks"]
            case "pool_leave":
                self._tasks["returned"] += len(self.members[event["session"]].leases)
