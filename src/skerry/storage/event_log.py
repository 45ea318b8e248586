"""The run's append-only event log. Every report is a function of it.

A reader gives an event of the kind "damaged" in place of a line that is damaged or missing.
"""

import io
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from skerry.errors import UsageError
from skerry.storage import json_lines, json_values

FORMAT = 2
TAPE_FILE = "events.jsonl"
STARTS = ("run_started", "run_resumed")
POOL_CHANGES = ("pool_join", "tasks_leased", "push_accepted", "round_merged", "pool_leave")
# The meaning of later events depends on these, so the next line holds a copy in case their own is damaged.
COPIED = {*STARTS, *POOL_CHANGES, "elastic_join", "progress_discarded"}
# A resume voids what followed its checkpoint, but the groups that were started must still be accounted for.
NEVER_VOID = {*STARTS, "group_started"}
RESUMED = re.compile(rb'"tape_offset"')
SAVED = re.compile(rb'^\{"event":"checkpoint_saved"', re.MULTILINE)
SKIPPED = "this line is damaged, and was skipped"

Event = dict[str, Any]


class EventLog(json_lines.Log):
    """The writer of a run's event log. `listener` is called with each event."""

    def __init__(self, folder: Path, listener: Callable[[Event], None] = lambda _: None) -> None:
        super().__init__(folder / TAPE_FILE)
        self._listener = listener
        last = last_event(folder)
        self._to_copy = _encode(last) if last["event"] in COPIED else None

    def write(self, event: str, **fields: Any) -> None:
        record = {"event": event, "time": round(time.time(), 3), **fields}
        encoded = _encode(record)
        self.append(b'%s,"previous":%s}' % (encoded[:-1], self._to_copy) if self._to_copy else encoded)
        self._to_copy = encoded if event in COPIED else None
        self._listener(record)


class Reader:
    """Gives the history of the surviving weights, and then what has been added to it since."""

    def __init__(self, folder: Path, on_damage: Callable[[str], None] = lambda _: None) -> None:
        self._folder = folder
        self._on_damage = on_damage
        self.unread = 0  # bytes of the news
        self._rewind()

    def news(self, void_from: int | None = None) -> tuple[bool, Iterator[Event]]:
        """Whether the events start from the beginning, as they do after a resume, and the events.

        With `void_from`, they are as they will be after a resume from that offset.
        """
        content = self._unread_lines()
        if self._bytes_read and RESUMED.search(content):
            self._rewind()
            content = self._unread_lines()
        is_anew = not self._bytes_read
        voids = list(self._voids(content))
        if void_from is not None:
            voids.append((_realigned(void_from, content), len(content)))
        self._bytes_read += len(content)
        self.unread = len(content)
        return is_anew, self._events(content, voids)

    def _rewind(self) -> None:
        self._bytes_read = 0
        self._lines_read = 0
        self._offset = 0  # that the next line should have been written at
        self._last_sound: Event | None = None
        self._follows_damage = False
        self._is_damage_reported = False

    def _unread_lines(self) -> bytes:
        with _open(self._folder) as file:
            file.seek(self._bytes_read)
            content = file.read()
        return content[: content.rfind(b"\n") + 1]

    def _voids(self, content: bytes) -> Iterator[tuple[int, int]]:
        """For each resume, the offset that it went back to, and the place in `content` at which it did."""
        for match in RESUMED.finditer(content):
            start = content.rfind(b"\n", 0, match.start()) + 1
            found = _parse(content[start : content.index(b"\n", start) + 1], self._folder) or {}
            for event in (found, found.get("previous", {})):
                if event.get("event") == "run_resumed":
                    yield _realigned(event["tape_offset"], content), start

    def _events(self, content: bytes, voids: list[tuple[int, int]]) -> Iterator[Event]:
        """Damage is passed over in silence if a resume has voided it, as one does after a power cut."""
        waiting = sorted(voids, reverse=True)
        void_until = 0
        place = 0
        for line in io.BytesIO(content):
            self._lines_read += 1
            event = _parse(line, self._folder)
            offset = event.pop("offset", self._offset) if event else self._offset
            if event and (offset > self._offset or "previous" in event or self._last_sound is None):
                resumed_at = max([void_until, *(until for start, until in waiting if start <= self._offset)])
                yield from self._losses_before(event, offset, is_void=0 < resumed_at >= place)
            while waiting and waiting[-1][0] <= offset:
                void_until = max(void_until, waiting.pop()[1])
            is_void = place < void_until
            self._offset = offset + len(line)
            place += len(line)
            self.unread = len(content) - place
            self._follows_damage = event is None
            if event:
                self._last_sound = event
                if not is_void or event["event"] in NEVER_VOID:
                    yield event
            else:
                self._is_damage_reported = not is_void
                if not is_void:
                    yield self._damaged(self._lines_read, SKIPPED)

    def _losses_before(self, event: Event, offset: int, is_void: bool) -> Iterator[Event]:
        """The report of lines that are missing before this one, and then its copy of the last, if it has one."""
        copy = event.pop("previous", None)
        if copy == self._last_sound:
            copy = None
        if self._follows_damage:
            if copy and not self._is_damage_reported:
                yield self._damaged(self._lines_read - 1, SKIPPED)
        else:
            lacks_start = self._last_sound is None and event["event"] not in STARTS
            if copy or lacks_start or (offset > self._offset and not is_void):
                yield self._damaged(self._lines_read, "a line is missing before this one")
        if copy:
            yield copy

    def _damaged(self, line: int, what: str) -> Event:
        text = f"{self._folder / TAPE_FILE}, line {line}: {what}."
        self._on_damage(text)
        return {"event": "damaged", "text": text}


