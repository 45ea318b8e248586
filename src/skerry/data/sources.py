"""Rows from a JSONL file, a folder or the hub."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from skerry.config import Source
from skerry.errors import UsageError, first_line, suggestion

MAX_ROW_CHARACTERS = 2**22
GYM = "reasoning_gym:"


@dataclass(frozen=True)
class Rows:
    """Rows are parsed when they are asked for, so each caller gets a copy of its own."""

    count: int
    get: Callable[[int], dict[str, Any]]
    where: Callable[[int], str]
    fingerprint: str
    folder: Path = Path()  # that paths in rows are relative to

    def only(self, kept: list[int]) -> "Rows":
        get, where = (lambda index: self.get(kept[index])), (lambda index: self.where(kept[index]))
        return Rows(len(kept), get, where, self.fingerprint, self.folder)


def read(source: Source, setting: str, default_split: str) -> Rows:
    path, split = Path(source.path), source.split or default_split
    if source.path.startswith(GYM):
        return _read_gym(source, setting, split)
    if source.args:
        raise UsageError(f'{setting}: args are settings for a "{GYM}NAME" source.')
    if not path.is_absolute():
        return _read_hub(source, setting, split)
    if os.path.isdir(path):
        path /= f"{split}.jsonl"
    return _read_jsonl(path, setting)


def blank(count: int) -> Rows:
    """For an agent that makes its own problems from the seed."""
    return Rows(count, lambda _: {}, lambda _: "There is no data.train", "blank")


def _read_jsonl(path: Path, setting: str) -> Rows:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        hint = suggestion(path.name, beside) if isinstance(error, FileNotFoundError) else ""
        raise UsageError(f"{setting}: {path}: {error.strerror}.{hint}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8 text. Tasks are read from JSONL saved as UTF-8.") from None
    # Not splitlines(), which also splits at separators that JSON allows inside a string.
    lines = text.split("\n")
    filled = [number for number, line in enumerate(lines) if line.strip()]

    def where(index: int) -> str:
        return f"{path}, line {filled[index] + 1}"

    def get(index: int) -> dict[str, Any]:
        line = lines[filled[index]]
        if len(line) > MAX_ROW_CHARACTERS:
            raise UsageError(f"{where(index)}: a row has at most {MAX_ROW_CHARACTERS:,} characters.")
        try:
            row = from_json(line)
        except ValueError as error:
            cause = str(error).replace("line 1 column", "column")
            raise UsageError(f"{where(index)}: not valid JSON ({cause}). Each line must hold one object.") from None
        if not isinstance(row, dict):
            raise UsageError(f"{where(index)}: each line must hold one JSON object, not a {type(row).__name__}.")
        return row

    if not filled:
        raise UsageError(f"{setting}: {path} has no rows.")
    content = "\n".join(lines[number].strip() for number in filled)
    return Rows(len(filled), get, where, hashlib.sha256(content.encode()).hexdigest(), path.parent)


def _read_hub(source: Source, setting: str, split: str) -> Rows:
    import datasets  # slow to import, and only needed here

    try:
        table = datasets.load_dataset(source.path, source.subset, split=split)
    except Exception as error:
        raise UsageError(
            f'{setting} = "{source.path}": there is no such file or folder, '
            f"and it did not load from the hub. ({first_line(error)})"
        ) from error
    if not len(table):
        raise UsageError(f'{setting}: the split "{split}" of {source.path} has no rows.')
    name = f"{source.path} ({split})"
    return Rows(len(table), table.__getitem__, lambda index: f"{name}, row {index + 1}", f"{name}: {len(table)} rows")


def _read_gym(source: Source, setting: str, split: str) -> Rows:
    try:
        from reasoning_gym import factory
    except ImportError:
        raise UsageError(f"{setting}: Reasoning Gym is not installed. It is Skerry's extra [gym].") from None
    name = source.path.removeprefix(GYM)
    if name not in factory.DATASETS:
        raise UsageError(f'{setting}: Reasoning Gym has no data set "{name}".{suggestion(name, factory.DATASETS)}')
    # Row i is drawn from seed + i, so the two splits start far apart.
    recipe = (
        {"name": name} | ({"size": 2000, "seed": 0} if split == "train" else {"size": 200, "seed": 2**30}) | source.args
    )
    try:
        entries = list(factory.create_dataset(**recipe))
    except (AssertionError, TypeError, ValueError) as error:
        raise UsageError(f"{setting}: {source.path} does not take these args: {first_line(error)}.") from None
    gym = json.dumps(recipe, sort_keys=True, default=str)

    def get(index: int) -> dict[str, Any]:
        return entries[index] | {"prompt": entries[index]["question"], "gym": gym}

    return Rows(len(entries), get, lambda index: f"{source.path}, row {index + 1}", gym)
