"""Finds the columns that the settings name in a row as it was saved."""

import ast
import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

from pydantic_core import from_json

from skerry.data.rows import Row, without_nulls

# Where verl and TRL keep them, for a row that has no column of the name.
ELSEWHERE = {
    "answer": ("reward_model.ground_truth", "ground_truth", "solution"),
    "ground_truth": ("reward_model.ground_truth",),
}
RECORDS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|type|function|name)["']\s*:""")
ABSENT = object()


class Unreadable(Exception):
    pass


class Columns:
    """The columns that a run uses. `structured` may hold messages or tool schemas, and `new_names` is data.rename."""

    def __init__(self, names: Collection[str], structured: Collection[str], new_names: Mapping[str, str]) -> None:
        self._new_names = new_names
        self.names, self._structured = {*names, *structured}, structured
        self._renaming = functools.lru_cache(64)(self._rename)

    def read(self, row: Row) -> Row:
        if renaming := self._renaming(tuple(row)):
            row = {renaming.get(key, key): value for key, value in row.items()}
        for name in self.names - row.keys():
            places = (name, *ELSEWHERE.get(name, ())) if "." in name else ELSEWHERE.get(name, ())
            if (
                value := next((v for place in places if (v := _nested(row, place)) is not ABSENT), ABSENT)
            ) is not ABSENT:
                row[name] = value
        for name in self._structured:
            value = row.get(name)
            if isinstance(value, str) and RECORDS.match(value):
                value = _parsed(value, name)
            if isinstance(value, list):
                row[name] = without_nulls(value)
        return row

    def _rename(self, keys: tuple[Any, ...]) -> dict[str, str]:
        renaming = {old: new for old, new in self._new_names.items() if old in keys}
        renamed = [renaming.get(key, key) for key in keys]
        if twice := next((new for new in renaming.values() if renamed.count(new) > 1), None):
            raise Unreadable(f'data.rename makes two columns called "{twice}". Take another name.')
        for name in {name.partition(".")[0] for name in self.names if name not in renamed} - {*renamed}:
            alike = [key for key in keys if key not in renaming and str(key).strip().casefold() == name.casefold()]
            if len(alike) > 1:
                raise Unreadable(f'"{name}" could be the column "{alike[0]}" or "{alike[1]}". Name one exactly.')
            renaming |= dict.fromkeys(alike, name)
        return renaming


def _nested(row: Row, place: str) -> Any:
    if place in row:
        return row[place]
    value: Any = row
    for key in place.split("."):
        if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
            value = _parsed(value, place)
        if isinstance(value, list) and key.isdecimal():
            value = dict(zip(map(str, range(len(value))), value, strict=True))
        if not isinstance(value, dict) or key not in value:
            return ABSENT
        value = value[key]
    return value


def _parsed(text: str, column: str) -> Any:
    """JSON, or what pandas writes for a list or a dict."""
    try:
        return ast.literal_eval(text.strip()) if re.match(r"[\s\[{]*'", text) else from_json(text)
    except (ValueError, SyntaxError, RecursionError, MemoryError) as error:
        raise Unreadable(f'column "{column}" begins as JSON, but is not valid ({error}).') from None
