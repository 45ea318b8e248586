"""The books: each group that starts is open until it is trained or dropped, and each change goes on the tape."""

from collections.abc import Sequence
from typing import Any

from skerry.draws import Draws
from skerry.records import Group, GroupDrop, Task
from skerry.telemetry import store
from skerry.telemetry.books import Books
from skerry.telemetry.tape import Event, Tape


class Ledger:
    def __init__(self, tape: Tape, episodes: store.Store) -> None:
        self._tape, self._episodes = tape, episodes
        self.step = 0
        self.open: dict[str, Group] = {}  # oldest first
        self.settled: set[str] = set()
        self.draws = Draws()
        self._suffix = ""
        self._stays = 0

    def start(self, task: Task, attempt: int, version: int, size: int) -> Group:
        stay = f"-j{self._stays}" if self._stays else ""
        group = Group(f"{task.position}.{attempt}{self._suffix}{stay}", task, attempt, version)
        self.open[group.id] = group
        self._tape.write("group_started", group=group.id, task=task.position, size=size, version=version)
        return group

    def settle(self, group: Group) -> None:
        self._tape.write("group_settled", group=group.id, **self._episodes.add(group))
        self.settled.add(group.id)

    def drop(self, group: Group, reason: GroupDrop) -> None:
        self._close(group)
        if reason == "stale":
            self.draws.add([group.task.position], group.attempt + 1)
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

    def snapshot(self) -> dict[str, Any]:
        """All that a checkpoint needs. A running group cannot be saved, so its task is, to be drawn again."""
        self._episodes.sync()
        self._tape.sync()
        running = [(group.task.position, group.attempt) for group in self.open.values() if group.id not in self.settled]
        return {
            "tape_offset": self._tape.size,
            "step": self.step,
            "next_position": self.draws.next_position,
            "returned": sorted(self.draws.waiting + running),
            "settled": [store.encode(group) for group in self.open.values() if group.id in self.settled],
        }

    def restore(self, snapshot: dict[str, Any] | None, history: Sequence[Event]) -> None:
        """Go back to `snapshot`, or to the start. `history` is the tape without what this resume voids."""
        if snapshot is not None:
            self.step = snapshot["step"]
            self.draws = Draws(snapshot["next_position"], [(place, attempt) for place, attempt in snapshot["returned"]])
            self.open = {group.id: group for group in map(store.decode, snapshot["settled"])}
            self.settled = set(self.open)
        # A lost group's task is drawn again with the same seeds, so only the id tells the two apart.
        self._suffix = f"-r{1 + sum(event['event'] == 'run_resumed' for event in history)}"
        for group in Books(history).pending:
            if group not in self.open:
                self._tape.write("group_dropped", group=group, reason="interrupted")

    def _close(self, group: Group) -> None:
        del self.open[group.id]
        self.settled.discard(group.id)
