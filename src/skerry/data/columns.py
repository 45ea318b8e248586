"""Finds the columns that the settings name in a row as it was saved."""

import ast
import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

from pydantic_core import from_json

from skerry.data.rows import Row, without_nulls

# Where verl and TRL keep these, for a row that has no column of the name.
OTHER_PLACES = {
    "answer": ("reward_model.ground_truth", "ground_truth", "solution"),
    "ground_truth": ("reward_model.ground_truth",),
}
# How a list of messages or of tool schemas begins, when a table holds it as text.
RECORDS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value|type|function|name)["']\s*:""", re.IGNORECASE)
PYTHON_LITERAL = re.compile(r"[\s\[{]*'")
# A quoted string, or the gap between two records of a NumPy array, which `datasets` writes to CSV with no comma.
ARRAY_GAP = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|(?P<gap>\}\s+(?=\{))""")
ABSENT = object()


class Unreadable(Exception):
    """A row cannot be used. The caller adds where it is."""


class Columns:
    """The columns that a run uses. `structured` may hold messages or tool schemas, and `new_names` is data.rename."""

    def __init__(self, names: Collection[str], structured: Collection[str], new_names: Mapping[str, str]) -> None:
        self.names = {*names, *structured}
        self._structured = structured
        self._new_names = new_names
        self._renaming_for = functools.lru_cache(64)(self._find_renaming)

    def read(self, row: Row) -> Row:
        """The row with each of the run's columns under its own name, if it has it anywhere. It may change `row`."""
        if renaming := self._renaming_for(tuple(row)):
            row = {renaming.get(key, key): value for key, value in row.items()}

        for name in self.names - row.keys():
            own_place = [name] if "." in name else []
            for place in [*own_place, *OTHER_PLACES.get(name, ())]:
                if (value := _look_up(row, place)) is not ABSENT:
                    row[name] = value
                    break

        for name in self._structured:
            value = row.get(name)
            if isinstance(value, str) and RECORDS.match(value):
                value = _parse(value, name)
            elif isinstance(value, str) and name == "chat_template_kwargs" and value.lstrip().startswith("{"):
                row[name] = _parse(value, name)
            if isinstance(value, list):
                row[name] = without_nulls(value)
        return row

    def _find_renaming(self, keys: tuple[Any, ...]) -> dict[str, str]:
        """New names for a row with these keys: those of data.rename, and corrections of case and of spaces."""
        renaming = {old: new for old, new in self._new_names.items() if old in keys}
        renamed = [renaming.get(key, key) for key in keys]
        for new in renaming.values():
            if renamed.count(new) > 1:
                raise Unreadable(f'data.rename makes two columns called "{new}". Take another name.')

        missing = {name.partition(".")[0] for name in self.names if name not in renamed} - set(renamed)
        for name in missing:
            alike = [key for key in keys if key not in renaming and str(key).strip().casefold() == name.casefold()]
            if len(alike) > 1:
                raise Unreadable(f'"{name}" could be the column "{alike[0]}" or "{alike[1]}". Name one exactly.')
            renaming |= dict.fromkeys(alike, name)
        return renaming


def _look_up(row: Row, place: str) -> object:
    """The value at a dotted place, which may lead through lists and through JSON text, or `ABSENT`."""
    if place in row:
        return row[place]
    value: object = row
    for key in place.split("."):
        if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
            value = _parse(value, place)
        if isinstance(value, list) and key.isdecimal():
            value = {str(index): item for index, item in enumerate(value)}
        if not isinstance(value, dict) or key not in value:
            return ABSENT
        value = value[key]
    return value


def _parse(text: str, column: str) -> object:
    """The value of JSON, or of what pandas writes for a list or a dict."""
    try:
        if PYTHON_LITERAL.match(text):
            return ast.literal_eval(ARRAY_GAP.sub(_with_comma, text.strip()))
        return from_json(text)
    except (ValueError, SyntaxError, RecursionError, MemoryError) as error:
        raise Unreadable(f'column "{column}" begins as JSON, but is not valid ({error}).') from None


def _with_comma(match: re.Match[str]) -> str:
    return "}, " if match["gap"] else match[0]
