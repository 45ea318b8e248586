"""The order of training tasks: a function of seed and position alone, so that a resumed run keeps it."""

import functools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from skerry.records import Task, derive_seed

MIX_PERIOD = 1000  # positions over which a mix meets its weights exactly


class Tasks(Protocol):
    """One source's tasks."""

    weight: float | None
    fingerprint: str

    def __len__(self) -> int: ...

    def task(self, index: int, position: int) -> Task: ...


class TaskOrder:
    """The task at each position.

    Without weights, an epoch holds every row once. With them, each source goes through epochs of its own.
    """

    def __init__(self, sets: Sequence[Tasks], seed: int, shuffle: bool) -> None:
        self._sets = sets
        self._seed = seed
        self._shuffle = shuffle
        self._starts = np.cumsum([0, *map(len, sets)])
        self._permutation = functools.lru_cache(maxsize=2 * len(sets))(self._permute)
        self._pattern = _interleave([source.weight for source in sets if source.weight])

    @property
    def epoch_size(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, position: int) -> Task:
        if len(self._pattern):
            period, offset = divmod(position, len(self._pattern))
            source = int(self._pattern[offset])
            is_its_turn = self._pattern == source
            earlier_draws = period * int(is_its_turn.sum()) + int(is_its_turn[:offset].sum())
            index = self._pick(source, earlier_draws, len(self._sets[source]))
        else:
            joined = self._pick(0, position, self.epoch_size)
            source = int(np.searchsorted(self._starts, joined, side="right")) - 1
            index = joined - int(self._starts[source])
        return self._sets[source].task(index, position)

    def _pick(self, stream: int, draw: int, size: int) -> int:
        epoch, offset = divmod(draw, size)
        return int(self._permutation(stream, epoch, size)[offset]) if self._shuffle else offset

    def _permute(self, stream: int, epoch: int, size: int) -> NDArray[np.int64]:
        # RandomState's stream is frozen, so a run can be resumed under another NumPy.
        return np.random.RandomState(derive_seed(self._seed, "order", stream, epoch) % 2**32).permutation(size)


def _interleave(weights: Sequence[float]) -> NDArray[np.int64]:
    """One period of sources, each spread evenly through it and present at least once."""
    counts = [max(1, round(MIX_PERIOD * weight / sum(weights))) for weight in weights]
    due = [((draw + 0.5) / count, source) for source, count in enumerate(counts) for draw in range(count)]
    return np.array([source for _, source in sorted(due)], np.int64)
