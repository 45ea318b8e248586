"""Checkpoint folders: written whole or not at all, verified before use, and pruned only after a newer one stands."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skerry.errors import UsageError

FORMAT = 1
STATE_FILE = "state.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    score: float | None
    state: dict[str, Any]


def write_atomically(path: Path, text: str) -> None:
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def atomic_file(target: Path) -> Iterator[Path]:
    partial = target.with_name(f"{target.name}.partial")
    yield partial
    sync(partial)
    partial.replace(target)
    sync(target.parent)


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """A folder to fill, which takes the place of `target` only once it is whole and on disk."""
    partial, outgoing = target.with_name(f"{target.name}.partial"), target.with_name(f"{target.name}.outgoing")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in [*partial.rglob("*"), partial]:
            sync(path)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    if target.exists():
        shutil.rmtree(outgoing, ignore_errors=True)
        target.rename(outgoing)
    partial.rename(target)
    sync(target.parent)
    shutil.rmtree(outgoing, ignore_errors=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.whole: list[Checkpoint] = []  # oldest first
        self.damaged: dict[Path, str] = {}
        for step, path in sorted((int(path.name[5:]), path) for path in folder.glob("step-*") if _is_named(path)):
            try:
                self.whole.append(_read(path, step))
            except (OSError, ValueError, KeyError) as error:
                self.damaged[path] = str(error)

    @property
    def newest(self) -> Checkpoint | None:
        return self.whole[-1] if self.whole else None

    @property
    def best(self) -> Checkpoint | None:
        scored = [checkpoint for checkpoint in self.whole if checkpoint.score is not None]
        return max(scored, key=lambda checkpoint: checkpoint.score or 0.0, default=None)

    def set_aside_damaged(self) -> None:
        """Keep them for the user to look at, under names that no later resume reads."""
        for path in self.damaged:
            shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
            path.rename(path.with_suffix(".damaged"))
        for path in [*self._folder.glob("step-*.partial"), *self._folder.glob("step-*.outgoing")]:
            shutil.rmtree(path)

    @contextmanager
    def writing(self, step: int, score: float | None, state: dict[str, Any]) -> Iterator[Path | None]:
        """Yields the folder for the tensors, or None if this step's are on disk already."""
        target = self._folder / f"step-{step:06d}"
        if self.newest and self.newest.step == step:
            yield None
            _write_state(target, score, state)
            self.whole.pop()
        else:
            with atomic_folder(target) as folder:
                yield folder
                _write_state(folder, score, state)
        self.whole.append(Checkpoint(target, step, score, state))

    def prune(self, keep: int, keep_best: bool) -> None:
        best = self.best if keep_best else None
        for checkpoint in self.whole[:-keep]:
            if checkpoint is not best:
                shutil.rmtree(checkpoint.folder.rename(checkpoint.folder.with_suffix(".outgoing")))
                self.whole.remove(checkpoint)


def _is_named(path: Path) -> bool:
    return re.fullmatch(r"step-\d+", path.name) is not None


def _write_state(folder: Path, score: float | None, state: dict[str, Any]) -> None:
    files = [path for path in folder.iterdir() if path.is_file() and not path.name.startswith(STATE_FILE)]
    sizes = {path.name: path.stat().st_size for path in files}
    write_atomically(
        folder / STATE_FILE, json.dumps({"format": FORMAT, "files": sizes, "score": score, "state": state})
    )


def _read(folder: Path, step: int) -> Checkpoint:
    stored = json.loads((folder / STATE_FILE).read_bytes())
    if stored["format"] != FORMAT:
        raise UsageError(f"{folder} has checkpoint format {stored['format']}. It needs a newer Skerry.")
    for name, size in stored["files"].items():
        if (found := (folder / name).stat().st_size) != size:
            raise ValueError(f"{name} has {found} bytes instead of {size}")
    return Checkpoint(folder, step, stored["score"], stored["state"])
