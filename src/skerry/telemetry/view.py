"""A live view of a run, for the dashboard and the trackers."""

import math
from collections import defaultdict, deque
from pathlib import Path

from skerry.islands.pool_audit import PoolAudit
from skerry.storage import episode_store
from skerry.storage.audit import GroupAudit
from skerry.storage.episode_store import Place
from skerry.storage.event_reader import EventReader
from skerry.storage.events import (
    CheckpointSaved,
    DamagedLine,
    Evaluated,
    Event,
    GroupDropped,
    GroupSettled,
    GroupStarted,
    IslandRefused,
    Notice,
    PoolChange,
    PoolJoin,
    PoolLeave,
    PushAccepted,
    RoundMerged,
    Start,
)
from skerry.telemetry.diagnosis import Diagnosis
from skerry.telemetry.metric_rows import Row
from skerry.telemetry.metrics import MetricsReader
from skerry.workers import garbage_collection

RECENT_EVENTS = 1200
RECENT_BYTES = 2**22  # only events this near to the log's end can be among the recent ones
RECENT_NOTICES = 20
GROUP_EVENTS = (GroupStarted, GroupSettled, GroupDropped)

ShownPoolEvent = PoolJoin | PoolLeave | PushAccepted | RoundMerged | IslandRefused


class RunView:
    """A run's metrics, audit and diagnosis, which `refresh` brings up to date with its event log.

    `most_bytes` bounds the time to read a long log. Of one that is k times as long, only every k-th step gets the
    metrics of its episodes.
    """

    def __init__(self, folder: Path, most_bytes: float = math.inf) -> None:
        self.folder = folder
        self._reader = EventReader(folder)
        self._most_bytes = most_bytes
        self._clear()

    def refresh(self) -> bool:
        """Read what has been added to the log. Returns whether anything has changed."""
        last_before = self.last_event
        is_from_start, events = self._reader.read_new()
        if is_from_start:
            self._clear()

        self._metrics.stride = max(1, int(self._reader.bytes_left / self._most_bytes))
        with garbage_collection.paused():
            for event in events:
                self._feed(event)

        self._metrics.revise(self.rows)
        return self.last_event is not last_before

    def _clear(self) -> None:
        self.rows: dict[int, Row] = defaultdict(dict)  # by step
        self.audit = GroupAudit()
        self.pool: PoolAudit | None = None  # if the run is a syncer's
        self.diagnosis = Diagnosis()

        self.start: Start | None = None  # the latest
        self.last_event: Event | None = None
        self.recent_events: deque[Event] = deque(maxlen=RECENT_EVENTS)
        self.pool_events: list[ShownPoolEvent] = []
        self.notices: deque[str] = deque(maxlen=RECENT_NOTICES)
        self.damage: list[str] = []  # what was skipped, and why
        self.saved_step = 0  # of the latest checkpoint

        self.evaluated: dict[int, dict[str, list[Place]]] = defaultdict(dict)  # by step and set
        self.listed: dict[tuple[episode_store.Kind, int], Place] = {}  # groups that the dashboard has listed, by offset
        self._metrics = MetricsReader()

    def _feed(self, event: Event) -> None:
        self.last_event = event
        self.audit.feed(event)
        if self._reader.bytes_left < RECENT_BYTES:  # holding on to every event for a while would be slow
            self.recent_events.append(event)

        if row := self._metrics.feed(event):
            self.rows[int(row["step"])] |= row
            if "rollout/num_episodes" in row:
                self.diagnosis.add(row)

        if not isinstance(event, GROUP_EVENTS):  # which are most of a log, and need nothing more
            self._note(event)
            self._feed_pool(event)

    def _note(self, event: Event) -> None:
        match event:
            case Start():
                self.start = event
            case DamagedLine():
                self.damage.append(event.text)
            case Evaluated():
                self.evaluated[event.version][event.set] = episode_store.evaluated_places(event)
            case Notice():
                self.notices.append(event.text)
            case CheckpointSaved():
                self.saved_step = event.step

    def _feed_pool(self, event: Event) -> None:
        if isinstance(event, ShownPoolEvent):
            self.pool_events.append(event)

        # A change to the pool also marks a syncer, since the line of its start may be lost.
        is_from_syncer = isinstance(event, PoolChange) or (isinstance(event, Start) and event.is_syncer)
        if self.pool is None and is_from_syncer:
            self.pool = PoolAudit()
        if self.pool is not None:
            self.pool.apply(event)
