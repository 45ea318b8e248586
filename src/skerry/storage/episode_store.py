"""The episode stores: whole groups on disk, a line each. The event log holds each one's summary and offset."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from skerry.records import Episode, Group
from skerry.storage import format_1, json_lines, json_values
from skerry.storage.events import Evaluated
from skerry.storage.group_records import decode, encode
from skerry.storage.reports import GroupSummary

Kind = Literal["train", "eval"]  # a run has a store of each
ID_PATTERN = re.compile(rb'\{"format":\d+,"id":"([^"]*)"')  # how each line begins
READ_BUFFER_BYTES = 2**20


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
        offset = self.append(json_values.dumps(encode(group)))
        return summarize(group, stored=offset)


class StoredGroups:
    """The reader of a store. A damaged or missing line costs only its own group."""

    def __init__(self, folder: Path, kind: Kind) -> None:
        self.path = _path(folder, kind)

    def get(self, place: Place) -> Group | None:
        """The group, or None if its line is damaged or missing."""
        group = self._read_at(place.offset, place)
        if group is not None:
            return group

        # Damage to an earlier line may have moved it.
        position = self._index.find(place)
        return None if position is None else self._read_at(position, place)

    def get_or_warn(self, place: Place) -> Group | None:
        """As `get`, but a loss is reported on standard error."""
        group = self.get(place)
        if group is None:
            json_lines.warn(self.skipped(place))
        return group

    def has(self, place: Place) -> bool:
        """Whether the group's line is there and sound. The first call reads the whole file."""
        return self._index.find(place) is not None

    def problems(self, places: Iterable[Place]) -> list[str]:
        """A message for each damaged line, and for each of `places` that is not there. It reads the file once."""
        damaged = [f"{self.path}, line {number} is damaged" for number in self._index.damaged_lines]
        lost = [self.describe_loss(place) for place in places if not self.has(place)]
        return damaged + lost

    def describe_loss(self, place: Place) -> str:
        """The message for a group that is not there."""
        group = f"group {place.id}" if place.id else f"the group at byte {place.offset}"
        return f"{self.path}: the line of {group} is damaged or missing"

    def skipped(self, place: Place) -> str:
        """The warning for a group that a reader has gone on without."""
        return f"{self.describe_loss(place)}, and was skipped."

    @cached_property
    def _index(self) -> _Index:
        return _Index(self.path)

    def _read_at(self, position: int, place: Place) -> Group | None:
        """The group whose line is at this position in the file, if it is the one that `place` means."""
        try:
            with self.path.open("rb") as file:
                file.seek(position)
                line = file.readline()
        except FileNotFoundError, OverflowError:
            return None

        if json_lines.is_intact(line):
            is_wanted = json_lines.sealed_offset(line) == place.offset and _can_have_id(place, _id_in(line))
            return decode(json_values.loads(line)) if is_wanted else None

        group = _format_1_group(line)
        if group is None or place.id not in (None, group.id) or place.version not in (None, group.version):
            return None
        return group


class _Index:
    """The position in the file of each sound line of a store.

    That is the offset which the line was written at, unless damage has changed the length of an earlier line.
    """

    def __init__(self, path: Path) -> None:
        self.damaged_lines: list[int] = []  # numbered from 1
        self._sealed: dict[int, tuple[int, str]] = {}  # position and id, by the offset that it was written at
        self._format_1: dict[str, list[tuple[int, int]]] = defaultdict(list)  # positions and versions, by id
        if path.exists():
            with path.open("rb", buffering=READ_BUFFER_BYTES) as file:
                self._add_lines(file)

    def find(self, place: Place) -> int | None:
        """The position of the group's line, or None if it has no sound one."""
        if place.offset in self._sealed:
            position, group_id = self._sealed[place.offset]
            if _can_have_id(place, group_id):
                return position

        # A line of format 1 does not say where it was written, so take the nearest one that fits.
        candidates = self._format_1.get(place.id or "", ())
        positions = [position for position, version in candidates if place.version in (None, version)]
        return min(positions, key=lambda position: abs(position - place.offset), default=None)

    def _add_lines(self, lines: Iterable[bytes]) -> None:
        position = 0
        for number, line in enumerate(lines, 1):
            if json_lines.is_intact(line):
                self._sealed[json_lines.sealed_offset(line)] = (position, _id_in(line))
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
    store = StoredGroups(folder, kind)
    for offset in offsets:
        if group := store.get_or_warn(Place(offset)):
            yield group


def evaluated_places(event: Evaluated) -> list[Place]:
    """Where an evaluation's groups are in the evaluation store."""
    return [Place(group.stored, f"{event.set}.{index}", event.version) for index, group in enumerate(event.groups)]


def summarize(group: Group, stored: int = 0) -> GroupSummary:
    """What the metrics need to know of a finished group. `stored` is its offset, if it is in a store."""
    episodes = group.episodes
    part_names = dict.fromkeys(name for episode in episodes for name in episode.parts)
    return GroupSummary(
        reward=[episode.reward for episode in episodes],
        success=[episode.success for episode in episodes],
        parts={name: [episode.parts.get(name) for episode in episodes] for name in part_names},
        drop_reason=[episode.drop_reason for episode in episodes],
        tokens=[episode.action_tokens for episode in episodes],
        turns=[len(episode.turns) for episode in episodes],
        samples=[len(episode.samples()) for episode in episodes],
        truncated=[episode.truncated for episode in episodes],
        spoiled=[episode.spoiled for episode in episodes],
        logprob=[_total_logprob(episode) for episode in episodes],
        oldest_version=_oldest_version(group),
        stored=stored,
    )


def _total_logprob(episode: Episode) -> float | None:
    if episode.drop_reason:
        return None
    return sum(sum(turn.logprobs) for turn in episode.turns)


def _oldest_version(group: Group) -> int | None:
    """The oldest version of the policy that sampled a token of a usable episode, or None if none was sampled."""
    turns = [turn for episode in group.usable for turn in episode.turns]
    return min((min(turn.versions) for turn in turns if turn.versions), default=None)


def _id_in(line: bytes) -> str:
    """The id of an intact line's group, without parsing the line."""
    match = ID_PATTERN.match(line)
    return match[1].decode() if match else ""


def _can_have_id(place: Place, group_id: str) -> bool:
    """Whether a line with this id, at the right offset, is the group that `place` means.

    An offset is used again if the last lines were lost, so a training group must have the right id too.
    """
    is_evaluation = place.version is not None
    return is_evaluation or place.id in (None, group_id)


def _format_1_group(line: bytes) -> Group | None:
    """The group in a line without a checksum, or None if the line is not a sound one of format 1."""
    try:
        record = json_values.loads(line)
        return decode(record) if format_1.is_group(record) else None
    except ValueError, LookupError, RecursionError:
        return None


def _path(folder: Path, kind: Kind) -> Path:
    return folder / "episodes" / f"{kind}.jsonl"
