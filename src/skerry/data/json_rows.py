"""JSON lines, and JSON files that hold a list. Rows stay encoded until they are asked for."""

import codecs
from array import array
from collections.abc import Callable
from pathlib import Path

import numpy as np
from pydantic_core import from_json, to_json

from skerry.data.rows import MAX_NESTING, MAX_ROW_CHARACTERS, Row, Rows
from skerry.errors import UsageError

WRAPPER_KEYS = ("data", "rows", "tasks", "examples", "train", "test")  # as in {"data": [...]}
TOO_LONG = f"a row has at most {MAX_ROW_CHARACTERS:,} characters."
NAME_IT_JSON = "A file that is one list must be named .json."


def read_lines(path: Path) -> Rows:
    """A file with an object on each line. Its bytes are held, so that it may be edited while the run goes on."""
    return _from_lines(path.read_bytes(), path.parent, lambda number: f"{path}, line {number}")


def read_list(path: Path) -> Rows:
    """A file that holds a list of objects. JSON lines are often named .json too."""
    try:
        document = from_json(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise
    except ValueError as error:
        if str(error).startswith("trailing characters"):
            return read_lines(path)
        cause = f"over {MAX_NESTING} levels of nesting" if "recursion limit" in str(error) else error
        raise UsageError(f"{path}: not valid JSON ({cause}).") from None

    lines = bytearray()
    for number, row in enumerate(_rows_in(document, path), 1):
        if not isinstance(row, dict):
            raise UsageError(f"{path}, row {number}: each row must hold one JSON object, not a {type(row).__name__}.")
        lines += to_json(row) + b"\n"
    return _from_lines(lines, path.parent, lambda number: f"{path}, row {number}")


def _rows_in(document: object, path: Path) -> list[object]:
    """The list of rows in a file: the document itself, what it wraps, or else the document as the only row."""
    if isinstance(document, list):
        return document
    if isinstance(document, dict) and document:
        key, value = next(iter(document.items()))
        if key in WRAPPER_KEYS and isinstance(value, list) and value and isinstance(value[0], dict):
            if len(document) > 1:
                raise UsageError(
                    f"{path}: more follows its list of tasks, after row {len(value)}. Keep only that list."
                )
            return value
    return [document]


def _from_lines(content: bytes | bytearray, folder: Path, name_line: Callable[[int], str]) -> Rows:
    starts = array("q")
    stops = array("q")
    line_numbers = array("q")
    start = len(codecs.BOM_UTF8) if content.startswith(codecs.BOM_UTF8) else 0
    for number in range(1, content.count(b"\n") + 2):
        stop = content.find(b"\n", start)
        if stop < 0:
            stop = len(content)
        if content[start : start + 1] == b"{" or content[start:stop].strip():  # the first test spares a copy
            starts.append(start)
            stops.append(stop)
            line_numbers.append(number)
        start = stop + 1

    def where(index: int) -> str:
        return name_line(line_numbers[index])

    def get(index: int) -> Row:
        try:
            return _parse_line(content[starts[index] : stops[index]].decode())
        except UnicodeDecodeError:
            raise UsageError(f"{where(index)}: not UTF-8 text. Save the file as UTF-8.") from None
        except ValueError as error:
            raise UsageError(f"{where(index)}: {error}") from None

    # A row that is too long is refused now, wherever it is.
    for index in np.flatnonzero(np.array(stops) - np.array(starts) > MAX_ROW_CHARACTERS):
        get(int(index))
    return Rows(len(starts), lambda start, stop: list(map(get, range(start, stop))), where, folder)


def _parse_line(text: str) -> Row:
    if len(text) > MAX_ROW_CHARACTERS:
        raise ValueError(TOO_LONG)
    if text.strip() == "[":
        raise ValueError(f"a list begins here. {NAME_IT_JSON}")
    try:
        row = from_json(text)
    except ValueError as error:
        cause = str(error).replace("line 1 column", "column")
        raise ValueError(f"not valid JSON ({cause}). Each line must hold one object.") from None
    if not isinstance(row, dict):
        hint = f" {NAME_IT_JSON}" if isinstance(row, list) else ""
        raise ValueError(f"each line must hold one JSON object, not a {type(row).__name__}.{hint}")
    return row
