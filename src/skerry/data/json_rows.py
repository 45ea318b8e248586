"""JSON lines, and JSON files that hold a list."""

import codecs
import json
import re
from array import array
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import from_json

from skerry.data.rows import MAX_NESTING, MAX_ROW_CHARACTERS, Row, Rows
from skerry.errors import UsageError

TOO_LONG = f"a row has at most {MAX_ROW_CHARACTERS:,} characters."
SPACE, SEPARATOR = re.compile(r"\s*"), re.compile(r"\s*,?\s*")
# As in {"data": [...]}.
WRAPPER = re.compile(r'\s*\{\s*"(?:data|rows|tasks|examples|train|test)"\s*:\s*(?=\[\s*\{)')


def read_lines(path: Path) -> Rows:
    """It holds the file's bytes, so that the file may be edited while the run goes on."""
    content = path.read_bytes()
    starts, stops, numbers = array("q"), array("q"), array("q")
    start = len(codecs.BOM_UTF8) * content.startswith(codecs.BOM_UTF8)
    for number in range(1, content.count(b"\n") + 2):
        stop = content.find(b"\n", start) % (len(content) + 1)
        if content[start : start + 1] == b"{" or content[start:stop].strip():
            starts.append(start)
            stops.append(stop)
            numbers.append(number)
        start = stop + 1

    def where(index: int) -> str:
        return f"{path}, line {numbers[index]}"

    def get(index: int) -> Row:
        try:
            return _row(content[starts[index] : stops[index]].decode(), "Each line must hold one object.")
        except UnicodeDecodeError:
            raise UsageError(f"{where(index)}: not UTF-8 text. Save the file as UTF-8.") from None
        except ValueError as error:
            raise UsageError(f"{where(index)}: {error}") from None

    for index in np.flatnonzero(np.array(stops) - np.array(starts) > MAX_ROW_CHARACTERS):
        get(int(index))
    return Rows(len(starts), lambda start, stop: list(map(get, range(start, stop))), where, path.parent)


def read_list(path: Path) -> Rows:
    """A list of objects, or objects one after another."""
    text, starts, stops = path.read_text(encoding="utf-8-sig"), array("q"), array("q")
    wrapper, decoder = WRAPPER.match(text), json.JSONDecoder()
    at = _past(SPACE, text, wrapper.end() if wrapper else 0)
    is_list = text.startswith("[", at)
    at = _past(SPACE, text, at + is_list)

    def where(index: int) -> str:
        return f"{path}, row {index + 1}"

    while not text.startswith("]", at) and (is_list or at < len(text)):
        try:
            stop = decoder.raw_decode(text, at)[1]
        except (ValueError, RecursionError) as error:
            cause = f"over {MAX_NESTING} levels of nesting" if isinstance(error, RecursionError) else error
            raise UsageError(f"{where(len(starts))}: not valid JSON ({cause}).") from None
        if stop - at > MAX_ROW_CHARACTERS:
            raise UsageError(f"{where(len(starts))}: {TOO_LONG}")
        starts.append(at)
        stops.append(stop)
        at = _past(SEPARATOR, text, stop)
    if text[at + is_list :].strip() != "}" * bool(wrapper):
        raise UsageError(f"{path}: more follows its list of tasks, after row {len(starts)}. Keep only that list.")

    def get(index: int) -> Row:
        try:
            return _row(text[starts[index] : stops[index]], "")
        except ValueError as error:
            raise UsageError(f"{where(index)}: {error}") from None

    return Rows(len(starts), lambda start, stop: list(map(get, range(start, stop))), where, path.parent)


def _past(pattern: re.Pattern[str], text: str, at: int) -> int:
    return match.end() if (match := pattern.match(text, at)) else at


def _row(text: str, advice: str) -> Row:
    if len(text) > MAX_ROW_CHARACTERS:
        raise ValueError(TOO_LONG)
    if advice and text.strip() == "[":
        raise ValueError("a list begins here. A file that is one list must be named .json.")
    try:
        row: Any = from_json(text)
    except ValueError as error:
        raise ValueError(
            f"not valid JSON ({str(error).replace('line 1 column', 'column')}). {advice}".strip()
        ) from None
    if not isinstance(row, dict):
        hint = " A file that is one list must be named .json." if advice and isinstance(row, list) else ""
        raise ValueError(
            f"each {'line' if advice else 'row'} must hold one JSON object, not a {type(row).__name__}.{hint}"
        )
    return row
