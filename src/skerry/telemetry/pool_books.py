"""A pool of islands, by its syncer's tape. The syncer itself keeps no other state of it."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from skerry.draws import Draws
from skerry.telemetry.books import Books
from skerry.telemetry.tape import Event


@dataclass
class Member:
    """One stay of an island in the pool."""

    island: str
    name: str
    groups: int  # in its latest push, or expected in its first
    leases: dict[int, int] = field(default_factory=dict)  # each position's number among those granted
    granted: int = 0
    push: str | None = None  # the latest that was accepted
    merged_in: int | None = None  # the round that holds it


class Pool:
    def __init__(self) -> None:
        self.round, self.draws = 0, Draws()
        self.members: dict[str, Member] = {}  # by session
        self.pending: dict[str, Event] = {}  # pushes that the next round will hold
        self.accepted_step: dict[str, int] = defaultdict(int)  # by island
        self.data: str | None = None  # a digest of the tasks, from the first island

    def apply(self, event: Event) -> None:
        match event["event"]:
            case "pool_join":
                self.members[event["session"]] = Member(event["island"], event["name"], event["groups"])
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


class PoolBooks(Pool):
    """For the audit."""

    def __init__(self, events: Iterable[Event]) -> None:
        super().__init__()
        self._tasks: Counter[str] = Counter()
        self._merged: dict[str, list[int]] = defaultdict(list)  # by island
        self.problems: list[str] = []
        for event in events:
            self._count(event)
            self.apply(event)

    def settle(self, island: Books) -> None:
        """A step counts as trained once it is merged. An island that was killed could not note that itself."""
        accepted = self.accepted_step[island.island or ""]
        is_live = any(member.island == island.island for member in self.members.values())
        island.discard(accepted, "pending" if is_live else "unmerged")
        waiting = [task for push in self.pending.values() if push["island"] == island.island for task in push["tasks"]]
        if sorted(island.trained_tasks()) != sorted(self._merged[island.island or ""] + waiting):
            self.problems.append(f"the tasks that {island.island} trained are not those that the syncer took from it")

    def report(self) -> dict[str, Any]:
        merged = Counter(task for tasks in self._merged.values() for task in tasks)
        self.problems += [f"task {task} was merged {count} times" for task, count in merged.items() if count > 1]
        pending = sum(len(member.leases) for member in self.members.values())
        pending += sum(len(push["tasks"]) for push in self.pending.values())
        fates = {"merged": merged.total(), "pending": pending} | {k: self._tasks[k] for k in ("dropped", "returned")}
        if sum(fates.values()) != self._tasks["leased"]:
            self.problems.append("the tasks that were leased are not those merged, pending, dropped and returned")
        return {"leased": self._tasks["leased"]} | fates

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
