"""Anchors: a few places in a sequence, by which a stretch of it is found again in another sequence.

A place is an anchor if the digest of the items from there on is the least of the next few. That depends only on the
items, so a stretch has the same anchors wherever it stands. The method is known as winnowing, or minimizers.
"""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# How many items a digest covers, and so the shortest stretch that is found. Both are powers of two.
TOKEN_WIDTH = 16
TEXT_WIDTH = 32
LONGEST_SEARCHED = 2**22  # items; a longer sequence has no anchors, since finding them takes 30 bytes an item
MULTIPLIER = 0x9E3779B97F4A7C15


class Anchors(NamedTuple):
    """The anchors of one sequence, from first to last."""

    places: NDArray[np.int32]  # [anchors]
    digests: NDArray[np.uint64]  # [anchors]


class AnchorIndex:
    """For each digest, the latest sequence that has it as an anchor, and its first place there."""

    def __init__(self) -> None:
        self._digests = np.empty(0, np.uint64)  # [distinct anchors], sorted
        self._sequences = np.empty(0, np.int32)  # [distinct anchors]
        self._places = np.empty(0, np.int32)  # [distinct anchors]

    def add(self, number: int, anchors: Anchors) -> None:
        """Index the anchors of the sequence `number`."""
        digests = np.concatenate([anchors.digests, self._digests])
        sequences = np.concatenate([np.full_like(anchors.places, number), self._sequences])
        places = np.concatenate([anchors.places, self._places])

        self._digests, first = np.unique(digests, return_index=True)
        self._sequences = sequences[first]
        self._places = places[first]

    def find(self, anchors: Anchors) -> Iterator[tuple[int, int, int]]:
        """For each of `anchors` that is known: its place, the sequence that has it too, and its place there."""
        if not len(self._digests):
            return iter(())

        rows = np.searchsorted(self._digests, anchors.digests).clip(max=len(self._digests) - 1)  # [anchors]
        is_known = self._digests[rows] == anchors.digests  # [anchors]
        rows = rows[is_known]
        places = anchors.places[is_known]
        return zip(places.tolist(), self._sequences[rows].tolist(), self._places[rows].tolist(), strict=True)


def width_of(sequence: array[int] | str) -> int:
    """How many items of this kind of sequence a digest covers."""
    return TEXT_WIDTH if isinstance(sequence, str) else TOKEN_WIDTH


def anchors_of(sequence: array[int] | str) -> Anchors:
    """The anchors of a text, or of an array of 64-bit integers."""
    width = width_of(sequence)
    if not width <= len(sequence) <= LONGEST_SEARCHED:
        return Anchors(np.empty(0, np.int32), np.empty(0, np.uint64))

    digests = _rolling_digests(sequence, width)  # [items - width + 1]
    least = digests.copy()
    for span in _doubling_spans(width // 2):
        least[:-span] = np.minimum(least[:-span], least[span:])

    is_anchor = digests == least
    is_anchor[1:] &= digests[1:] != digests[:-1]  # one is enough for a run of equal items
    places = np.flatnonzero(is_anchor).astype(np.int32)
    return Anchors(places, digests[places])


def _rolling_digests(sequence: array[int] | str, width: int) -> NDArray[np.uint64]:
    """A digest of every `width` items in a row."""
    if isinstance(sequence, str):
        digests = np.frombuffer(sequence.encode("utf-32-le"), np.uint32).astype(np.uint64)
    else:
        digests = np.frombuffer(sequence, np.uint64)

    for span in _doubling_spans(width):
        digests = digests[:-span] * np.uint64(pow(MULTIPLIER, span, 2**64)) + digests[span:]
    return digests * np.uint64(MULTIPLIER)


def _doubling_spans(width: int) -> list[int]:
    """1, 2, 4 and so on: joining each place with the one that far ahead doubles what it covers, up to `width`."""
    return [2**power for power in range(width.bit_length() - 1)]
