"""Sequences stored as copies from earlier ones, so that what they share is stored once.

An agent that rewrites its history makes a new sequence each turn, which is mostly stretches of earlier ones. The same
code serves lists of tokens and texts. Time is linear in the sequences' total length.
"""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Items = TypeVar("Items", list[int], str)
# [source, start, length, added]: `length` items of the earlier sequence number `source` from `start`, then `added`.
Piece = list[Any]

SHORTEST_COPY = {list: 16, str: 32}  # powers of two
LONGEST_SEARCHED = 2**22  # items; a longer sequence shares only its beginning, since a search takes 30 bytes an item
MULTIPLIER = 0x9E3779B97F4A7C15


@dataclass
class Copy:
    """A stretch of the sequence being encoded, from `start` to `end`, that an earlier sequence holds too."""

    start: int
    end: int
    source: int
    shift: int  # its place in the source minus its place here


class Encoder(Generic[Items]):
    """Encodes each sequence against those that it was given before."""

    def __init__(self) -> None:
        self._sequences: list[Items] = []
        self._unindexed: list[int] = []
        self._places: dict[int, tuple[int, int]] = {}  # an anchor's latest sequence, and its first place there

    def add(self, sequence: Items) -> list[Piece]:
        """The pieces that `sequence` is made of."""
        number: int = len(self._sequences)
        before = self._sequences[-1] if number else sequence[:0]
        shared = _common_length(sequence, 0, before, 0)
        copies = [Copy(0, shared, number - 1, 0)] if shared else []
        self._sequences.append(sequence)
        if shared == len(before):
            # It only adds to the one before, which is the usual case, and needs no search.
            self._unindexed = [*(other for other in self._unindexed if other != number - 1), number]
        else:
            for other in self._unindexed:
                self._index(other, _anchors(self._sequences[other]))
            self._unindexed = []
            anchors = _anchors(sequence)
            self._find_copies(sequence, anchors, copies)
            self._index(number, anchors)
        return _pieces(sequence, copies)

    def _index(self, number: int, anchors: list[tuple[int, int]]) -> None:
        self._places.update({digest: (number, place) for place, digest in reversed(anchors)})

    def _find_copies(self, sequence: Items, anchors: list[tuple[int, int]], copies: list[Copy]) -> None:
        shortest = SHORTEST_COPY[type(sequence)]
        covered = copies[-1].end if copies else 0
        for place, digest in anchors:
            if place + shortest <= covered or digest not in self._places:
                continue
            number, origin = self._places[digest]
            source = self._sequences[number]
            length = _common_length(sequence, place, source, origin)
            if length < shortest:  # the digests were equal by chance
                continue
            start = place - _common_length(sequence, place, source, origin, backwards=True)
            # Text that comes often may have been matched with the wrong occurrence, which this copy then replaces.
            while copies and copies[-1].start >= start:
                copies.pop()
            if copies:
                copies[-1].end = min(copies[-1].end, start)
            covered = place + length
            copies.append(Copy(start, covered, number, origin - place))


def decode(pieces: list[Piece], earlier: list[Items], empty: Items) -> Items:
    """The sequence that `pieces` stand for, given those that were encoded before it."""
    sequence = empty[:]
    for source, start, length, added in pieces:
        if length:
            sequence += earlier[source][start : start + length]
        sequence += added
    return sequence


def _pieces(sequence: Items, copies: list[Copy]) -> list[Piece]:
    if not copies or copies[0].start:
        copies = [Copy(0, 0, 0, 0), *copies]
    next_starts = [*(copy.start for copy in copies[1:]), len(sequence)]
    return [
        [copy.source, copy.start + copy.shift, copy.end - copy.start, sequence[copy.end : next_start]]
        for copy, next_start in zip(copies, next_starts, strict=True)
    ]


def _anchors(sequence: Items) -> list[tuple[int, int]]:
    """Some places in `sequence`, each with a digest of the items from there on.

    A place is chosen if its digest is the least of the next few. That depends only on the items, so a stretch has the
    same anchors wherever it stands.
    """
    import numpy as np  # here, so that reports start quickly

    width = SHORTEST_COPY[type(sequence)]
    if not width <= len(sequence) <= LONGEST_SEARCHED:
        return []
    if isinstance(sequence, str):
        digests = np.frombuffer(sequence.encode("utf-32-le"), np.uint32).astype(np.uint64)
    else:
        digests = np.fromiter(sequence, np.int64, len(sequence)).view(np.uint64)
    spans = [2**power for power in range(width.bit_length() - 1)]
    for span in spans:  # each pass doubles the number of items that a digest covers
        digests = digests[:-span] * np.uint64(pow(MULTIPLIER, span, 2**64)) + digests[span:]
    digests *= np.uint64(MULTIPLIER)
    least = digests.copy()
    for span in spans[:-1]:
        least[:-span] = np.minimum(least[:-span], least[span:])
    is_anchor = digests == least
    is_anchor[1:] &= digests[1:] != digests[:-1]  # one is enough for a run of equal items
    places = np.flatnonzero(is_anchor)
    return list(zip(places.tolist(), digests[places].tolist(), strict=True))


def _common_length(first: Items, here: int, second: Items, there: int, backwards: bool = False) -> int:
    """How many items are equal from `here` in the first and `there` in the second. It compares whole slices."""
    limit = min(here, there) if backwards else min(len(first) - here, len(second) - there)
    length = 0
    stride = 64
    is_growing = True
    while stride and length < limit:
        size = min(stride, limit - length)
        low = -length - size if backwards else length
        if first[here + low : here + low + size] == second[there + low : there + low + size]:
            length += size
            stride = size * 2 if is_growing else max(size // 2, 1)
        else:
            is_growing = False
            stride = size // 2
    return length
