"""Checks of lines without a checksum, as format 1 wrote them. Damage to one shows only as a wrong key or type."""

from typing import Any, Literal, TypedDict

import msgspec

from skerry.storage.events import Evaluated, GroupSettled, LoggedEvent, LossMeasured
from skerry.storage.reports import Count, GroupSummary

Number = float | None  # one that was not finite is null
# How many tokens of the turn before it keeps, the tokens it adds, the sampled ids, their log-probs and versions, and
# why it ended.
StoredTurn = tuple[Count, list[int], list[int], list[Number], list[int], Literal["stop", "length"]]


class StoredMessage(TypedDict):
    """The one key that readers rely on in a message."""

    role: str


class StoredEpisode(TypedDict):
    """An `Episode` in a store of format 1."""

    turns: list[StoredTurn]
    messages: list[StoredMessage]
    branches: list[list[StoredMessage]]
    reward: Number
    success: Number
    parts: dict[str, Number]
    info: dict[str, Any]
    drop_reason: str | None
    error: str | None
    turn_rewards: list[Number]
    images: list[str]
    limited: bool


class StoredTask(TypedDict):
    """A `Task` in a store of format 1."""

    position: int
    row: dict[str, Any]
    prompt: Any
    answer: Any


class StoredGroup(TypedDict):
    """A line of a store of format 1."""

    format: Literal[1]
    id: str
    task: StoredTask
    attempt: int
    version: int
    episodes: list[StoredEpisode]
    images: dict[str, str]


def is_group(fields: object) -> bool:
    """Whether a line's JSON has the keys and types of a stored group."""
    try:
        msgspec.convert(fields, StoredGroup)
    except msgspec.ValidationError:
        return False
    return True


def event_of(fields: dict[str, Any]) -> LoggedEvent | None:
    """The event that a line's JSON stands for, or None if no run can have written it."""
    if "time" not in fields:  # the record would take the present time
        return None
    try:
        event = msgspec.convert(fields, LoggedEvent)
    except msgspec.ValidationError:
        return None
    return event if _is_plausible(event) else None


def _is_plausible(event: LoggedEvent) -> bool:
    """Whether the event's values fit each other, so that its metrics can be computed."""
    match event:
        case GroupSettled():
            return _covers_each_episode(event)
        case Evaluated():
            return bool(event.groups) and all(map(_covers_each_episode, event.groups))
        case LossMeasured():
            return event.rows > 0
    return True


def _covers_each_episode(summary: GroupSummary) -> bool:
    """Whether the group has episodes, and each list of its summary has an entry for each."""
    values = [*msgspec.structs.astuple(summary), *summary.parts.values()]
    lengths = {len(value) for value in values if isinstance(value, list)}
    return len(lengths) == 1 and 0 not in lengths
