"""A run's reports, kept up to date with its tape."""

import contextlib
import gc
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from skerry.telemetry import tape
from skerry.telemetry.books import Books
from skerry.telemetry.diagnosis import Diagnosis
from skerry.telemetry.metrics import MetricsReader, Row
from skerry.telemetry.pool_books import PoolBooks

RECENT_EVENTS = 1200
POOL_EVENTS = ("pool_join", "pool_leave", "push_accepted", "round_merged", "island_refused")


class RunView:
    def __init__(self, folder: Path) -> None:
        self.folder, self._reader = folder, tape.Reader(folder)
        self._clear()

    def refresh(self) -> bool:
        """Whether anything has changed."""
        is_anew, events = self._reader.news()
        if is_anew:
            self._clear()
        last = self.last
        with _without_collecting():
            for event in events:
                self._feed(event)
        return self.last is not last

    def _clear(self) -> None:
        self.rows: dict[int, Row] = defaultdict(dict)  # by step
        self.books, self.diagnosis, self._metrics = Books(), Diagnosis(), MetricsReader()
        self.pool: PoolBooks | None = None
        self.recent: deque[tape.Event] = deque(maxlen=RECENT_EVENTS)
        self.notices: deque[str] = deque(maxlen=20)
        self.pool_events: list[tape.Event] = []
        self.evaluated: dict[int, dict[str, list[int]]] = defaultdict(dict)  # where the groups are, by step and set
        self.start: dict[str, Any] = {}
        self.last: tape.Event = {}
        self.saved_step = 0

    def _feed(self, event: tape.Event) -> None:
        kind, self.last = event["event"], event
        self.books.feed(event)
        self.recent.append(event)
        if row := self._metrics.feed(event):
            self.rows[int(row["step"])] |= row
        if kind.startswith("group_"):
            return
        if kind == "step_trained" and row:
            self.diagnosis.add(row)
        elif kind in ("run_started", "run_resumed"):
            self.start, self.pool = event, self.pool or (PoolBooks() if tape.is_syncers(event) else None)
        elif kind == "evaluated":
            self.evaluated[event["version"]][event["set"]] = [group["stored"] for group in event["groups"]]
        elif kind == "notice":
            self.notices.append(event["text"])
        elif kind == "checkpoint_saved":
            self.saved_step = event["step"]
        elif kind in POOL_EVENTS:
            self.pool_events.append(event)
        if self.pool:
            self.pool.apply(event)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Events hold no cycles, and looking for some takes a third of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
