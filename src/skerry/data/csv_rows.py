"""CSV and TSV. Every cell stays text, so that an answer such as 007 is not retyped."""

import csv
import itertools
from array import array
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from skerry.data.rows import MAX_ROW_CHARACTERS, Row, Rows
from skerry.errors import UsageError

DELIMITERS = ",;\t|"
HEADER_LINES = 50  # within which the header must stand
BATCH = 2**14


class Header(NamedTuple):
    line: int  # from 0
    delimiter: str
    cells: list[str]


def read(path: Path, expected: Collection[str]) -> Rows:
    """`expected` are column names that mark the header, whatever stands above it."""
    import pyarrow as pa

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with path.open(encoding="utf-8-sig") as file:
        top = [file.readline(MAX_ROW_CHARACTERS) for _ in range(HEADER_LINES)]
        header = _find_header(
            top, {name.casefold() for name in expected}, "\t" if path.suffix.lower() == ".tsv" else ","
        )
        names = [cell.strip() for cell in header.cells]
        if twice := next((name for name in names if name and names.count(name) > 1), None):
            raise UsageError(f'{path}, line {header.line + 1}: two columns are called "{twice}". Rename one.')
        file.seek(0)
        lines = array("q")
        records = _records(file, header, path, lines)
        batches = iter(lambda: list(itertools.islice(records, BATCH)), [])
        kind = pa.list_(pa.large_string())
        cells = pa.chunked_array([pa.array(batch, kind) for batch in batches], kind)

    def between(start: int, stop: int) -> list[Row]:
        rows = (itertools.zip_longest(names, record) for record in cells[start:stop].to_pylist())
        return [{name: cell or None for name, cell in row if name} for row in rows]

    return Rows(len(lines), between, lambda index: f"{path}, line {lines[index]}", path.parent)


def _find_header(top: list[str], expected: set[str], usual: str) -> Header:
    """The first line with the most expected names; if none has any, the first that has two names or more."""

    def merit(header: Header) -> tuple[object, ...]:
        named = {cell.strip().casefold() for cell in header.cells} - {""}
        is_table = len(named) > 1 and not top[header.line].startswith("#")
        return len(named & expected), is_table, bool(named), -header.line, len(named), header.delimiter == usual

    lines = itertools.product(range(len(top)), DELIMITERS)
    found = (
        Header(n, mark, next(csv.reader([top[n]], delimiter=mark, skipinitialspace=True), [])) for n, mark in lines
    )
    best = max(found, key=merit)
    # With one name there is no delimiter to see, and a later row must not pass for the header.
    first = next((Header(n, usual, [line.strip().strip('"')]) for n, line in enumerate(top) if line.strip()), best)
    return (
        best
        if merit(best)[0] or sum(line.count(best.delimiter) > 0 for line in top) > len([*filter(None, top)]) / 2
        else first
    )


def _records(file: TextIO, header: Header, path: Path, lines: "array[int]") -> Iterator[list[str]]:
    """Notes in `lines` where each record begins."""
    written = [file.readline() for _ in range(header.line + 1)][-1]
    is_spaced, width = f"{header.delimiter} " in written, len(header.cells)
    reader = csv.reader(file, delimiter=header.delimiter, skipinitialspace=is_spaced, strict=True)
    line, has_gaps = header.line + 2, not all(map(str.strip, header.cells))
    try:
        for record in reader:
            if len(record) > width and "".join(record[width:]).strip():
                raise UsageError(
                    f"{path}, line {line}: {len(record)} cells, but the header has {width}. "
                    f"A cell that holds {header.delimiter!r} must be in double quotes."
                )
            if (size := len(joined := "".join(record))) > MAX_ROW_CHARACTERS:
                raise csv.Error("field larger than field limit")
            # A header comes again where files were joined.
            if size and not joined.isspace() and record != header.cells:
                if has_gaps and not header.cells[-1].strip() and "".join(record[width - 1 :]).strip():
                    raise UsageError(f"{path}, line {line}: its last cell is in a column that has no name.")
                lines.append(line)
                yield record
            line = header.line + 2 + reader.line_num
    except csv.Error as error:
        cause = "a double quote is not closed, or is not doubled inside a cell"
        if "limit" in str(error):
            cause = f"a row has at most {MAX_ROW_CHARACTERS:,} characters. Or {cause}"
        raise UsageError(f"{path}, line {line}: {cause}.") from None
