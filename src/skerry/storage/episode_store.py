"""Whole groups on disk, a line each. The event log holds each one's summary and offset."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from skerry.records import Group
from skerry.storage import format_1, json_lines, json_values
from skerry.storage.group_records import decode, encode
from skerry.storage.reports import GroupSummary

Kind = Literal["train", "eval"]
ID = re.compile(rb'\{"format":\d+,"id":"([^"]*)"')


class Place(NamedTuple):
    """Where the event log says that a group is, and what else is known of the group to tell it from others."""

    offset: int
    id: str | None = None
    version: int | None = None  # of an evaluation, whose ids come again at each step


class Store(json_lines.Log):
    """The writer of a run's training or evaluation episodes."""

    def __init__(self, folder: Path, kind: Kind) -> None:
        super().__init__(_path(folder, kind))
        self.folder = folder

    def add(self, group: Group) -> GroupSummary:
        """Store the group. Returns its summary, with its offset as `stored`."""
        return summarize(group, stored=self.append(json_values.dumps(encode(group))))


class StoredGroups:
    """The reader of a store. A damaged or missing line costs only its own group."""

    def __init__(self, folder: Path, kind: Kind) -> None:
        self.path = _path(folder, kind)

    def get(self, place: Place) -> Group | None:
        """The group, or None if its line is damaged or missing."""
        group = self._at(place.offset, place)
        if group is None and (moved_to := self._index.find(place)) is not None:
            group = self._at(moved_to, place)
        return group

    def get_or_warn(self, place: Place) -> Group | None:
        """As `get`, but a loss is reported on standard error."""
        group = self.get(place)
        if group is None:
            json_lines.warn(self.skipped(place))
        return group

    def has(self, place: Place) -> bool:
        """Whether the group's line is there and sound. The first call reads the whole file."""
        return self._index.find(place) is not None

    def faults(self, places: Iterable[Place]) -> list[str]:
        """The lines that are damaged, and those of `places` that are not there. It reads the file once."""
        damaged = [f"{self.path}, line {number} is damaged" for number in self._index.damaged_lines]
        return damaged + [self.loss(place) for place in places if not self.has(place)]

    def loss(self, place: Place) -> str:
        group = f"group {place.id}" if place.id else f"the group at byte {place.offset}"
        return f"{self.path}: the line of {group} is damaged or missing"

    def skipped(self, place: Place) -> str:
        return f"{self.loss(place)}, and was skipped."

    @cached_property
    def _index(self) -> "_Index":
        return _Index(self.path)

    def _at(self, position: int, place: Place) -> Group | None:
        try:
            with self.path.open("rb") as file:
                file.seek(position)
                line = file.readline()
        except (FileNotFoundError, OverflowError):
            return None
        if json_lines.is_intact(line):
            return decode(json_values.loads(line)) if _is_line_of(place, *_identity(line)) else None
        group = _format_1_group(line)
        return group if group and place.id in (None, group.id) and place.version in (None, group.version) else None


class _Index:
    """Where each sound line of a store is now. Damage that changes a line's length moves all later ones."""

    def __init__(self, path: Path) -> None:
        self.damaged_lines: list[int] = []
        self._sealed: dict[int, tuple[int, str]] = {}  # position and id, by the offset that it was written at
        self._format_1: dict[str, list[tuple[int, int]]] = defaultdict(list)  # positions and versions, by id
        if path.exists():
            with path.open("rb", buffering=2**20) as file:
                self._add(file)

    def find(self, place: Place) -> int | None:
        """The position in the file."""
        if found := self._sealed.get(place.offset):
            position, id = found
            if _is_line_of(place, place.offset, id):
                return position
        positions = [at for at, version in self._format_1.get(place.id or "", ()) if place.version in (None, version)]
        return min(positions, key=lambda position: abs(position - place.offset), default=None)

    def _add(self, lines: Iterable[bytes]) -> None:
        position = 0
        for number, line in enumerate(lines, 1):
            if json_lines.is_intact(line):
                offset, id = _identity(line)
                self._sealed[offset] = (position, id)
            elif group := _format_1_group(line):
                self._format_1[group.id].append((position, group.version))
            elif line.endswith(b"\n"):  # otherwise it is still being written, or a crash tore it
                self.damaged_lines.append(number)
            position += len(line)


def load(folder: Path, kind: Kind, offset: int, id: str | None = None) -> Group | None:
    """The group that was stored at `offset`, or None if its line is damaged or missing.

    With `id`, another group is never taken for it, and a line of format 1 is found even if damage has moved it.
    """
    return StoredGroups(folder, kind).get(Place(offset, id))


def read(folder: Path, kind: Kind, offsets: Iterable[int]) -> Iterator[Group]:
    """The groups at these offsets. Those that are lost are skipped, and reported on standard error."""
    stored = StoredGroups(folder, kind)
    return filter(None, (stored.get_or_warn(Place(offset)) for offset in offsets))


def evaluated_places(event: dict[str, Any]) -> list[Place]:
    """Of the groups of an `evaluated` event."""
    return [
        Place(group["stored"], f"{event['set']}.{index}", event["version"])
        for index, group in enumerate(event["groups"])
    ]


def summarize(group: Group, stored: int = 0) -> GroupSummary:
    """What the metrics need, a list for each quantity with an entry for each episode."""
    episodes = group.episodes
    names = dict.fromkeys(name for episode in episodes for name in episode.parts)
    return GroupSummary(
        reward=[episode.reward for episode in episodes],
        success=[episode.success for episode in episodes],
        parts={name: [episode.parts.get(name) for episode in episodes] for name in names},
        drop_reason=[episode.drop_reason for episode in episodes],
        tokens=[episode.action_tokens for episode in episodes],
        turns=[len(episode.turns) for episode in episodes],
        samples=[len(episode.samples()) for episode in episodes],
        truncated=[episode.truncated for episode in episodes],
        spoiled=[episode.spoiled for episode in episodes],
        logprob=[None if e.drop_reason else sum(sum(turn.logprobs) for turn in e.turns) for e in episodes],
        oldest_version=min((min(t.versions) for e in group.usable for t in e.turns if t.versions), default=None),
        stored=stored,
    )


def _identity(line: bytes) -> tuple[int, str]:
    """The offset and id of an intact line, without parsing it."""
    match = ID.match(line)
    return json_lines.sealed_offset(line), match[1].decode() if match else ""


def _is_line_of(place: Place, offset: int, id: str) -> bool:
    """An offset is used again if the last lines were lost, so a training group must have the right id too."""
    return offset == place.offset and (place.version is not None or place.id in (None, id))


def _format_1_group(line: bytes) -> Group | None:
    try:
        record = json_values.loads(line)
        return decode(record) if format_1.is_group(record) else None
    except (ValueError, LookupError, RecursionError):
        return None


def _path(folder: Path, kind: Kind) -> Path:
    return folder / "episodes" / f"{kind}.jsonl"
