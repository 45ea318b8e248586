"""`data.holdout`: which rows are set aside. They are the same for every seed, so that runs can be compared."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Keys = NDArray[np.int64]  # one a row, equal where prompts are equal


def by_row(size: int, share: float) -> Indices:
    """The held-out rows of one source, whatever their prompts. Runs of format 1 were split this way."""
    return _shuffled(size)[: _quota(size, share)]


def by_prompt(sources: Sequence[Keys], share: float) -> list[Indices]:
    """The held-out rows of each source. All rows with one prompt, in whichever source, are on one side.

    Where no two prompts are equal, the result is that of `by_row`.
    """
    held = np.empty(0, np.int64)
    seen = np.empty(0, np.int64)
    for keys in sources:
        held = np.union1d(held, _choose(keys, _quota(len(keys), share), held, seen))
        seen = np.union1d(seen, keys)
    orders = [_shuffled(len(keys)) for keys in sources]
    return [order[np.isin(keys[order], held)] for keys, order in zip(sources, orders, strict=True)]


def _choose(keys: Keys, quota: int, held: Keys, seen: Keys) -> Keys:
    """More prompts to hold out, to come as near to `quota` rows as is possible from below, but at least one."""
    shuffled = keys[_shuffled(len(keys))]
    prompts, first_places, sizes = np.unique(shuffled[~np.isin(shuffled, held)], return_index=True, return_counts=True)
    taken = len(keys) - int(sizes.sum())
    # Prompts that an earlier source trains on come last, since taking them would raise its share too.
    candidates = np.lexsort((first_places, np.isin(prompts, seen)))
    chosen = []
    for candidate in candidates:
        if taken >= quota:
            break
        if taken + sizes[candidate] <= quota:
            chosen.append(candidate)
            taken += sizes[candidate]
    if not taken:
        chosen.append(min(candidates, key=lambda candidate: sizes[candidate]))
    return prompts[chosen]


def _shuffled(size: int) -> Indices:
    return np.random.RandomState(0).permutation(size)


def _quota(size: int, share: float) -> int:
    return min(max(1, round(share * size)), size - 1)
