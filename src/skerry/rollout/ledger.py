"""The record of a run's groups: each one that starts is open until it is trained or dropped."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from skerry.data.draws import Draws
from skerry.records import Group, GroupDrop, Task
from skerry.storage import episode_store
from skerry.storage.audit import GroupAudit
from skerry.storage.event_log import EventLog
from skerry.storage.events import (
    CarryOver,
    Event,
    GroupDropped,
    GroupSettled,
    GroupStarted,
    Notice,
    RunResumed,
    StepTrained,
)
from skerry.storage.reports import StepReport, StepSeconds

# Why a resume drops a finished group: the settings have changed, or the run has been shortened.
ResumeDrop = Literal["outdated", "surplus"]


class StoredGroup(NamedTuple):
    """A finished group that waits to be trained, as a checkpoint names it."""

    position: int
    attempt: int
    id: str
    offset: int | None  # in the episode store; None if the group cannot be used


class LedgerSnapshot(TypedDict):
    """The ledger as a checkpoint stores it. Once it has been through JSON, its tuples are lists."""

    tape_offset: int  # the size of the event log. A resume voids what follows
    step: int
    next_position: int  # the first that has never been drawn
    returned: list[tuple[int, int]]  # the position and attempt of each task that is to be drawn again
    waiting: NotRequired[list[StoredGroup]]
    settled: NotRequired[list[dict[str, Any]]]  # format 1 has whole groups here, in place of `waiting`


class Ledger:
    """The open groups, the number of steps trained, and the place in the task order.

    It writes each change to the event log, so that the audit can account for every group, even after `kill -9`.
    """

    def __init__(self, log: EventLog, episodes: episode_store.Store) -> None:
        self.step = 0
        self.open: dict[str, Group] = {}  # by id, oldest first
        self.settled: dict[str, int] = {}  # the open groups that have finished, with their offsets in the store
        self.draws = Draws()

        self._log = log
        self._episodes = episodes
        self._deferred: list[tuple[int, int]] = []  # draws that lie past the end of a shortened run
        self._resumes = 0
        self._joins = 0  # of an island, since this start

    def start(self, task: Task, attempt: int, version: int, size: int) -> Group:
        """Open a group of `size` episodes, which begin under this version of the policy."""
        group = Group(self._new_id(task, attempt), task, attempt, version)
        self.open[group.id] = group
        self._log.write(GroupStarted(group=group.id, task=task.position, size=size, version=version))
        return group

    def settle(self, group: Group) -> None:
        """Store a group whose episodes have all ended. It stays open."""
        summary = self._episodes.add(group)
        self._log.write(GroupSettled.of(group.id, summary))
        self.settled[group.id] = summary.stored

    def drop(self, group: Group, reason: GroupDrop | ResumeDrop) -> None:
        """Close a group that will not be trained. If the task was not at fault, it is drawn again."""
        self._close(group)
        if reason == "stale":
            self.draws.add([group.task.position], group.attempt + 1)
        elif reason in ("outdated", "surplus"):
            self.draws.add([group.task.position], group.attempt)
        self._log.write(GroupDropped(group=group.id, reason=reason))

    def train(
        self, groups: Sequence[Group], report: StepReport, seconds: StepSeconds, carry_over: CarryOver | None = None
    ) -> None:
        """Count a step, and close the groups that it has trained."""
        if carry_over is not None:
            self._log.write(carry_over)

        self.step += 1
        for group in groups:
            self._close(group)
        ids = [group.id for group in groups]
        self._log.write(StepTrained(step=self.step, groups=ids, report=report, seconds=seconds))

    def abandon(self) -> None:
        """Drop all open groups and forget all draws, because an island's tasks have gone back to the syncer."""
        for group in list(self.open.values()):
            self.drop(group, "interrupted")
        self.draws = Draws()
        self._joins += 1

    def notice(self, text: str) -> None:
        """Tell the user something, through the event log."""
        self._log.write(Notice(text=text))

    def defer(self, from_position: int) -> None:
        """Set aside the waiting draws from this position on. A later start may extend the run, and need them."""
        waiting = self.draws.waiting
        self._deferred = [(position, attempt) for position, attempt in waiting if position >= from_position]
        self.draws.waiting = sorted((position, attempt) for position, attempt in waiting if position < from_position)

    def snapshot(self) -> LedgerSnapshot:
        """The state for a checkpoint. What it refers to in the event log and the store is synced to disk first."""
        self._episodes.sync()
        self._log.sync()

        finished: list[StoredGroup] = []
        running: list[tuple[int, int]] = []  # a running group cannot be saved, so a resume draws its task again
        for group in self.open.values():
            if group.id in self.settled:
                finished.append(StoredGroup(group.task.position, group.attempt, group.id, self.settled[group.id]))
            else:
                running.append((group.task.position, group.attempt))

        return LedgerSnapshot(
            tape_offset=self._log.size,
            step=self.step,
            next_position=self.draws.next_position,
            returned=sorted([*self.draws.waiting, *self._deferred, *running]),
            waiting=finished,
        )

    def restore(self, snapshot: LedgerSnapshot | None, history: Sequence[Event]) -> None:
        """Go back to `snapshot`, or to the run's beginning. `history` is the event log less what this resume voids."""
        if snapshot is not None:
            self.step = snapshot["step"]
            returned = [(position, attempt) for position, attempt in snapshot["returned"]]
            self.draws = Draws(snapshot["next_position"], returned)
            for stored in _stored_groups(snapshot):
                self._reopen(stored)

        self._resumes = 1 + sum(isinstance(event, RunResumed) for event in history)
        for group_id in GroupAudit(history).pending:
            if group_id not in self.open:
                self._log.write(GroupDropped(group=group_id, reason="interrupted"))

    def _new_id(self, task: Task, attempt: int) -> str:
        """An id such as "12.0", or "12.0-r1-j2" after one resume and an island's second join.

        A task whose group was lost is drawn again with the same attempt, so only the suffixes tell the two apart.
        """
        resume = f"-r{self._resumes}" if self._resumes else ""
        join = f"-j{self._joins}" if self._joins else ""
        return f"{task.position}.{attempt}{resume}{join}"

    def _reopen(self, stored: StoredGroup) -> None:
        """Read a finished group back from the store. If it is lost, its task is drawn again."""
        if stored.offset is not None:
            group = episode_store.load(self._episodes.folder, "train", stored.offset)
            if group is not None and group.id == stored.id:
                self.open[group.id] = group
                self.settled[group.id] = stored.offset
                return
        self.draws.add([stored.position], stored.attempt)

    def _close(self, group: Group) -> None:
        del self.open[group.id]
        self.settled.pop(group.id, None)


def untrained_positions(snapshot: LedgerSnapshot) -> list[int]:
    """The positions that had been drawn by the time of a snapshot, and were neither trained nor given up."""
    returned = [position for position, _ in snapshot["returned"]]
    return returned + [group.position for group in _stored_groups(snapshot)]


def _stored_groups(snapshot: LedgerSnapshot) -> list[StoredGroup]:
    """The finished groups that were waiting to be trained."""
    if "waiting" in snapshot:
        return [StoredGroup(*fields) for fields in snapshot["waiting"]]

    # Format 1 does not say which reward scored them, so they count as lost.
    return [
        StoredGroup(group["task"]["position"], group["attempt"], group["id"], offset=None)
        for group in snapshot["settled"]
    ]
