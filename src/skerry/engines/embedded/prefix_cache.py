"""The bookkeeping of the KV cache: which token's keys and values lie in which slot."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence

ROOT = -1  # the parent of a sequence's first token


def new_path() -> array[int]:
    """An empty path. A path holds the slots of one sequence's tokens."""
    return array("q")


class PrefixCache:
    """A prefix tree with one slot a token. A slot that no path holds stays cached until its room is needed."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.on_eviction: Callable[[int], None] = lambda slot: None
        self._slot_of: dict[tuple[int, int], int] = {}  # by the parent's slot and the token
        self._key_of: list[tuple[int, int]] = []  # the inverse of that
        self._holders: list[int] = []  # how many paths hold each slot
        # Least recently used first. A slot gets here after its descendants, so it outlives them.
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def room(self) -> int:
        """How many slots can be allocated."""
        return self.capacity - len(self._key_of) + len(self._idle)

    @property
    def extent(self) -> int:
        """How many slots have ever been used. They are the first ones."""
        return len(self._key_of)

    def follow(self, path: array[int], tokens: Sequence[int]) -> None:
        """Extend `path` along `tokens`, as far as they are cached."""
        while len(path) < len(tokens):
            parent = path[-1] if path else ROOT
            slot = self._slot_of.get((parent, tokens[len(path)]))
            if slot is None:
                return
            self._hold(slot)
            path.append(slot)

    def allocate(self, path: array[int], tokens: Sequence[int], count: int) -> Sequence[int]:
        """Extend `path` by `count` slots, and return those for the caller to fill. There must be room.

        A token that is cached keeps its slot. A hybrid model computes such a token again, for its state.
        """
        for token in tokens[len(path) : len(path) + count]:
            key = (path[-1] if path else ROOT, token)
            if key in self._slot_of:
                slot = self._slot_of[key]
                self._hold(slot)
            elif len(self._key_of) < self.capacity:
                slot = len(self._key_of)
                self._key_of.append(key)
                self._holders.append(1)
            else:
                slot, _ = self._idle.popitem(last=False)
                self.on_eviction(slot)
                del self._slot_of[self._key_of[slot]]
                self._key_of[slot] = key
                self._holders[slot] = 1
            self._slot_of[key] = slot
            path.append(slot)
        return path[len(path) - count :]

    def release(self, path: Sequence[int]) -> None:
        """Let a path's slots be evicted, unless another path holds them."""
        for slot in reversed(path):
            self._holders[slot] -= 1
            if not self._holders[slot]:
                self._idle[slot] = None

    def _hold(self, slot: int) -> None:
        self._holders[slot] += 1
        self._idle.pop(slot, None)
