"""A source's rows. They stay in their file or in Arrow's memory, and become Python objects only when asked for."""

import contextlib
import hashlib
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from skerry.errors import UsageError

MAX_ROW_CHARACTERS = 2**22
MAX_NESTING = 200  # as in pydantic's JSON parser
# Of a large source, this many runs of rows are checked at the start.
RUNS = 50
RUN_ROWS = 1000

Row = dict[str, Any]


@dataclass(frozen=True)
class Rows:
    """A source's rows. Each caller gets copies of its own."""

    count: int
    between: Callable[[int, int], list[Row]]  # the rows from a start to a stop
    where: Callable[[int], str]  # a row's place, for messages
    folder: Path = Path()  # that paths in rows are relative to

    def get(self, index: int) -> Row:
        return self.between(index, index + 1)[0]

    def only(self, kept: Sequence[int] | NDArray[np.int64]) -> Rows:
        """The rows with these indices."""

        def between(start: int, stop: int) -> list[Row]:
            return [self.get(int(index)) for index in kept[start:stop]]

        return replace(self, count=len(kept), between=between, where=lambda index: self.where(int(kept[index])))

    def scan(self, everything: bool = False) -> Iterator[tuple[int, Row]]:
        """All rows; or of very many, runs that are spread from the first to the last."""
        for run in self._runs(everything):
            yield from enumerate(self.between(run.start, run.stop), run.start)

    def scan_readable(self, everything: bool = False) -> Iterator[tuple[int, Row]]:
        """As `scan`, but a row that cannot be read is left out."""
        for run in self._runs(everything):
            try:
                yield from enumerate(self.between(run.start, run.stop), run.start)
            except UsageError:
                for index in run:
                    with contextlib.suppress(UsageError):
                        yield index, self.get(index)

    def _runs(self, everything: bool) -> list[range]:
        starts: Sequence[int] = range(0, self.count, RUN_ROWS)
        if len(starts) > RUNS and not everything:
            starts = [run * (self.count - RUN_ROWS) // (RUNS - 1) for run in range(RUNS)]
        return [range(start, min(start + RUN_ROWS, self.count)) for start in starts]


class Fingerprint:
    """A digest of what rows mean, which survives another format, encoding mark or line ending."""

    def __init__(self, count: int) -> None:
        self._hash = hashlib.sha256(str(count).encode())

    def add(self, row: Row) -> None:
        self._hash.update(to_json(row, bytes_mode="base64", fallback=lambda value: type(value).__name__))

    def __str__(self) -> str:
        return self._hash.hexdigest()


def digest(value: Any) -> bytes:
    """Eight bytes that stand for a value. Unlike a `Fingerprint`, it tells pictures apart."""
    encoded = to_json(value, bytes_mode="base64", fallback=_describe)
    return hashlib.blake2b(encoded, digest_size=8).digest()


def _describe(value: Any) -> Any:
    if not hasattr(value, "getpixel"):
        return value.tolist() if hasattr(value, "tolist") else type(value).__name__
    # A picture from a table is still encoded, and decoding them all would take minutes.
    file = getattr(value, "fp", None)
    content = file.getvalue() if isinstance(file, io.BytesIO) else value.tobytes()
    return value.size, hashlib.sha256(content).hexdigest()


def from_arrow(table: Any, name: str, folder: Path = Path()) -> Rows:
    def between(start: int, stop: int) -> list[Row]:
        rows = table.slice(start, stop - start).to_pylist()
        return [{key: _opened(value) for key, value in row.items()} for row in rows]

    return Rows(table.num_rows, between, lambda index: f"{name}, row {index + 1}", folder)


def without_nulls(value: Any) -> Any:
    """The value without null fields. Arrow gives each record in a column all the others' fields, as nulls."""
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return value


def _opened(value: Any) -> Any:
    """A cell of an Arrow table, with its images opened. `datasets` stores one as its bytes or its path."""
    if isinstance(value, list):
        return [_opened(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"bytes", "path"}:
        from PIL import Image

        try:
            return Image.open(io.BytesIO(value["bytes"])) if value["bytes"] else value["path"]
        except OSError:
            return value["bytes"]
    return {key: _opened(item) for key, item in value.items() if item is not None}
