"""Checkpoint folders: written whole or not at all, verified before use, and pruned only after a newer one stands."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from skerry.storage.atomic import atomic_folder, if_disk_fails, remove
from skerry.training import distcp, manifest, policy_files
from skerry.training.manifest import Damaged, File, Manifest


@dataclass(frozen=True)
class Checkpoint:
    """One step's folder, with what its state.json holds."""

    folder: Path
    step: int
    score: float | None
    state: dict[str, Any]
    format: int = manifest.FORMAT
    files: dict[str, File] = field(default_factory=dict)


class Checkpoints:
    """A run's checkpoints. Making this only reads.

    Only `newest` has been read to its end, since that takes minutes for a large model. The others in `whole` have
    all their files, with the right sizes.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.whole: list[Checkpoint] = []  # oldest first
        self.damaged: dict[Path, str] = {}  # with the causes
        for step, path in sorted((int(path.name[5:]), path) for path in folder.glob("step-*") if _is_named(path)):
            try:
                self.whole.append(_checkpoint(path, step, manifest.read(path)))
            except (Damaged, OSError) as error:
                self.damaged[path] = str(error)
        while self.whole:
            try:
                _verify(self.whole[-1])
                break
            except (Damaged, OSError) as error:
                self.damaged[self.whole.pop().folder] = str(error)

    @property
    def newest(self) -> Checkpoint | None:
        return self.whole[-1] if self.whole else None

    @property
    def steps(self) -> list[int]:
        """The steps that have a whole checkpoint."""
        return [checkpoint.step for checkpoint in self.whole]

    def set_aside_damaged(self) -> None:
        """Keep them for the user to look at, under names that no later resume reads."""
        for path in self.damaged:
            remove(path.with_suffix(".damaged"))
            path.rename(path.with_suffix(".damaged"))
        for pattern in ("step-*.partial", "step-*.outgoing"):
            for leftover in list(self._folder.glob(pattern)):
                remove(leftover)

    @contextmanager
    def writing(self, step: int, score: float | None, state: Mapping[str, Any]) -> Iterator[Path | None]:
        """Yields the folder for the tensors, or None if this step's are on disk already."""
        self._forget_deleted()
        if (newest := self.newest) and newest.step == step and newest.format == manifest.FORMAT:
            yield None
            target = newest.folder
            contents = Manifest(format=manifest.FORMAT, files=newest.files, score=score, state=dict(state))
            manifest.write(target, contents)
        else:
            target = self._folder / f"step-{step:06d}"
            with if_disk_fails(self._folder):
                self._folder.mkdir(exist_ok=True)
            with atomic_folder(target) as folder:
                yield folder
                contents = Manifest(
                    format=manifest.FORMAT, files=manifest.list_files(folder), score=score, state=dict(state)
                )
                manifest.write(folder, contents)
        self.whole = [checkpoint for checkpoint in self.whole if checkpoint.step != step]
        self.whole.append(_checkpoint(target, step, contents))

    def prune(self, keep: int, best_steps: Collection[int]) -> None:
        """Keep the newest `keep`, and those of `best_steps`. The newest is sound: verified, or just written."""
        self._forget_deleted()
        for checkpoint in self.whole[:-keep]:
            if checkpoint.step not in best_steps:
                # Renamed first, so that a kill leaves no half of it under its own name.
                remove(checkpoint.folder.rename(checkpoint.folder.with_suffix(".outgoing")))
                self.whole.remove(checkpoint)

    def _forget_deleted(self) -> None:
        """A user who is short of space may delete some while the run goes on."""
        self.whole = [checkpoint for checkpoint in self.whole if checkpoint.folder.exists()]


def _is_named(path: Path) -> bool:
    return re.fullmatch(r"step-[0-9]+", path.name) is not None


def _checkpoint(folder: Path, step: int, contents: Manifest) -> Checkpoint:
    return Checkpoint(folder, step, contents.score, contents.state, contents.format, contents.files)


def _verify(checkpoint: Checkpoint) -> None:
    if checkpoint.format == 1:
        distcp.verify(checkpoint.folder)
    else:
        manifest.verify_checksums(checkpoint.folder, checkpoint.files)
    policy_files.verify(checkpoint.folder)
