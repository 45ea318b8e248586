"""Which place in the task order is handed out next: by a run's ledger, or by a syncer to its islands."""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field


@dataclass
class Draws:
    """The positions that have yet to be drawn: those that were given back, and all from `next_position` on."""

    next_position: int = 0
    waiting: list[tuple[int, int]] = field(default_factory=list)  # a heap of (position, attempt)
    on_draw: Callable[[], None] = lambda: None

    def draw(self, positions: int | None = None) -> tuple[int, int] | None:
        """The next (position, attempt): those that wait first, then new ones below `positions`."""
        self.on_draw()
        if self.waiting:
            return heapq.heappop(self.waiting)
        if positions is not None and self.next_position >= positions:
            return None
        self.next_position += 1
        return self.next_position - 1, 0

    def add(self, positions: Iterable[int], attempt: int = 0) -> None:
        """Have these positions drawn before any new one."""
        for position in positions:
            heapq.heappush(self.waiting, (position, attempt))
