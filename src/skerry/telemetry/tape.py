"""The run's append-only event log. Every report is a function of it."""

import bisect
import json
import mmap
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from pydantic_core import from_json

from skerry.errors import UsageError

FORMAT = 1
TAPE_FILE = "events.jsonl"
# A resume voids what followed its checkpoint, but the groups that were started must still be accounted for.
NEVER_VOID = {"run_started", "run_resumed", "group_started"}

Event = dict[str, Any]


class Log:
    """A file of JSON lines that only grows. A last line that a crash left torn is cut off."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+b")
        self.size = self._file.tell()
        if self.size:
            with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                self.size = content.rfind(b"\n") + 1
            self._file.truncate(self.size)

    def append(self, record: dict[str, Any]) -> int:
        """Returns the line's offset. Once this returns, the line survives `kill -9`."""
        line = json.dumps(record, separators=(",", ":"), default=str, skipkeys=True).encode() + b"\n"
        self._file.write(line)
        self._file.flush()
        self.size += len(line)
        return self.size - len(line)

    def sync(self) -> None:
        """Make it survive a power cut too."""
        os.fsync(self._file.fileno())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()


class Tape(Log):
    def __init__(self, folder: Path, listener: Callable[[Event], None] = lambda _: None) -> None:
        super().__init__(folder / TAPE_FILE)
        self._listener = listener

    def write(self, event: str, **fields: Any) -> None:
        record = {"event": event, "time": round(time.time(), 3), **fields}
        self.append(record)
        self._listener(record)


def read(folder: Path, void_from: int | None = None) -> list[Event]:
    """The history of the surviving weights; with `void_from`, as it will be after a resume from that offset."""
    path = folder / TAPE_FILE
    try:
        lines = path.read_bytes().split(b"\n")[:-1]
    except OSError as error:
        raise UsageError(f"{folder} is not a run's folder: {TAPE_FILE}: {error.strerror}.") from None
    events: list[tuple[int, Event]] = []
    offset = 0
    for number, line in enumerate(lines, 1):
        event = _parse(line, number)
        if event.get("format", FORMAT) != FORMAT:
            raise UsageError(f"{path} has tape format {event['format']}. It needs a newer Skerry.")
        if event["event"] == "run_resumed":
            _void(events, event["tape_offset"])
        events.append((offset, event))
        offset += len(line) + 1
    if void_from is not None:
        _void(events, void_from)
    for _, event in events:
        if event["event"] == "damaged":
            raise UsageError(f"{path}, line {event['line']}: not an event. The tape is damaged.")
    return [event for _, event in events]


def is_run(location: str) -> bool:
    return os.path.isfile(os.path.join(location, TAPE_FILE))


def is_syncers(events: list[Event]) -> bool:
    return bool(events) and events[0].get("fixed", {}).get("command") == "syncer"


def last_start(events: list[Event]) -> Event:
    """The latest start or resume, which holds the run's settings."""
    return [event for event in events if "fixed" in event][-1]


def first_event(folder: Path) -> Event:
    with (folder / TAPE_FILE).open("rb") as file:
        return _parse(file.readline(), 1)


def last_event(folder: Path) -> Event:
    lines = (folder / TAPE_FILE).read_bytes().rsplit(b"\n", 2)[:-1]
    return _parse(lines[-1] if lines else b"", 0)


def _parse(line: bytes, number: int) -> Event:
    """A damaged line matters only if no resume has voided it."""
    try:
        event = from_json(line)
    except ValueError:
        event = None
    return event if isinstance(event, dict) and "event" in event else {"event": "damaged", "line": number}


def _void(events: list[tuple[int, Event]], offset: int) -> None:
    start = bisect.bisect_left(events, offset, key=lambda entry: entry[0])
    events[start:] = [entry for entry in events[start:] if entry[1]["event"] in NEVER_VOID]
