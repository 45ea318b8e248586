"""Atomic writes: files and folders that appear whole or not at all, and only where their writing began."""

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
    """A write has failed because the disk is full or broken, or because the folder is gone."""


class SameFolder:
    """Remembers which folder a path names, to notice if that one is later deleted, moved or replaced.

    It goes by the folder's inode. While a file in the folder is open, no new folder can get that inode.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._identity = path.stat()

    def is_there(self) -> bool:
        """Whether the path still names the same folder."""
        return self.path.exists() and os.path.samestat(self.path.stat(), self._identity)

    def check(self) -> None:
        """Raise `DiskError` if the folder is no longer there."""
        if not self.is_there():
            raise _deleted(self.path)


def write_atomically(path: Path, text: str) -> None:
    """Write a text file, which takes the place of `path` only once it is whole and on disk."""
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

        # A rename cannot replace a folder that holds files, so the old one is first moved aside.
        if os.path.lexists(target):
            remove(outgoing)
            target.rename(outgoing)
        partial.rename(target)
        sync(target.parent)
        remove(outgoing)


@contextmanager
def if_disk_fails(place: Path) -> Iterator[None]:
    """Turn any library's error about a full or broken disk, or a folder that is gone, into a `DiskError`."""
    try:
        yield
    except DiskError:
        raise
    except Exception as error:
        if not place.parent.exists():
            raise _deleted(place.parent) from error
        if cause := _disk_failure(error):
            raise DiskError(f"Cannot write {place}: {cause}. Make room on that disk, or move the folder.") from error
        raise


def sync(path: Path) -> None:
    """Make a file's content, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a file, a link or a whole folder, if it is there."""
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
    """Sync what the block writes into `folder`, and raise `DiskError` if it was deleted or moved meanwhile.

    That its path exists proves nothing: transformers makes every missing folder on the way to a file.
    """
    folder_and_parents = [SameFolder(path) for path in [folder, *folder.absolute().parents]]
    held_open = os.open(folder, os.O_RDONLY)  # so that no new folder gets its inode's number
    try:
        yield
        for path in [*folder.rglob("*"), folder]:
            sync(path)
    finally:
        replaced = [each.path for each in folder_and_parents if not each.is_there()]
        os.close(held_open)
        if replaced:
            # Take away what the writer has made anew, from the innermost folder outwards.
            remove(folder)
            for parent in replaced[1:]:
                with suppress(OSError):  # it is not empty, so it is another run's
                    parent.rmdir()
            raise _deleted(replaced[-1]) from None


def _deleted(folder: Path) -> DiskError:
    return DiskError(f"{folder} was deleted or moved while this run was writing it, so the run has stopped.")


def _disk_failure(error: BaseException | None) -> str | None:
    """The system's words for the disk failure that caused an error, or None if it had another cause.

    It searches the messages, since safetensors and tokenizers raise no `OSError`, and a rank's error arrives as text.
    """
    while error is not None:
        for words in map(os.strerror, DISK_ERRORS):
            if words in str(error):
                return words
        error = error.__cause__ or error.__context__
    return None
