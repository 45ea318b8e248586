"""Sequences merged by their common prefixes."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


class Segment(NamedTuple):
    """Positions `start:stop`, which sequences `first:end` have in common."""

    first: int
    end: int
    start: int
    stop: int


def tree_order(sequences: Sequence[Ints]) -> list[int]:
    """Indices that put sequences with a common prefix next to each other, each after its own prefixes."""
    keys = [sequence.tobytes() for sequence in sequences]
    return sorted(range(len(keys)), key=keys.__getitem__)


def shared_lengths(sequences: Sequence[Ints]) -> list[int]:
    """How many leading tokens each sequence has in common with the one before it."""
    shared = [0]
    for before, after in pairwise(sequences):
        length = min(len(before), len(after))
        differences = np.flatnonzero(before[:length] != after[:length])
        shared.append(int(differences[0]) if len(differences) else length)
    return shared


class PrefixTree:
    """The prefix trees of sequences that are in tree order. Nodes are numbered depth first."""

    def __init__(self, sequences: Sequence[Ints]) -> None:
        self.sequences = sequences
        self.shared = shared_lengths(sequences)
        added = [len(sequence) - shared for sequence, shared in zip(sequences, self.shared, strict=True)]
        self.offsets = np.cumsum([0, *added])

    def tokens(self) -> Ints:
        return np.concatenate([sequence[shared:] for sequence, shared in zip(self.sequences, self.shared, strict=True)])

    def positions(self) -> Ints:
        return np.arange(self.offsets[-1]) - np.repeat(self.offsets[:-1] - self.shared, np.diff(self.offsets))

    def paths(self) -> list[Ints]:
        """For each sequence, the node of each of its tokens."""
        paths, path = [], np.empty(0, np.int64)
        for index, shared in enumerate(self.shared):
            path = np.concatenate([path[:shared], np.arange(self.offsets[index], self.offsets[index + 1])])
            paths.append(path)
        return paths

    def segments(self) -> list[Segment]:
        """The runs of nodes between branchings, depth first."""
        shared = [*self.shared, 0]
        segments, branchings = [], [len(self.sequences)]
        for index in reversed(range(len(self.sequences))):
            stop = len(self.sequences[index])
            while True:
                end = branchings[-1]
                start = max(shared[end], shared[index])
                if start < stop:
                    segments.append(Segment(index, end, start, stop))
                    stop = start
                if shared[end] <= shared[index]:
                    break
                branchings.pop()
            branchings.append(index)
        return segments[::-1]

    def subtree_ends(self) -> Ints:
        """For each node, the first node after its descendants."""
        segments = self.segments()
        return np.repeat(self.offsets[[s.end for s in segments]], [s.stop - s.start for s in segments])
