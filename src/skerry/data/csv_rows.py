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
RECORDS_AT_ONCE = 2**14  # that are Python objects, on their way into Arrow's memory


class Header(NamedTuple):
    """A line read as the header, with one delimiter."""

    line: int  # from 0
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> set[str]:
        return {cell.strip().casefold() for cell in self.cells} - {""}


def read(path: Path, expected: Collection[str]) -> Rows:
    """A table's rows. `expected` are column names that mark the header, whatever stands above it."""
    import pyarrow as pa

    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    usual_delimiter = "\t" if path.suffix.lower() == ".tsv" else ","
    with path.open(encoding="utf-8-sig") as file:
        top_lines = [file.readline(MAX_ROW_CHARACTERS) for _ in range(HEADER_LINES)]
        header = _find_header(top_lines, {name.casefold() for name in expected}, usual_delimiter)
        names = [cell.strip() for cell in header.cells]
        for name in filter(None, names):
            if names.count(name) > 1:
                raise UsageError(f'{path}, line {header.line + 1}: two columns are called "{name}". Rename one.')

        file.seek(0)
        line_numbers = array("q")
        records = _records(file, header, path, line_numbers)
        batches = iter(lambda: list(itertools.islice(records, RECORDS_AT_ONCE)), [])
        record_type = pa.list_(pa.large_string())
        cells = pa.chunked_array([pa.array(batch, record_type) for batch in batches], record_type)

    def between(start: int, stop: int) -> list[Row]:
        rows = (itertools.zip_longest(names, record) for record in cells[start:stop].to_pylist())
        return [{name: cell or None for name, cell in row if name} for row in rows]

    return Rows(len(line_numbers), between, lambda index: f"{path}, line {line_numbers[index]}", path.parent)


def _find_header(lines: list[str], expected: set[str], usual_delimiter: str) -> Header:
    """The first line with the most expected names; if none has any, the first that has two names or more."""

    def merit(header: Header) -> tuple[int, ...]:
        names = header.names
        is_table = len(names) > 1 and not lines[header.line].startswith("#")
        is_usual = header.delimiter == usual_delimiter
        return len(names & expected), is_table, bool(names), -header.line, len(names), is_usual

    candidates = (
        Header(number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for number, line in enumerate(lines)
        for delimiter in DELIMITERS
    )
    best = max(candidates, key=merit)
    most_lines_have_delimiter = 2 * sum(best.delimiter in line for line in lines) > sum(map(bool, lines))
    if best.names & expected or most_lines_have_delimiter:
        return best

    # With one column there is no delimiter to see, and a later row must not pass for the header.
    for number, line in enumerate(lines):
        if line.strip():
            return Header(number, usual_delimiter, [line.strip().strip('"')])
    return best


def _records(file: TextIO, header: Header, path: Path, line_numbers: array[int]) -> Iterator[list[str]]:
    """The cells of each row below the header. It notes in `line_numbers` where each row begins."""
    *_, header_text = (file.readline() for _ in range(header.line + 1))
    has_spaces = f"{header.delimiter} " in header_text
    reader = csv.reader(file, delimiter=header.delimiter, skipinitialspace=has_spaces, strict=True)
    width = len(header.cells)
    is_last_column_unnamed = bool(header.cells) and not header.cells[-1].strip()

    line = header.line + 2
    try:
        for record in reader:
            if len(record) > width and "".join(record[width:]).strip():
                raise UsageError(
                    f"{path}, line {line}: {len(record)} cells, but the header has {width}. "
                    f"A cell that holds {header.delimiter!r} must be in double quotes."
                )
            text = "".join(record)
            if len(text) > MAX_ROW_CHARACTERS:
                raise csv.Error("field larger than field limit")
            # The header comes again where files were joined.
            if text and not text.isspace() and record != header.cells:
                if is_last_column_unnamed and "".join(record[width - 1 :]).strip():
                    raise UsageError(f"{path}, line {line}: its last cell is in a column that has no name.")
                line_numbers.append(line)
                yield record
            line = header.line + 2 + reader.line_num
    except csv.Error as error:
        cause = "a double quote is not closed, or is not doubled inside a cell"
        if "limit" in str(error):
            cause = f"a row has at most {MAX_ROW_CHARACTERS:,} characters. Or {cause}"
        raise UsageError(f"{path}, line {line}: {cause}.") from None
