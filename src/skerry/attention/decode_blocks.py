"""Cuts the cached keys of decoding sequences into blocks, so that a common prefix is read once for all."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from skerry.attention.prefix_tree import PrefixTree
from skerry.kernels.common import Ints


class Block(NamedTuple):
    """The positions `start:stop`, which the rows `first:end` read. Blocks of one level have no row in common."""

    level: int
    first: int
    end: int
    start: int
    stop: int


def split_into_blocks(paths: Sequence[Ints], pays: Callable[[int, int], bool]) -> tuple[list[Block], list[Block]]:
    """The shared blocks, depth first, and then each row's own block, which has level 0.

    `paths` are the cache slots of each row, in tree order. `pays(rows, keys)` says whether a block is worth sharing.
    """
    lengths = [len(path) for path in paths]
    covered = np.zeros_like(lengths)  # each row's positions that shared blocks hold so far
    levels = np.ones_like(lengths)
    shared = []
    for first, end, _, stop in PrefixTree(paths).segments():
        stop = min(stop, lengths[first] - 1)  # every row keeps a block of its own
        if end - first > 1 and stop > covered[first] and pays(end - first, stop - covered[first]):
            shared.append(Block(levels[first], first, end, covered[first], stop))
            covered[first:end] = stop
            levels[first:end] += 1
    own = [Block(0, row, row + 1, covered[row], length) for row, length in enumerate(lengths)]
    return shared, own
