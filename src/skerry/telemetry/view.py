"""A run's reports, kept up to date with its event log."""

import math
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

from skerry.islands.pool_state import PoolAudit
from skerry.storage import episode_store, event_log
from skerry.storage.audit import GroupAudit
from skerry.storage.event_reader import EventReader
from skerry.storage.events import PoolChange
from skerry.telemetry.diagnosis import Diagnosis
from skerry.telemetry.metrics import MetricsReader, Row
from skerry.workers import garbage_collection

RECENT_EVENTS, RECENT_BYTES = 1200, 2**22
GROUP_EVENTS = {"group_started", "group_settled", "group_dropped"}
POOL_EVENTS = ("pool_join", "pool_leave", "push_accepted", "round_merged", "island_refused")


class RunView:
    def __init__(self, folder: Path, most_bytes: float = math.inf) -> None:
        """Of a tape that is k times `most_bytes` long, every k-th step gets the metrics of its episodes."""
        self.folder, self._reader, self._most_bytes = folder, EventReader(folder), most_bytes
        self._clear()

    def refresh(self) -> bool:
        """Whether anything has changed."""
        is_anew, events = self._reader.read_new()
        if is_anew:
            self._clear()
        last, self._metrics.stride = self.last, int(self._reader.bytes_left / self._most_bytes) or 1
        with garbage_collection.paused():
            for event in events:
                self._feed(event)
        self._metrics.revise(self.rows)
        return self.last is not last

    def _clear(self) -> None:
        self.rows: dict[int, Row] = defaultdict(dict)  # by step
        self.books, self.diagnosis, self._metrics = GroupAudit(), Diagnosis(), MetricsReader()
        self.pool: PoolAudit | None = None
        self.recent: deque[event_log.Event] = deque(maxlen=RECENT_EVENTS)
        self.notices: deque[str] = deque(maxlen=20)
        self.pool_events: list[event_log.Event] = []
        self.damage: list[str] = []  # what was skipped, and why
        self.evaluated: dict[int, dict[str, list[episode_store.Place]]] = defaultdict(dict)  # by step and set
        self.listed: dict[
            tuple[episode_store.Kind, int], episode_store.Place
        ] = {}  # the groups that the page has been shown
        self.start: dict[str, Any] = {}
        self.last: event_log.Event = {}
        self.saved_step = 0

    def _feed(self, event: event_log.Event) -> None:
        kind, self.last = event["event"], event
        self.books.feed(event)
        if self._reader.bytes_left < RECENT_BYTES:  # holding on to each event for a while is slow
            self.recent.append(event)
        if row := self._metrics.feed(event):
            self.rows[int(row["step"])] |= row
        elif kind in GROUP_EVENTS:
            return
        if row and "rollout/num_episodes" in row:
            self.diagnosis.add(row)
        elif kind in event_log.STARTS:
            self.start = event
        elif kind == "damaged":
            self.damage.append(event["text"])
        elif kind == "evaluated":
            self.evaluated[event["version"]][event["set"]] = episode_store.evaluated_places(event)
        elif kind == "notice":
            self.notices.append(event["text"])
        elif kind == "checkpoint_saved":
            self.saved_step = event["step"]
        elif kind in POOL_EVENTS:
            self.pool_events.append(event)
        if self.pool is None and (isinstance(event, PoolChange) or event_log.is_syncers(event)):
            self.pool = PoolAudit()
        if self.pool:
            self.pool.apply(event)
