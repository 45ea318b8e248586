"""The audit of a pool: each leased task is merged once, dropped, returned or pending."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from skerry.islands.pool_state import PoolState
from skerry.storage.audit import AuditReport, GroupAudit, audit
from skerry.storage.events import (
    DamagedLine,
    Event,
    PoolLeave,
    PushAccepted,
    RoundMerged,
    RunFinished,
    TasksLeased,
    kind_of,
)


class PoolAudit(PoolState):
    """A pool's state, with a count of its tasks."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        super().__init__()
        self._task_counts: Counter[str] = Counter()  # "leased", "dropped" and "returned"
        self._merged: dict[str, list[int]] = defaultdict(list)  # tasks, by island
        self._problems: list[str] = []
        self._is_finished = False
        for event in events:
            self.apply(event)

    def apply(self, event: Event) -> None:
        """Take the next event. One that cannot follow those before it is skipped, and is a problem."""
        if isinstance(event, DamagedLine):
            self._problems.append(event.text.removesuffix("."))
        elif self.can_follow(event):
            self._count(event)
            super().apply(event)
            self._is_finished = isinstance(event, RunFinished)
        elif (problem := f"the syncer's {kind_of(event)} contradicts its earlier events") not in self._problems:
            self._problems.append(problem)

    def audit(self, islands: Mapping[str, GroupAudit]) -> AuditReport:
        """The joint report of the pool and of these islands, which are given by their folders."""
        islands = {path: self._as_accepted(island) for path, island in islands.items()}
        report = audit(islands)
        problems = self._problems + report["problems"]

        merged = Counter(task for tasks in self._merged.values() for task in tasks)
        problems += [f"task {task} was merged {count} times" for task, count in merged.items() if count > 1]
        for path, island in islands.items():
            if sorted(island.trained_tasks()) != sorted(self._tasks_taken_from(island.island or "")):
                problems.append(f"{path}: the tasks that it trained are not those that the syncer took from it")

        pending = sum(len(member.leases) for member in self.members.values())
        pending += sum(len(push.tasks) for push in self.pending.values())
        if pending and self._is_finished:
            problems.append(f"{pending} tasks were neither merged nor returned when the pool finished")

        counts = self._task_counts
        fates = {
            "merged": merged.total(),
            "pending": pending,
            "dropped": counts["dropped"],
            "returned": counts["returned"],
        }
        if sum(fates.values()) != counts["leased"]:
            problems.append("the tasks that were leased are not those merged, pending, dropped and returned")
        return AuditReport(
            tasks={"leased": counts["leased"]} | fates,
            groups=report["groups"],
            episodes=report["episodes"],
            balanced=not problems,
            problems=problems,
        )

    def _tasks_taken_from(self, island: str) -> list[int]:
        waiting = [task for push in self.pending.values() if push.island == island for task in push.tasks]
        return self._merged[island] + waiting

    def _as_accepted(self, island: GroupAudit) -> GroupAudit:
        """The island's audit, in which only the steps that the syncer has count as trained.

        An island that was killed could not note by itself that its later steps were lost.
        """
        is_in_pool = any(member.island == island.island for member in self.members.values())
        accepted = copy.copy(island)
        accepted.discard(self.accepted_step.get(island.island or "", 0), "pending" if is_in_pool else "unmerged")
        return accepted

    def _count(self, event: Event) -> None:
        match event:
            case TasksLeased():
                self._task_counts["leased"] += len(event.tasks)
            case PushAccepted():
                self._task_counts["dropped"] += len(event.dropped)
            case RoundMerged():
                for push in map(self.pending.__getitem__, event.shares):
                    self._merged[push.island] += push.tasks
            case PoolLeave():
                self._task_counts["returned"] += len(self.members[event.session].leases)
