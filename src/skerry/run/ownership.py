"""Who may write a run's folder: one run at a time, and only while the folder is the one that it opened."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from pathlib import Path

import filelock

from skerry.errors import RunError, UsageError
from skerry.storage.event_reader import LOG_FILE
from skerry.workers.stop_signal import StopSignal

RUN_FILES = ("config.toml", "episodes", "checkpoints", "model", "adapter", "island")
WATCH_SECONDS = 1


class FolderLost(RunError):
    """The folder was deleted or replaced while the run went on."""


class Ownership:
    """A run's hold on its folder. A lock alone is not enough: it is deleted with the folder."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.path = path
        self._stack = stack
        self._held: dict[Path, int] = {}  # open descriptors, so that no new file can get the same inode

    def hold(self, name: str) -> None:
        """From now on the folder is this run's only while it has this very file."""
        descriptor = os.open(self.path / name, os.O_RDONLY)
        self._stack.callback(os.close, descriptor)
        self._held[self.path / name] = descriptor

    def check(self) -> None:
        """Raise if the folder is no longer this run's."""
        if not all(_is_still_at(path, descriptor) for path, descriptor in self._held.items()):
            raise FolderLost(
                f"{self.path} was deleted, moved or replaced while the run went on. "
                "The run has stopped, and writes nothing more there."
            )

    def watch(self, stack: AsyncExitStack, stop_signal: StopSignal) -> None:
        """Stop the run soon after the folder is lost, also in the middle of a long step."""

        async def keep_checking() -> None:
            try:
                while True:
                    await asyncio.sleep(WATCH_SECONDS)
                    self.check()
            except FolderLost as lost:
                stop_signal.set(lost)

        stack.callback(asyncio.create_task(keep_checking()).cancel)


@contextmanager
def locked(output: str | None) -> Iterator[Ownership]:
    """Make the folder if need be, and keep other runs out of it."""
    if output is None:
        raise UsageError('output is required: the run\'s folder, such as "runs/first".')
    path = Path(output)
    with ExitStack() as stack:
        ownership = Ownership(path, stack)
        try:
            taken = [name for name in RUN_FILES if (path / name).exists()]
            if taken and not (path / LOG_FILE).exists():
                raise UsageError(f"output: {path} is not a run's folder, and its {taken[0]} would be overwritten.")
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path / ".lock", timeout=0))
            ownership.hold(".lock")
        except filelock.Timeout:
            raise UsageError(f"output: another run is writing {path}. Each needs a folder of its own.") from None
        except OSError as error:
            raise UsageError(f"output: cannot write {path}: {error.strerror}.") from None
        yield ownership


def _is_still_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False