def stream(folder: Path, void_from: int | None = None) -> Iterator[Event]:
    """The run's events, as `Reader.news` gives them. Damage is also reported on standard error."""
    return Reader(folder, on_damage=json_lines.warn).news(void_from)[1]


def read(folder: Path, void_from: int | None = None) -> list[Event]:
    return list(stream(folder, void_from))


def end(folder: Path) -> int:
    """The offset of the log's next line. Compare offsets with this and not with the file's size, which damage moves."""
    return json_lines.end(folder / TAPE_FILE)


def reaches(folder: Path, offset: int, step: int) -> bool:
    """Whether the log goes as far as the checkpoint of `step`, which was taken at `offset`."""
    if end(folder) >= offset:
        return True
    # Format 1 has no offsets in its lines, so damage may have made it shorter though its end is there.
    _, events = Reader(folder).news()
    return any(event["event"] == "checkpoint_saved" and event["step"] == step for event in events)


def is_run(location: str) -> bool:
    return os.path.isfile(os.path.join(location, TAPE_FILE))


def is_syncers(start: Event) -> bool:
    return start.get("fixed", {}).get("command") == "syncer"


def last_start(events: list[Event]) -> Event:
    """The latest start or resume, which holds the run's settings."""
    return next((event for event in reversed(events) if "fixed" in event), None) or _lost_start({})


def first_event(folder: Path) -> Event:
    """The run's start."""
    with _open(folder) as file:
        first = next(filter(None, (_parse(line, folder) for line in file)), {})
    first = first.get("previous", first)
    first.pop("offset", None)
    return first if first.get("event") in STARTS else _lost_start(first)


def last_event(folder: Path) -> Event:
    """The last whole line's event, whether or not a resume will void it."""
    with json_lines.mapped(folder / TAPE_FILE) as content:
        size = content.rfind(b"\n") + 1
        line = content[content.rfind(b"\n", 0, max(size - 1, 0)) + 1 : size]
    last = _parse(line, folder) or {"event": "damaged"}
    return {key: value for key, value in last.items() if key not in ("offset", "previous")}


def _lost_start(following: Event) -> Event:
    """What stands in for a start whose line is damaged, in format 1, which kept no copy. Its settings are unknown."""
    is_pool = following.get("event") in (*POOL_CHANGES, "island_refused")
    return {
        "event": "run_started",
        "time": following.get("time", 0.0),
        "format": 1,
        "success_threshold": 1.0,
        "fixed": {"command": "syncer"} if is_pool else {},
    }


def _realigned(offset: int, content: bytes) -> int:
    """A checkpoint's offset, in a log of format 1 where damage to an earlier line may have moved what it points at.

    If it is not at the start of a line, it is taken to mean the nearest `checkpoint_saved`, which was written next.
    """
    if not offset or content[offset - 1 : offset] == b"\n":
        return offset
    first_seal = json_lines.SEAL.search(content)
    if first_seal and offset >= int(first_seal["offset"]):
        return offset
    saved = (match.start() for match in SAVED.finditer(content))
    return min(saved, key=lambda place: abs(place - offset), default=offset)


def _open(folder: Path) -> BinaryIO:
    try:
        return (folder / TAPE_FILE).open("rb")
    except OSError as error:
        raise UsageError(f"{folder} is not a run's folder: {TAPE_FILE}: {error.strerror}.") from None


def _encode(event: Event) -> bytes:
    """JSON that orjson reads: a number that is not finite becomes null, and half a surrogate pair a question mark."""
    try:
        return orjson.dumps(event, default=json_values.plain, option=orjson.OPT_SERIALIZE_NUMPY)
    except TypeError:
        text = json.dumps(json_values.plain(event), ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="replace")


def _parse(line: bytes, folder: Path) -> Event | None:
    """The line's event, with its `offset` and `previous` still in it. None if the line is damaged."""
    try:
        event = orjson.loads(line)
    except ValueError:
        return None
    if type(event) is not dict:
        return None
    if "format" in event and type(event["format"]) is int and event["format"] > FORMAT:
        raise UsageError(f"{folder / TAPE_FILE} has format {event['format']}. It needs a newer Skerry.")
    if "crc" in event:
        # A tool that passes the file through may change its spaces and line ends, which does no harm.
        is_sound = json_lines.is_intact(line) or json_lines.is_intact(orjson.dumps(event) + b"\n")
        del event["crc"]
        return event if is_sound else None
    if "offset" in event or "previous" in event:  # what is left of a seal
        return None
    from skerry.storage import format_1  # here, since pydantic is slow to import

    return event if format_1.is_event(event) else None
