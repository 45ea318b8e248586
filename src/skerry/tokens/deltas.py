"""Sequences kept as copies from earlier ones, so that what they share is kept once.

An agent that rewrites its history makes a new sequence each turn, which is mostly stretches of earlier ones. The same
code serves tokens and texts, in memory and on disk.
"""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from skerry.tokens.anchors import AnchorIndex


class Piece[Items: ("array[int]", str)](NamedTuple):
    """`length` items of the earlier sequence number `source` from `start` on, and then the new items `added`."""

    source: int
    start: int
    length: int
    added: Items


class Stretch(NamedTuple):
    """The items from `start` to `stop` of the sequence number `source`."""

    source: int
    start: int
    stop: int


class DeltaStore[Items: ("array[int]", str)]:
    """Numbered sequences, each a list of pieces. Nothing in it ever changes, but its last sequence may grow.

    A piece copies from a sequence that may itself be made of copies. That keeps the number of pieces a turn constant.
    """

    def __init__(self, empty: Items, sequences: Iterable[list[Piece[Items]]] = ()) -> None:
        self.empty: Items = empty
        self.sequences: list[list[Piece[Items]]] = list(sequences)

    def length(self, number: int) -> int:
        return sum(piece.length + len(piece.added) for piece in self.sequences[number])

    def read(self, number: int, start: int = 0, stop: int | None = None) -> Items:
        """A copy of the items of one sequence from `start` to `stop`."""
        if stop is None:
            stop = self.length(number)

        items = self.empty[:]
        # A stack in place of recursion, since copies of copies go as deep as an episode has turns.
        pending: list[Stretch | Items] = [Stretch(number, start, stop)]
        while pending:
            part = pending.pop()
            if isinstance(part, Stretch):
                pending += reversed(self._parts_of(part))
            else:
                items += part
        return items

    def origin(self, stretch: Stretch) -> Stretch:
        """The earliest place that holds the same items in one stretch. Copying from there keeps reads short."""
        while True:
            parts = self._parts_of(stretch)
            if len(parts) != 1 or not isinstance(parts[0], Stretch):
                return stretch
            stretch = parts[0]

    def _parts_of(self, stretch: Stretch) -> list[Stretch | Items]:
        """What a stretch is made of, in order: stretches of earlier sequences, and items."""
        number, start, stop = stretch
        parts: list[Stretch | Items] = []

        # `start` and `stop` count from the beginning of the part that is looked at.
        for source, offset, length, added in self.sequences[number]:
            if length and start < length and stop > 0:
                parts.append(Stretch(source, offset + max(start, 0), offset + min(stop, length)))
            start -= length
            stop -= length

            if added and start < len(added) and stop > 0:
                parts.append(added[max(start, 0) : stop])
            start -= len(added)
            stop -= len(added)

            if stop <= 0:
                break
        return parts


@dataclass
class Match:
    """A stretch of the sequence being added, from `start` to `stop`, that an earlier sequence holds too."""

    start: int
    stop: int
    source: int
    shift: int  # its place in the source minus its place here


class DeltaWriter[Items: ("array[int]", str)]:
    """Adds sequences to a new store, and finds what each shares with the earlier ones.

    It holds the latest sequence whole, and an index for the search. The store needs neither, and outlives it.
    """

    def __init__(self, empty: Items) -> None:
        self.store: DeltaStore[Items] = DeltaStore(empty)
        self.latest: Items = empty
        self._index: AnchorIndex | None = None
        self._is_latest_indexed = False

    def add(self, sequence: Items) -> int:
        """Store a sequence, and return its number."""
        number = len(self.store.sequences)
        shared = common_length(sequence, self.latest)
        matches = [Match(0, shared, number - 1, 0)] if shared else []

        # Usually a sequence only adds to the one before, and needs no search.
        needs_search = shared < len(self.latest)
        if needs_search:
            self._search(sequence, number, matches)

        self.store.sequences.append(self._pieces(sequence, matches))
        self.latest = sequence
        self._is_latest_indexed = needs_search
        return number

    def extend_or_add(self, sequence: Items) -> int:
        """Like `add`, but a sequence that begins with the latest one takes its place and number."""
        if not self.store.sequences or sequence[: len(self.latest)] != self.latest:
            return self.add(sequence)

        pieces = self.store.sequences[-1]
        pieces[-1] = pieces[-1]._replace(added=pieces[-1].added + sequence[len(self.latest) :])
        self.latest = sequence
        self._is_latest_indexed = False
        return len(self.store.sequences) - 1

    def _search(self, sequence: Items, number: int, matches: list[Match]) -> None:
        """Add to `matches` the other stretches that earlier sequences hold, and index `sequence` for later searches."""
        from skerry.tokens import anchors  # here, since it imports NumPy, and reports and workers must start quickly

        if self._index is None:
            self._index = anchors.AnchorIndex()
        if not self._is_latest_indexed:
            self._index.add(number - 1, anchors.anchors_of(self.latest))

        own_anchors = anchors.anchors_of(sequence)
        shortest = anchors.width_of(sequence)
        sources = {number - 1: self.latest}
        covered = matches[-1].stop if matches else 0
        for place, source, source_place in self._index.find(own_anchors):
            if place + shortest <= covered:
                continue
            if source not in sources:
                sources[source] = self.store.read(source)

            after = common_length(sequence, sources[source], place, source_place)
            if after < shortest:  # the digests were equal by chance
                continue
            before = common_length(sequence, sources[source], place, source_place, backwards=True)
            covered = place + after
            _append_match(matches, Match(place - before, covered, source, source_place - place))

        self._index.add(number, own_anchors)

    def _pieces(self, sequence: Items, matches: list[Match]) -> list[Piece[Items]]:
        """A piece for each match, with the items up to the next match."""
        starts = [match.start for match in matches] + [len(sequence)]

        pieces: list[Piece[Items]] = []
        if not matches or starts[0] > 0:
            pieces.append(Piece(0, 0, 0, sequence[: starts[0]]))
        for match, next_start in zip(matches, starts[1:], strict=True):
            copied = Stretch(match.source, match.start + match.shift, match.stop + match.shift)
            source, start, stop = self.store.origin(copied)
            pieces.append(Piece(source, start, stop - start, sequence[match.stop : next_start]))
        return pieces


def _append_match(matches: list[Match], match: Match) -> None:
    """Append a match in place of what it overlaps: text that comes often may have matched the wrong occurrence."""
    while matches and matches[-1].start >= match.start:
        matches.pop()
    if matches:
        matches[-1].stop = min(matches[-1].stop, match.start)
    matches.append(match)


def common_length[Items: ("array[int]", str)](
    first: Items, second: Items, here: int = 0, there: int = 0, backwards: bool = False
) -> int:
    """How many items are equal from `here` in the first sequence and `there` in the second.

    It compares whole slices, which double in size until one differs, and then halve.
    """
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
