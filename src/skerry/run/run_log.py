"""`run.log`: what a run ran on and what it said, as plain text for a person or a bug report."""

import contextlib
import importlib.metadata
import platform
import time
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from skerry import __version__
from skerry.errors import printable
from skerry.storage.events import Event, Notice, RunFinished, RunStopped, Start

RUN_LOG_FILE = "run.log"
LIBRARIES = ("torch", "transformers", "peft", "numba", "triton")


class RunLog:
    """Listens to the event log, and appends to `run.log`. `setup` has the lines that follow each start.

    Nothing reads the file back, so a write that fails stops nothing.
    """

    def __init__(self, folder: Path, setup: Iterable[str]) -> None:
        self._path = folder / RUN_LOG_FILE
        self._setup = [_versions(), *setup]
        self._file: BinaryIO | None = None

    def close(self) -> None:
        if self._file:
            self._file.close()

    def __call__(self, event: Event) -> None:
        with contextlib.suppress(OSError):
            match event:
                case Start():
                    # It stays open, so that nothing is written into a folder that has replaced this run's.
                    self._file = self._path.open("ab", buffering=0)
                    self._write(f"Starting after step {event.step} of {event.steps}.", *self._setup)
                case Notice():
                    self._write(event.text)
                case RunStopped():
                    self._write(f"Stopped: {event.cause}")
                case RunFinished():
                    self._write(f"Finished after step {event.step}.")

    def _write(self, *lines: str) -> None:
        if self._file:
            now = time.strftime("%Y-%m-%d %H:%M:%S")
            self._file.write("".join(f"{now}  {printable(line)}\n" for line in lines).encode())


def _versions() -> str:
    versions = [f"Skerry {__version__}", f"Python {platform.python_version()}"]
    for library in LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{library} {importlib.metadata.version(library)}")
    return ", ".join([*versions, platform.platform()])
