"""Which token's keys and values lie in which slot."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence

ROOT = -1


class PrefixCache:
    """A prefix tree with one slot a token. A path holds the slots of one sequence, and keeps them from eviction."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slot_of: dict[tuple[int, int], int] = {}  # by (parent's slot, token)
        self._key_of: list[tuple[int, int]] = []
        self._holders: list[int] = []
        # Least recently used first. A slot gets here after its descendants, so it outlives them.
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def room(self) -> int:
        return self.capacity - len(self._key_of) + len(self._idle)

    @property
    def extent(self) -> int:
        """Every slot that was ever given out lies below this."""
        return len(self._key_of)

    def follow(self, path: "array[int]", tokens: Sequence[int]) -> None:
        """Extend `path` along `tokens` as far as they are cached."""
        while len(path) < len(tokens):
            slot = self._slot_of.get((path[-1] if path else ROOT, tokens[len(path)]))
            if slot is None:
                return
            self._holders[slot] += 1
            self._idle.pop(slot, None)
            path.append(slot)

    def allocate(self, path: "array[int]", tokens: Sequence[int], count: int) -> Sequence[int]:
        """Extend `path` by `count` new slots, which the caller must fill. There must be room."""
        for token in tokens[len(path) : len(path) + count]:
            key = (path[-1] if path else ROOT, token)
            if len(self._key_of) < self.capacity:
                slot = len(self._key_of)
                self._key_of.append(key)
                self._holders.append(1)
            else:
                slot, _ = self._idle.popitem(last=False)
                del self._slot_of[self._key_of[slot]]
                self._key_of[slot], self._holders[slot] = key, 1
            self._slot_of[key] = slot
            path.append(slot)
        return path[len(path) - count :]

    def release(self, path: Sequence[int]) -> None:
        for slot in reversed(path):
            self._holders[slot] -= 1
            if not self._holders[slot]:
                self._idle[slot] = None
