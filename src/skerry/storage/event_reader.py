"""The reader of an event log. It leaves out what a resume has voided, and reports the lines that are lost."""

import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from skerry.errors import UsageError
from skerry.storage import event_lines, json_lines
from skerry.storage.events import DamagedLine, Event, GroupStarted, RunResumed, Start

LOG_FILE = "events.jsonl"
# A resume voids what followed its checkpoint, but the groups that were started must still be accounted for.
NEVER_VOID = (Start, GroupStarted)
RESUME_PATTERN = re.compile(rb'"tape_offset"')
CHECKPOINT_PATTERN = re.compile(rb'^\{"event":"checkpoint_saved"', re.MULTILINE)
SKIPPED = "this line is damaged, and was skipped"
MISSING = "a line is missing before this one"


class EventReader:
    """Reads the history of a run's surviving weights, and on later calls what has been added to it since.

    A `DamagedLine` stands in for each line that is damaged or missing, and `on_damage` is called with its text.
    """

    def __init__(self, folder: Path, on_damage: Callable[[str], None] = lambda _: None) -> None:
        self._folder = folder
        self._path = folder / LOG_FILE
        self._on_damage = on_damage
        self.bytes_left = 0  # of the events that `read_new` last returned, as they are iterated
        self._rewind()

    def read_new(self, void_from: int | None = None) -> tuple[bool, Iterator[Event]]:
        """Whether the events start from the beginning, as they do after a resume, and the events.

        With `void_from`, they are as they will be after a resume from that offset.
        """
        content = self._unread_lines()
        if self._bytes_read and RESUME_PATTERN.search(content):
            self._rewind()
            content = self._unread_lines()
        is_from_start = not self._bytes_read

        voids = list(self._find_voids(content))
        if void_from is not None:
            voids.append((_realigned(void_from, content), len(content)))

        self._bytes_read += len(content)
        self.bytes_left = len(content)
        return is_from_start, self._events(content, voids)

    def _rewind(self) -> None:
        """Go back to the start of the log."""
        self._bytes_read = 0
        self._lines_read = 0
        self._next_offset = 0  # that the next line should have been written at
        self._last_sound: Event | None = None
        self._follows_damage = False  # whether the last line was damaged
        self._is_damage_reported = False  # whether the last damaged line was reported, which a void one is not

    def _unread_lines(self) -> bytes:
        """The whole lines that have not been read yet. A last line without its end may still be being written."""
        with open_log(self._folder) as file:
            file.seek(self._bytes_read)
            content = file.read()
        return content[: content.rfind(b"\n") + 1]

    def _find_voids(self, content: bytes) -> Iterator[tuple[int, int]]:
        """For each resume, the offset that it went back to, and the position of its own line in `content`."""
        for match in RESUME_PATTERN.finditer(content):
            start = content.rfind(b"\n", 0, match.start()) + 1
            end = content.index(b"\n", start) + 1
            line = event_lines.parse(content[start:end], self._path)
            if line is None:
                continue
            for event in (line.event, line.previous):
                if isinstance(event, RunResumed):
                    yield _realigned(event.log_offset, content), start

    def _events(self, content: bytes, voids: list[tuple[int, int]]) -> Iterator[Event]:
        """The events in `content`, less those in `voids`.

        A line's position is where it is now, and its offset is where it was written. Damage to an earlier line can
        part the two. Damage that a resume has voided, as one does after a power cut, is passed over in silence.
        """
        voids_ahead = sorted(voids, reverse=True)
        void_until = 0  # a position
        position = 0
        for text in io.BytesIO(content):
            self._lines_read += 1
            line = event_lines.parse(text, self._path)
            offset = self._next_offset if line is None or line.offset is None else line.offset

            may_follow_loss = offset > self._next_offset or self._last_sound is None
            if line is not None and (may_follow_loss or line.previous is not None):
                ends = [end for start, end in voids_ahead if start <= self._next_offset]
                resumed_at = max([void_until, *ends])
                yield from self._losses_before(line, offset, is_void=resumed_at > 0 and resumed_at >= position)

            while voids_ahead and voids_ahead[-1][0] <= offset:
                _, end = voids_ahead.pop()
                void_until = max(void_until, end)
            is_void = position < void_until

            self._next_offset = offset + len(text)
            position += len(text)
            self.bytes_left = len(content) - position
            self._follows_damage = line is None

            if line is not None:
                self._last_sound = line.event
                if not is_void or isinstance(line.event, NEVER_VOID):
                    yield line.event
            else:
                self._is_damage_reported = not is_void
                if not is_void:
                    yield self._damaged(self._lines_read, SKIPPED)

    def _losses_before(self, line: event_lines.Line, offset: int, is_void: bool) -> Iterator[Event]:
        """The report of lines that are lost before this one, and then its copy of the last, if it has one."""
        recovered = line.previous if line.previous != self._last_sound else None

        if self._follows_damage:
            if recovered is not None and not self._is_damage_reported:
                yield self._damaged(self._lines_read - 1, SKIPPED)
        else:
            lacks_start = self._last_sound is None and not isinstance(line.event, Start)
            follows_gap = offset > self._next_offset and not is_void
            if recovered is not None or lacks_start or follows_gap:
                yield self._damaged(self._lines_read, MISSING)

        if recovered is not None:
            yield recovered

    def _damaged(self, line_number: int, problem: str) -> DamagedLine:
        text = f"{self._path}, line {line_number}: {problem}."
        self._on_damage(text)
        return DamagedLine(text)


def open_log(folder: Path) -> BinaryIO:
    """Open a run's event log for reading, or tell the user that the folder is not a run's."""
    try:
        return (folder / LOG_FILE).open("rb")
    except OSError as error:
        raise UsageError(f"{folder} is not a run's folder: {LOG_FILE}: {error.strerror}.") from None


def _realigned(offset: int, content: bytes) -> int:
    """A checkpoint's offset, in a log of format 1 where damage to an earlier line may have moved what it points at.

    If it is not at the start of a line, it is taken to mean the nearest `checkpoint_saved`, which was written next.
    """
    if not offset or content[offset - 1 : offset] == b"\n":
        return offset

    first_seal = json_lines.SEAL.search(content)
    if first_seal and offset >= int(first_seal["offset"]):
        return offset

    checkpoints = (match.start() for match in CHECKPOINT_PATTERN.finditer(content))
    return min(checkpoints, key=lambda position: abs(position - offset), default=offset)
