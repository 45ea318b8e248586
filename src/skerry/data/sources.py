"""Rows from a file, a folder, the hub or Python."""

import copy
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from skerry.config import Source
from skerry.data import csv_rows, json_rows
from skerry.data.rows import Row, Rows, from_arrow
from skerry.errors import UsageError, first_line, suggestion

GYM = "reasoning_gym:"
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def read(source: Source, setting: str, default_split: str, columns: Collection[str] = ()) -> Rows:
    """A source's rows. `columns` are those that it is expected to have."""
    path = Path(source.path)
    split = source.split or default_split
    if source.args and not source.path.startswith(GYM):
        raise UsageError(f'{setting}: args are settings for a "{GYM}NAME" source.')
    if source.rows is not None:
        rows = _from_python(source.rows.value, setting, split)
    elif source.path.startswith(GYM):
        rows = _read_gym(source, setting, split)
    elif not path.is_absolute():
        rows = _read_hub(source, setting, split)
    elif os.path.isfile(path / "state.json") or os.path.isfile(path / "dataset_dict.json"):
        rows = _read_saved(path, setting, split)
    else:
        rows = _read_files(_files_of(path, setting, split) if os.path.isdir(path) else [path], setting, columns)
    if not rows.count:
        raise UsageError(f"{setting}: {source.path} has no rows.")
    return rows


def blank(count: int) -> Rows:
    """Empty rows, for an agent that makes its own problems from the seed."""
    return Rows(count, lambda start, stop: [{} for _ in range(start, stop)], lambda _: "There is no data.train")


def _files_of(folder: Path, setting: str, split: str) -> list[Path]:
    whole = [folder / f"{split}{suffix}" for suffix in SUFFIXES if os.path.isfile(folder / f"{split}{suffix}")]
    parts = sorted([*folder.glob(f"{split}-*.parquet"), *folder.glob(f"data/{split}-*.parquet")])
    if len(whole) + bool(parts) != 1:
        found = f"both {whole[0].name} and {[*whole, *parts][1].name}" if whole else f"no file called {split}"
        raise UsageError(f"{setting}: {folder} has {found}. Name one file.")
    return whole or parts


def _read_files(paths: list[Path], setting: str, columns: Collection[str]) -> Rows:
    path = paths[0]
    try:
        path.stat()
        match path.suffix.lower():
            case ".jsonl" | ".ndjson":
                return json_rows.read_lines(path)
            case ".json":
                return json_rows.read_list(path)
            case ".csv" | ".tsv":
                return csv_rows.read(path, columns)
            case ".parquet":
                return _read_parquet(paths)
    except OSError as error:
        beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        hint = suggestion(path.name, beside) if isinstance(error, FileNotFoundError) else ""
        raise UsageError(f"{setting}: {path}: {error.strerror or error}.{hint}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None
    raise UsageError(f"{setting}: {path} must be one of: {', '.join(SUFFIXES)}. Save a spreadsheet as CSV in UTF-8.")


def _read_parquet(paths: list[Path]) -> Rows:
    import pyarrow as pa
    from pyarrow import parquet

    name = str(paths[0]) if len(paths) == 1 else f"{paths[0].parent} ({len(paths)} files)"
    try:
        tables = [parquet.ParquetFile(path).read() for path in paths]
        return from_arrow(pa.concat_tables(tables, promote_options="permissive"), name, paths[0].parent)
    except pa.ArrowException as error:
        raise UsageError(f"{name}: not readable as Parquet. ({first_line(error)})") from None


def _read_saved(path: Path, setting: str, split: str) -> Rows:
    import datasets  # slow to import

    try:
        saved = datasets.load_from_disk(path)
    except Exception as error:
        raise UsageError(f"{setting}: {path} does not load as a saved data set. ({first_line(error)})") from None
    return _from_python(saved, str(path), split)


def _read_hub(source: Source, setting: str, split: str) -> Rows:
    import datasets

    try:
        table = datasets.load_dataset(source.path, source.subset, split=split)
    except Exception as error:
        raise UsageError(
            f'{setting} = "{source.path}": there is no such file or folder, '
            f"and it did not load from the hub. ({first_line(error)})"
        ) from error
    return _from_python(table, f"{source.path} ({split})", split)


def _from_python(given: Any, name: str, split: str) -> Rows:
    if isinstance(given, Mapping):
        if split not in given:
            raise UsageError(f'{name} has no split "{split}" (found: {", ".join(given)}). Give one as split.')
        given = given[split]
    if hasattr(given, "with_format") and hasattr(given, "__len__"):
        # Through its own indexing, which follows a filter, a shuffle or a selection of columns.
        arrow = given.with_format("arrow")

        def between(start: int, stop: int) -> list[Row]:
            return from_arrow(arrow[start:stop], name).between(0, stop - start)

        return Rows(len(given), between, lambda index: f"{name}, row {index + 1}")
    if not isinstance(given, list | tuple):
        raise UsageError(f"{name} is a {type(given).__name__}. Give a path, a list of dicts or a Dataset.")

    def get(index: int) -> Row:
        if not isinstance(given[index], Mapping):
            raise UsageError(f"{name}, row {index + 1}: each row must be a dict, not a {type(given[index]).__name__}.")
        return copy.deepcopy(dict(given[index]))

    return Rows(
        len(given), lambda start, stop: list(map(get, range(start, stop))), lambda index: f"{name}, row {index + 1}"
    )


def _read_gym(source: Source, setting: str, split: str) -> Rows:
    try:
        from reasoning_gym import factory
    except ImportError:
        raise UsageError(f"{setting}: Reasoning Gym is not installed. It is Skerry's extra [gym].") from None
    name = source.path.removeprefix(GYM)
    if name not in factory.DATASETS:
        raise UsageError(f'{setting}: Reasoning Gym has no data set "{name}".{suggestion(name, factory.DATASETS)}')
    # Row i is drawn from seed + i, so the two splits start far apart.
    defaults = {"size": 2000, "seed": 0} if split == "train" else {"size": 200, "seed": 2**30}
    recipe = {"name": name} | defaults | source.args
    try:
        entries = list(factory.create_dataset(**recipe))
    except (AssertionError, TypeError, ValueError) as error:
        raise UsageError(f"{setting}: {source.path} does not take these args: {first_line(error)}.") from None
    gym = json.dumps(recipe, sort_keys=True, default=str)
    return _from_python([entry | {"prompt": entry["question"], "gym": gym} for entry in entries], source.path, split)
