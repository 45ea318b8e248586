"""What a scheduler is to do: which tasks it draws, and how a group gets its episodes."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from skerry.records import Group, Task

# Fills in a group's episodes, by running an agent or by reading a written example.
PlayGroup = Callable[[Group], Awaitable[None]]


@dataclass(frozen=True)
class Plan:
    """A run's tasks in their order, and where the run ends.

    A position is an index into that order, which goes on from one epoch into the next.
    """

    task_at: Callable[[int], Task]  # the task at a position
    steps: int | None = None  # the run ends after this many steps,
    positions: int | None = None  # or after this many tasks, if its length is given in epochs
    is_leased: bool = False  # an island has no positions of its own: it waits for those that the syncer leases to it
