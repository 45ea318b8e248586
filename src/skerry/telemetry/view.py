"""A run's reports, kept up to date with its event log."""

import math
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

from skerry.runtime import collector
from skerry.telemetry import store, tape
from skerry.telemetry.books import Books
from skerry.telemetry.diagnosis import Diagnosis
from skerry.telemetry.metrics import MetricsReader, Row
from skerry.telemetry.pool_books import PoolBooks

RECENT_EVENTS, RECENT_BYTES = 1200, 2**22
GROUP_EVENTS = {"group_started", "group_settled", "group_dropped"}
POOL_EVENTS = ("pool_join", "pool_leave", "push_accepted", "round_merged", "island_refused")


class RunView:
    def __init__(self, folder: Path, most_bytes: float = math.inf) -> None:
        """Of a tape that is k times `most_bytes` long, every k-th step gets the metrics of its episodes."""
        self.folder, self._reader, self._most_bytes = folder, tape.Reader(folder), most_bytes
        self._clear()

    def refresh(self) -> bool:
        """Whether anything has changed."""
        is_anew, events = self._reader.news()
        if is_anew:
            self._clear()
        last, self._metrics.stride = self.last, int(self._reader.unread / self._most_bytes) or 1
        with collector.paused():
            for event in events:
                self._feed(event)
        self._metrics.revise(self.rows)
        return self.last is not last

    def _clear(self) -> None:
        self.rows: dict[int, Row] = defaultdict(dict)  # by step
        self.books, self.diagnosis, self._metrics = Books(), Diagnosis(), MetricsReader()
        self.pool: PoolBooks | None = None
        self.recent: deque[tape.Event] = deque(maxlen=RECENT_EVENTS)
        self.notices: deque[str] = deque(maxlen=20)
        self.pool_events: list[tape.Event] = []
        self.damage: list[str] = []  # what was skipped, and why
        self.evaluated: dict[int, dict[str, list[store.Place]]] = defaultdict(dict)  # by step and set
        self.listed: dict[tuple[store.Kind, int], store.Place] = {}  # the groups that the page has been shown
        self.start: dict[str, Any] = {}
        self.last: tape.Event = {}
        self.saved_step = 0

    def _feed(self, event: tape.Event) -> None:
        kind, self.last = event["event"], event
        self.books.feed(event)
        if self._reader.unread < RECENT_BYTES:  # holding on to each event for a while is slow
            self.recent.append(event)
        if row := self._metrics.feed(event):
            self.rows[int(row["step"])] |= row
        elif kind in GROUP_EVENTS:
            return
        if row and "rollout/num_episodes" in row:
            self.diagnosis.add(row)
        elif kind in tape.STARTS:
            self.start = event
        elif kind == "damaged":
            self.damage.append(event["text"])
        elif kind == "evaluated":
            self.evaluated[event["version"]][event["set"]] = store.evaluated_places(event)
        elif kind == "notice":
            self.notices.append(event["text"])
        elif kind == "checkpoint_saved":
            self.saved_step = event["step"]
        elif kind in POOL_EVENTS:
            self.pool_events.append(event)
        if self.pool is None and (kind in tape.POOL_CHANGES or tape.is_syncers(event)):
            self.pool = PoolBooks()
        if self.pool:
            self.pool.apply(event)
