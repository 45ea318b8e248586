"""The state of a pool, as the syncer's events build it up. The syncer keeps no other."""

from collections import defaultdict
from dataclasses import dataclass, field

from skerry.data.draws import Draws
from skerry.errors import UsageError
from skerry.storage.events import (
    Event,
    PoolJoin,
    PoolLeave,
    PushAccepted,
    RoundMerged,
    RunFinished,
    TasksLeased,
    kind_of,
)


@dataclass
class IslandState:
    """One session of an island in the pool."""

    island: str
    name: str
    groups: int  # in its latest push, or expected in its first
    leases: dict[int, int] = field(default_factory=dict)  # each task's number among those granted, by position
    granted: int = 0  # tasks, in all
    push: str | None = None  # the latest that was accepted
    merged_in: int | None = None  # the round that holds it


class LostEvent(UsageError):
    """A syncer's event contradicts those before it, so one of them is lost."""

    def __init__(self, event: Event) -> None:
        super().__init__(
            f"The syncer's event log has lost a line that a later {kind_of(event)} depends on, so tasks or pushes "
            "could count twice. Restore the file, or start a new pool from an island's model."
        )


class PoolState:
    """Who is in the pool, which tasks each holds, and which pushes wait for the next round."""

    def __init__(self) -> None:
        self.round = 0
        self.members: dict[str, IslandState] = {}  # by session
        self.pending: dict[str, PushAccepted] = {}  # pushes that the next round will hold, by id
        self.accepted_step: dict[str, int] = defaultdict(int)  # by island
        self.data: str | None = None  # a digest of the tasks, from the first island
        self._draws = Draws()

    def next_tasks(self, count: int) -> list[int]:
        """The positions that would be leased next."""
        trial = Draws(self._draws.next_position, list(self._draws.waiting))
        return [drawn[0] for _ in range(count) if (drawn := trial.draw())]

    def yet_to_push(self) -> list[IslandState]:
        """The islands that train and have no push waiting. One that is still fetching the weights has no lease yet."""
        return [member for member in self.members.values() if member.granted and member.push not in self.pending]

    def apply(self, event: Event) -> None:
        """Take the next event. Raises `LostEvent`, and changes nothing, if it cannot follow those before it."""
        if not self.can_follow(event):
            raise LostEvent(event)
        match event:
            case PoolJoin():
                self.members[event.session] = IslandState(event.island, event.name, event.groups)
                self.data = event.data
            case TasksLeased():
                self._lease(event)
            case PushAccepted():
                self._accept(event)
            case RoundMerged():
                self._merge(event)
            case PoolLeave():
                self._draws.add(self.members.pop(event.session).leases)

    def can_follow(self, event: Event) -> bool:
        match event:
            case TasksLeased() | PushAccepted() | PoolLeave() if event.session not in self.members:
                return False
            case TasksLeased():
                return event.tasks == self.next_tasks(len(event.tasks))
            case PushAccepted():
                member = self.members[event.session]
                return member.push not in self.pending and member.leases.keys() >= {*event.tasks, *event.dropped}
            case RoundMerged():
                return event.round == self.round + 1 and self.pending.keys() >= event.shares.keys()
            case RunFinished():
                return event.step <= self.round
        return True

    def _lease(self, event: TasksLeased) -> None:
        member = self.members[event.session]
        for position in event.tasks:
            self._draws.draw()
            member.leases[position] = member.granted
            member.granted += 1

    def _accept(self, event: PushAccepted) -> None:
        member = self.members[event.session]
        for position in event.tasks + event.dropped:
            member.leases.pop(position, None)
        member.groups = len(event.tasks)
        member.push = event.push
        member.merged_in = None
        self.pending[event.push] = event
        self.accepted_step[member.island] = event.step

    def _merge(self, event: RoundMerged) -> None:
        self.round = event.round
        for push_id in event.shares:
            session = self.pending.pop(push_id).session
            if session in self.members:
                self.members[session].merged_in = self.round
