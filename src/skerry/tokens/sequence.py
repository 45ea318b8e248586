"""A list-like view of token ids, and the store that the views of an episode share."""

import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, overload

from skerry.tokens.deltas import DeltaStore, DeltaWriter, common_length

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import DTypeLike, NDArray

INT64 = "q"  # an image's tokens are large negative ids
FIRST_COMPARED = 1024  # ids


def token_array(ids: Iterable[int] = ()) -> array[int]:
    """A new array of token ids. It is Python's own kind of array, since NumPy is slow to import."""
    return array(INT64, ids)


@dataclass(frozen=True, slots=True)
class StoredTokens:
    """One sequence of a store, which is sliced like an array."""

    store: DeltaStore[array[int]]
    number: int

    def __getitem__(self, part: slice) -> array[int]:
        return self.store.read(self.number, part.start, part.stop)


class Span(NamedTuple):
    """The ids of `source` from `start` to `stop`."""

    source: array[int] | StoredTokens
    start: int
    stop: int


class TokenSequence(Sequence[int]):
    """An immutable sequence of token ids, made of spans of arrays that other sequences share.

    It behaves like a list, and equals one with the same ids. Slicing and `+` copy no ids, and sequences that are
    pickled together still share their arrays. To read many ids, call `tolist()` or `np.asarray()` once.
    """

    __slots__ = ("_length", "_spans")
    _spans: tuple[Span, ...]
    _length: int

    def __init__(self, ids: Iterable[int] = ()) -> None:
        if isinstance(ids, TokenSequence):
            self._set_spans(ids._spans)
        else:
            source = token_array(ids)
            self._set_spans([Span(source, 0, len(source))])

    @classmethod
    def from_store(cls, store: DeltaStore[array[int]], number: int) -> TokenSequence:
        """The sequence `number` of a store, as long as it is now."""
        return cls._from_spans([Span(StoredTokens(store, number), 0, store.length(number))])

    @classmethod
    def _from_spans(cls, spans: Iterable[Span]) -> TokenSequence:
        sequence = cls.__new__(cls)
        sequence._set_spans(spans)
        return sequence

    def _set_spans(self, spans: Iterable[Span]) -> None:
        self._spans = tuple(span for span in spans if span.start < span.stop)
        self._length = sum(span.stop - span.start for span in self._spans)

    def toarray(self) -> array[int]:
        """The ids in a new array."""
        if not self._spans:
            return token_array()

        ids, *others = [source[start:stop] for source, start, stop in self._spans]
        for other in others:
            ids += other
        return ids

    def tolist(self) -> list[int]:
        """The ids in a new list."""
        return self.toarray().tolist()

    def common_prefix_length(self, other: Sequence[int]) -> int:
        """How many ids both sequences begin with."""
        other = TokenSequence(other)
        limit = min(len(self), len(other))
        length = self._shared_span_length(other)

        # In growing stretches, so that long sequences that part early are not read to their ends.
        size = FIRST_COMPARED
        while length < limit:
            stop = min(length + size, limit)
            length += common_length(self[length:stop].toarray(), other[length:stop].toarray())
            if length < stop:
                break
            size *= 8
        return length

    def startswith(self, prefix: Sequence[int]) -> bool:
        return len(prefix) <= len(self) and self.common_prefix_length(prefix) == len(prefix)

    def _shared_span_length(self, other: TokenSequence) -> int:
        """How many of the first ids are known to be equal without reading them, since both point to the same place."""
        if not self._spans or not other._spans:
            return 0

        own = self._spans[0]
        theirs = other._spans[0]
        if own.start != theirs.start or not _is_same_source(own, theirs):
            return 0
        return min(own.stop, theirs.stop) - own.start

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> TokenSequence: ...

    def __getitem__(self, index: int | slice) -> int | TokenSequence:
        if not isinstance(index, slice):
            place = range(self._length)[index]
            return self._slice(place, place + 1).toarray()[0]

        start, stop, step = index.indices(self._length)
        if step != 1:
            return TokenSequence(self.toarray()[index])
        return self._slice(start, stop)

    def _slice(self, start: int, stop: int) -> TokenSequence:
        spans = []
        for source, first, last in self._spans:
            spans.append(Span(source, max(first + start, first), min(first + stop, last)))
            start -= last - first
            stop -= last - first
        return self._from_spans(spans)

    def __iter__(self) -> Iterator[int]:
        return iter(self.toarray())

    def __reversed__(self) -> Iterator[int]:
        return reversed(self.toarray())

    def index(self, value: int, start: int = 0, stop: int = sys.maxsize) -> int:
        return self.toarray().index(value, start, stop)

    def __add__(self, other: Sequence[int]) -> TokenSequence:
        return self._from_spans(self._spans + TokenSequence(other)._spans)

    def __radd__(self, other: Sequence[int]) -> TokenSequence:
        return TokenSequence(other) + self

    def __eq__(self, other: object) -> bool:
        if isinstance(other, TokenSequence):
            return len(self) == len(other) and self.startswith(other)
        if isinstance(other, list):
            return len(self) == len(other) and self.tolist() == other
        return NotImplemented

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[np.int64]:
        import numpy as np

        if copy is False:
            raise ValueError("A TokenSequence cannot become an array without a copy.")
        return np.asarray(np.frombuffer(self.toarray(), np.int64), dtype)  # [tokens]

    def __repr__(self) -> str:
        return f"TokenSequence({self.tolist()})"


class TokenStore:
    """Stores the sequences of one episode, each as what it adds to the earlier ones."""

    def __init__(self) -> None:
        self._writer = DeltaWriter(token_array())

    def add(self, ids: Sequence[int]) -> TokenSequence:
        """The same ids, as a sequence that shares what it can with those that were added before."""
        number = self._writer.extend_or_add(TokenSequence(ids).toarray())
        return TokenSequence.from_store(self._writer.store, number)


def _is_same_source(first: Span, second: Span) -> bool:
    if isinstance(first.source, StoredTokens):
        return first.source == second.source
    return first.source is second.source  # `==` would read the arrays
