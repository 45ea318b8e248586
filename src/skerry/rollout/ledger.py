"""The books: each group that starts is open until it is trained or dropped, and each change goes on the tape."""

from collections.abc import Sequence
from typing import Any, Literal

from skerry.data.draws import Draws
from skerry.records import Group, GroupDrop, Task
from skerry.storage import episode_store
from skerry.storage.audit import GroupAudit
from skerry.storage.event_log import Event, EventLog

ResumeDrop = Literal["outdated", "surplus"]
DRAWN_AGAIN = {"stale": 1, "outdated": 0, "surplus": 0}  # by how much the task's attempt rises


class Ledger:
    """The open groups and the place in the task order."""

    def __init__(self, tape: EventLog, episodes: episode_store.Store) -> None:
        self._tape, self._episodes = tape, episodes
        self.step = 0
        self.open: dict[str, Group] = {}  # oldest first
        self.settled: dict[str, int] = {}  # where the open groups that have finished are stored
        self.draws = Draws()
        self._deferred: list[tuple[int, int]] = []  # draws that lie past the end of a shortened run
        self._suffix = ""
        self._stays = 0

    def start(self, task: Task, attempt: int, version: int, size: int) -> Group:
        stay = f"-j{self._stays}" if self._stays else ""
        group = Group(f"{task.position}.{attempt}{self._suffix}{stay}", task, attempt, version)
        self.open[group.id] = group
        self._tape.write("group_started", group=group.id, task=task.position, size=size, version=version)
        return group

    def settle(self, group: Group) -> None:
        summary = self._episodes.add(group)
        self._tape.write("group_settled", group=group.id, **summary)
        self.settled[group.id] = summary["stored"]

    def drop(self, group: Group, reason: GroupDrop | ResumeDrop) -> None:
        self._close(group)
        if reason in DRAWN_AGAIN:
            self.draws.add([group.task.position], group.attempt + DRAWN_AGAIN[reason])
        self._tape.write("group_dropped", group=group.id, reason=reason)

    def train(self, groups: Sequence[Group], **facts: Any) -> None:
        self.step += 1
        for group in groups:
            self._close(group)
        self._tape.write("step_trained", step=self.step, groups=[group.id for group in groups], **facts)

    def abandon(self) -> None:
        """An island's tasks go back to the syncer, which may lease them to it again."""
        for group in list(self.open.values()):
            self.drop(group, "interrupted")
        self.draws, self._stays = Draws(), self._stays + 1

    def notice(self, text: str) -> None:
        self._tape.write("notice", text=text)

    def defer(self, from_position: int) -> None:
        """Keep the waiting draws from this position on for a later start, which may extend the run again."""
        self._deferred = [draw for draw in self.draws.waiting if draw[0] >= from_position]
        self.draws.waiting = sorted(draw for draw in self.draws.waiting if draw[0] < from_position)

    def snapshot(self) -> dict[str, Any]:
        """All that a checkpoint needs. A running group cannot be saved, so its task is, to be drawn again."""
        self._episodes.sync()
        self._tape.sync()
        running = [group for group in self.open.values() if group.id not in self.settled]
        finished = [group for group in self.open.values() if group.id in self.settled]
        return {
            "tape_offset": self._tape.size,
            "step": self.step,
            "next_position": self.draws.next_position,
            "returned": sorted(self.draws.waiting + self._deferred + [(g.task.position, g.attempt) for g in running]),
            "waiting": [(g.task.position, g.attempt, g.id, self.settled[g.id]) for g in finished],
        }

    def restore(self, snapshot: dict[str, Any] | None, history: Sequence[Event]) -> None:
        """Go back to `snapshot`, or to the start. `history` is the tape without what this resume voids."""
        if snapshot is not None:
            self.step = snapshot["step"]
            self.draws = Draws(snapshot["next_position"], [(place, attempt) for place, attempt in snapshot["returned"]])
            for position, attempt, name, offset in _waiting(snapshot):
                group = None if offset is None else episode_store.load(self._episodes.folder, "train", offset)
                if group and group.id == name and offset is not None:
                    self.open[name] = group
                    self.settled[name] = offset
                else:
                    self.draws.add([position], attempt)
        # A lost group's task is drawn again with the same seeds, so only the id tells the two apart.
        self._suffix = f"-r{1 + sum(event['event'] == 'run_resumed' for event in history)}"
        for name in GroupAudit(history).pending:
            if name not in self.open:
                self._tape.write("group_dropped", group=name, reason="interrupted")

    def _close(self, group: Group) -> None:
        del self.open[group.id]
        self.settled.pop(group.id, None)


def untrained(snapshot: dict[str, Any]) -> list[int]:
    """The positions that had been drawn by the time of a snapshot, and were neither trained nor given up."""
    return [entry[0] for entry in [*snapshot["returned"], *_waiting(snapshot)]]


def _waiting(snapshot: dict[str, Any]) -> list[tuple[int, int, str, int | None]]:
    """Each finished group's position, attempt, id and place in the store."""
    if "waiting" in snapshot:
        return snapshot["waiting"]
    # Format 1 does not say which reward scored them, so they count as lost.
    return [(group["task"]["position"], group["attempt"], group["id"], None) for group in snapshot["settled"]]
