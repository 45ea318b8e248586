"""The run's append-only event log. Every report is a function of it."""

import io
import json
import mmap
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self

import orjson

from skerry.errors import UsageError

FORMAT = 2
TAPE_FILE = "events.jsonl"
# A resume voids what followed its checkpoint, but the groups that were started must still be accounted for.
NEVER_VOID = {"run_started", "run_resumed", "group_started"}
RESUMED = re.compile(rb'"run_resumed"')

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
        line = self._encode(record) + b"\n"
        self._file.write(line)
        self._file.flush()
        self.size += len(line)
        return self.size - len(line)

    def _encode(self, record: dict[str, Any]) -> bytes:
        return json.dumps(record, separators=(",", ":"), default=str, skipkeys=True).encode()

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

    def _encode(self, record: dict[str, Any]) -> bytes:
        """Strict JSON: a number that is not finite becomes null, and half a surrogate pair a question mark."""
        try:
            return orjson.dumps(record, default=str, option=orjson.OPT_SERIALIZE_NUMPY)
        except TypeError:
            return orjson.dumps(
                json.loads(json.dumps(record, ensure_ascii=False, default=str).encode(errors="replace"))
            )


class Reader:
    """Gives the history of the surviving weights, and then what has been added to it since."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._offset = folder, 0
        self.unread = 0  # bytes of the news

    def news(self, void_from: int | None = None) -> tuple[bool, Iterator[Event]]:
        """Whether the events start from the beginning, as they do after a resume, and the events.

        With `void_from`, they are as they will be after a resume from that offset.
        """
        content = self._bytes_from(self._offset)
        if self._offset and RESUMED.search(content):
            self._offset, content = 0, self._bytes_from(0)
        places = [match.start() for match in RESUMED.finditer(content)]
        lines = (content[content.rfind(b"\n", 0, at) + 1 : content.find(b"\n", at)] for at in places)
        voids = [(e["tape_offset"], at) for at, e in zip(places, map(_parse, lines), strict=True) if "tape_offset" in e]
        voids += [] if void_from is None else [(void_from, self._offset + len(content))]
        offset, self._offset, self.unread = self._offset, self._offset + len(content), len(content)
        return not offset, self._events(content, voids, offset)

    def _bytes_from(self, offset: int) -> bytes:
        with _open(self._folder) as file:
            file.seek(offset)
            content = file.read()
        return content[: content.rfind(b"\n") + 1]

    def _events(self, content: bytes, voids: list[tuple[int, int]], offset: int) -> Iterator[Event]:
        path, waiting, void_until = self._folder / TAPE_FILE, sorted(voids, reverse=True), 0
        for line in io.BytesIO(content):
            while waiting and waiting[-1][0] <= offset:
                void_until = max(void_until, waiting.pop()[1])
            event = _parse(line)
            if "format" in event and event["format"] > FORMAT:
                raise UsageError(f"{path} has tape format {event['format']}. It needs a newer Skerry.")
            # A damaged line matters only if no resume has voided it.
            if offset >= void_until and event["event"] == "damaged":
                number = path.read_bytes().count(b"\n", 0, offset) + 1
                raise UsageError(f"{path}, line {number}: not an event. The tape is damaged.")
            if offset >= void_until or event["event"] in NEVER_VOID:
                yield event
            offset += len(line)
            self.unread = self._offset - offset


def stream(folder: Path, void_from: int | None = None) -> Iterator[Event]:
    return Reader(folder).news(void_from)[1]


def read(folder: Path, void_from: int | None = None) -> list[Event]:
    return list(stream(folder, void_from))


def is_run(location: str) -> bool:
    return os.path.isfile(os.path.join(location, TAPE_FILE))


def is_syncers(first: Event) -> bool:
    return first.get("fixed", {}).get("command") == "syncer"


def last_start(events: list[Event]) -> Event:
    """The latest start or resume, which holds the run's settings."""
    return [event for event in events if "fixed" in event][-1]


def first_event(folder: Path) -> Event:
    with _open(folder) as file:
        return _parse(file.readline())


def last_event(folder: Path) -> Event:
    lines = (folder / TAPE_FILE).read_bytes().rsplit(b"\n", 2)[:-1]
    return _parse(lines[-1] if lines else b"")


def _open(folder: Path) -> BinaryIO:
    try:
        return (folder / TAPE_FILE).open("rb")
    except OSError as error:
        raise UsageError(f"{folder} is not a run's folder: {TAPE_FILE}: {error.strerror}.") from None


def _parse(line: bytes) -> Event:
    try:
        event = orjson.loads(line)
    except ValueError:
        event = None
    return event if type(event) is dict and "event" in event else {"event": "damaged"}
