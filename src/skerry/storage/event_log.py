"""A run's append-only event log: its writer, and the usual ways to read it. Every report is derived from it."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from skerry.storage import event_lines, events, json_lines
from skerry.storage.event_reader import LOG_FILE, EventReader, open_log
from skerry.storage.events import (
    CheckpointSaved,
    DamagedLine,
    ElasticJoin,
    IslandRefused,
    LoggedEvent,
    PoolChange,
    ProgressDiscarded,
    RunStarted,
    Start,
)

# The meaning of later events depends on these, so the next line holds a copy in case their own is damaged.
CopiedEvent = Start | PoolChange | ElasticJoin | ProgressDiscarded
Listener = Callable[[LoggedEvent], None]


class EventLog(json_lines.Log):
    """The writer of a run's event log. Each of `listeners` is called with each event, once it is written."""

    def __init__(self, folder: Path, *listeners: Listener) -> None:
        super().__init__(folder / LOG_FILE)
        self._listeners = listeners
        self._last_event = read_last_event(folder)

    def write(self, event: LoggedEvent) -> None:
        """Append an event. Once this returns, the event survives `kill -9`."""
        previous = self._last_event if isinstance(self._last_event, CopiedEvent) else None
        self.append(event_lines.encode(event, previous))
        self._last_event = event
        for listener in self._listeners:
            listener(event)


def is_run(location: str) -> bool:
    """Whether the location is a folder with an event log."""
    return os.path.isfile(os.path.join(location, LOG_FILE))


def stream_events(folder: Path, void_from: int | None = None) -> Iterator[events.Event]:
    """The run's events, less those that a resume has voided. Damage is also reported on standard error.

    With `void_from`, they are as they will be after a resume from that offset.
    """
    _, history = EventReader(folder, on_damage=json_lines.warn).read_new(void_from)
    return history


def read_events(folder: Path, void_from: int | None = None) -> list[events.Event]:
    """The events of `stream_events`, as a list."""
    return list(stream_events(folder, void_from))


def read_first_start(folder: Path) -> Start:
    """The run's first start, without reading the rest of the log."""
    with open_log(folder) as file:
        lines = (event_lines.parse(text, folder / LOG_FILE) for text in file)
        line = next((line for line in lines if line is not None), None)
    if line is None:
        return _lost_start(None)

    first = line.previous or line.event
    return first if isinstance(first, Start) else _lost_start(first)


def read_last_event(folder: Path) -> events.Event:
    """The last whole line's event, whether or not a resume will void it. A `DamagedLine` if there is none."""
    path = folder / LOG_FILE
    with json_lines.mapped(path) as content:
        end = content.rfind(b"\n") + 1
        start = content.rfind(b"\n", 0, max(end - 1, 0)) + 1
        line = event_lines.parse(content[start:end], path)
    if line is None:
        return DamagedLine(f"{path} does not end with a sound line.")
    return line.event


def latest_start(history: Sequence[events.Event]) -> Start:
    """The latest start or resume, which holds the run's settings."""
    for event in reversed(history):
        if isinstance(event, Start):
            return event
    return _lost_start(None)


def end(folder: Path) -> int:
    """The offset of the log's next line. Compare offsets with this and not with the file's size, which damage moves."""
    return json_lines.end(folder / LOG_FILE)


def reaches(folder: Path, offset: int, step: int) -> bool:
    """Whether the log goes as far as the checkpoint of `step`, which was taken at `offset`."""
    if end(folder) >= offset:
        return True

    # Format 1 has no offsets in its lines, so damage may have made it shorter though its end is there.
    _, history = EventReader(folder).read_new()
    return any(isinstance(event, CheckpointSaved) and event.step == step for event in history)


def _lost_start(following: events.Event | None) -> RunStarted:
    """What stands in for a start whose line is damaged, in format 1, which kept no copy. Its settings are unknown."""
    is_syncer = isinstance(following, PoolChange | IslandRefused)
    return RunStarted(
        time=events.time_of(following) or 0.0,
        format=1,
        step=0,
        steps=0,
        success_threshold=1.0,
        fixed={"command": "syncer"} if is_syncer else {},
    )
