"""Files and folders that appear whole or not at all, and only in the folder where their writing began."""

import errno
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from skerry.errors import RunError

DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


class DiskError(RunError):
    """A place takes no writes: its disk is full or broken, or its folder is gone."""


class SameFolder:
    """The folder that a path names now. While a file in it is open, no new folder can pass for it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._identity = path.stat()

    def is_there(self) -> bool:
        return self.path.exists() and os.path.samestat(self.path.stat(), self._identity)

    def check(self) -> None:
        if not self.is_there():
            raise _deleted(self.path)


def write_atomically(path: Path, text: str) -> None:
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def atomic_file(target: Path) -> Iterator[Path]:
    """A path to write, which takes the place of `target` only once it is whole and on disk."""
    with if_disk_fails(target), _partial_folder(target) as partial:
        with _synced_in_place(partial):
            yield partial / target.name
        (partial / target.name).replace(target)
        sync(target.parent)


@contextmanager
def atomic_folder(target: Path) -> Iterator[Path]:
    """A folder to fill, which takes the place of `target` only once it is whole and on disk."""
    outgoing = target.with_name(f"{target.name}.outgoing")
    with if_disk_fails(target), _partial_folder(target) as partial:
        with _synced_in_place(partial):
            yield partial
        if os.path.lexists(target):
            remove(outgoing)
            target.rename(outgoing)
        partial.rename(target)
        sync(target.parent)
        remove(outgoing)


@contextmanager
def if_disk_fails(place: Path) -> Iterator[None]:
    """Turns any library's report of a full or broken disk, or of a folder that is gone, into one line."""
    try:
        yield
    except DiskError:
        raise
    except Exception as error:
        if not place.parent.exists():
            raise _deleted(place.parent) from error
        if cause := _disk_error(error):
            raise DiskError(f"Cannot write {place}: {cause}. Make room on that disk, or move the folder.") from error
        raise


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """A file, a link or a whole folder, if it is there."""
    if path.is_symlink() or path.is_file():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def _partial_folder(target: Path) -> Iterator[Path]:
    """An empty folder beside `target`. Its name is unique, so that no other process can publish it."""
    for leftover in target.parent.glob(f"{glob.escape(target.name)}.*partial"):  # of a run that was killed
        remove(leftover)
    partial = target.with_name(f"{target.name}.{secrets.token_hex(4)}.partial")
    partial.mkdir()
    try:
        yield partial
    finally:
        remove(partial)


@contextmanager
def _synced_in_place(folder: Path) -> Iterator[None]:
    """Syncs what was written into `folder`, and raises if `folder` was deleted or moved meanwhile.

    That its path exists proves nothing: transformers makes every missing folder on the way to a file.
    """
    folders = [SameFolder(path) for path in [folder, *folder.absolute().parents]]
    held = os.open(folder, os.O_RDONLY)  # so that no new folder gets its inode's number
    try:
        yield
        for path in [*folder.rglob("*"), folder]:
            sync(path)
    finally:
        replaced = [each.path for each in folders if not each.is_there()]
        os.close(held)
        if replaced:
            remove(folder)
            for parent in replaced[1:]:
                with suppress(OSError):  # it is not empty, so it is another run's
                    parent.rmdir()
            raise _deleted(replaced[-1]) from None


def _deleted(folder: Path) -> DiskError:
    return DiskError(f"{folder} was deleted or moved while this run was writing it, so the run has stopped.")


def _disk_error(error: BaseException | None) -> str | None:
    """By its words, since safetensors and tokenizers raise no `OSError`, and a rank's error arrives as text."""
    while error is not None:
        for words in map(os.strerror, DISK_ERRORS):
            if words in str(error):
                return words
        error = error.__cause__ or error.__context__
    return None
