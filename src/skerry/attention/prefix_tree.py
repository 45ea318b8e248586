"""Sequences merged by their common prefixes, so that each distinct token is one node."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from skerry.kernels.common import Ints
from skerry.tokens import TokenSequence

Tokens = Ints | TokenSequence

SORTED_AT_ONCE = 2**20  # tokens, of all sequences together
LEAST_SORTED = 256  # tokens of each sequence


class Segment(NamedTuple):
    """The positions `start:stop`, which the sequences `first:end` have in common."""

    first: int
    end: int
    start: int
    stop: int


def tree_order(sequences: Sequence[Tokens]) -> list[int]:
    """The indices that put sequences with a common prefix next to each other, each after its own prefixes.

    It sorts by a stretch of tokens at a time, since all sequences in full can be far larger than their distinct tokens.
    """
    order: list[int] = []
    unsorted = [(list(range(len(sequences))), 0)]  # indices, and the position up to which their sequences are equal
    while unsorted:
        indices, start = unsorted.pop()
        if len(indices) < 2 or all(len(sequences[index]) <= start for index in indices):
            order += indices
            continue
        stop = start + max(LEAST_SORTED, SORTED_AT_ONCE // len(indices))
        keys = {index: np.asarray(sequences[index][start:stop]).tobytes() for index in indices}
        ties = [list(tied) for _, tied in groupby(sorted(indices, key=keys.__getitem__), keys.__getitem__)]
        unsorted += [(tied, stop) for tied in reversed(ties)]
    return order


def shared_lengths(sequences: Sequence[Tokens]) -> list[int]:
    """How many leading tokens each sequence has in common with the one before it."""
    shared = [0]
    for before, after in pairwise(map(np.asarray, sequences)):
        length = min(len(before), len(after))
        differences = np.flatnonzero(before[:length] != after[:length])
        shared.append(int(differences[0]) if len(differences) else length)
    return shared


class PrefixTree:
    """The prefix tree of sequences that are in `tree_order`. It may have several roots.

    Nodes are numbered depth first. Sequence i shares its first `shared[i]` tokens with the one before it, and adds the
    nodes `offsets[i]:offsets[i + 1]`.
    """

    def __init__(self, sequences: Sequence[Tokens], shared: list[int] | None = None) -> None:
        self.sequences = sequences
        self.shared = shared_lengths(sequences) if shared is None else shared
        added = [len(sequence) - shared for sequence, shared in zip(sequences, self.shared, strict=True)]
        self.offsets = np.cumsum([0, *added])

    @property
    def size(self) -> int:
        """The number of nodes."""
        return int(self.offsets[-1])

    def select(self, indices: Sequence[int]) -> PrefixTree:
        """The tree of some of the sequences, whose indices are in rising order."""
        shared = [min(self.shared[before + 1 : after + 1]) for before, after in pairwise(indices)]
        return PrefixTree([self.sequences[index] for index in indices], [0, *shared])

    def tokens(self) -> Ints:
        """Each node's token."""
        added = (sequence[shared:] for sequence, shared in zip(self.sequences, self.shared, strict=True))
        return np.concatenate([np.asarray(tokens) for tokens in added])

    def positions(self) -> Ints:
        """Each node's position in its sequences."""
        return np.arange(self.size) - np.repeat(self.offsets[:-1] - self.shared, np.diff(self.offsets))

    def parents(self) -> Ints:
        """Each node's parent, or -1 for a root."""
        parents = np.arange(self.size) - 1
        for first, shared, path in zip(self.offsets, self.shared, self.paths(), strict=False):
            if shared < len(path):
                parents[first] = path[shared - 1] if shared else -1
        return parents

    def paths(self) -> Iterator[Ints]:
        """For each sequence, the node of each of its tokens."""
        path = np.empty(0, np.int64)
        for index, shared in enumerate(self.shared):
            path = np.concatenate([path[:shared], np.arange(self.offsets[index], self.offsets[index + 1])])
            yield path

    def segments(self) -> list[Segment]:
        """The runs of nodes between branchings, depth first."""
        shared = [*self.shared, 0]
        segments = []
        branchings = [len(self.sequences)]  # later sequences, each of which parts from this one earlier than the last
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
        ends = self.offsets[[segment.end for segment in segments]]
        return np.repeat(ends, [segment.stop - segment.start for segment in segments])
