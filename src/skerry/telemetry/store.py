"""Whole groups on disk, a line each. The tape holds each one's summary and offset."""

import base64
import dataclasses
import json
from collections import ChainMap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from skerry.errors import UsageError
from skerry.records import Episode, Group, Task, Turn
from skerry.telemetry.tape import Log

FORMAT = 1
Kind = Literal["train", "eval"]
EPISODE_FIELDS = [field.name for field in dataclasses.fields(Episode) if field.name not in ("turns", "images")]


class Store(Log):
    def __init__(self, folder: Path, kind: Kind) -> None:
        super().__init__(_path(folder, kind))
        self.folder = folder

    def add(self, group: Group) -> dict[str, Any]:
        return summarize(group) | {"stored": self.append(encode(group))}


def read(folder: Path, kind: Kind, offsets: Iterable[int]) -> Iterator[Group]:
    path = _path(folder, kind)
    try:
        with path.open("rb") as file:
            for offset in offsets:
                file.seek(offset)
                yield decode(json.loads(file.readline()))
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} is missing or damaged: {error}.") from None


def load(folder: Path, kind: Kind, offset: int) -> Group | None:
    """The group that was stored at `offset`, or None if its line is missing or damaged."""
    try:
        with _path(folder, kind).open("rb") as file:
            file.seek(offset)
            return decode(json.loads(file.readline()))
    except (OSError, ValueError, LookupError, TypeError):
        return None


def summarize(group: Group) -> dict[str, Any]:
    """What the metrics need, a list for each quantity with an entry for each episode."""
    episodes = group.episodes
    names = dict.fromkeys(name for episode in episodes for name in episode.parts)
    return {
        "reward": [episode.reward for episode in episodes],
        "success": [episode.success for episode in episodes],
        "parts": {name: [episode.parts.get(name) for episode in episodes] for name in names},
        "drop_reason": [episode.drop_reason for episode in episodes],
        "tokens": [episode.action_tokens for episode in episodes],
        "turns": [len(episode.turns) for episode in episodes],
        "samples": [len(episode.samples()) for episode in episodes],
        "truncated": [episode.truncated for episode in episodes],
        "spoiled": [episode.spoiled for episode in episodes],
        "logprob": [None if e.drop_reason else sum(sum(turn.logprobs) for turn in e.turns) for e in episodes],
        "oldest_version": min((min(t.versions) for e in group.usable for t in e.turns if t.versions), default=None),
    }


def encode(group: Group) -> dict[str, Any]:
    """A turn stores only what its context adds to the turn before it, so the size follows the distinct tokens."""
    episodes: list[dict[str, Any]] = []
    before: list[int] = []
    opening: list[int] = []
    for episode in group.episodes:
        turns, before = [], opening
        for turn in episode.turns:
            kept = _common_length(before, turn.context)
            turns.append([kept, turn.context[kept:], turn.ids, turn.logprobs, turn.versions, turn.finish])
            before = turn.context + turn.ids
        opening = episode.turns[0].context if episode.turns else opening
        episodes.append(
            {name: getattr(episode, name) for name in EPISODE_FIELDS} | {"turns": turns, "images": list(episode.images)}
        )
    task = group.task
    return {
        "format": FORMAT,
        "id": group.id,
        "task": {"position": task.position, "row": task.row, "prompt": task.prompt, "answer": task.answer},
        "attempt": group.attempt,
        "version": group.version,
        "episodes": episodes,
        "images": {d: base64.b64encode(c).decode() for d, c in ChainMap(*(e.images for e in group.episodes)).items()},
    }


def decode(record: dict[str, Any]) -> Group:
    if record["format"] != FORMAT:
        raise UsageError(f"These episodes have format {record['format']}. They need a newer Skerry.")
    group = Group(record["id"], Task(**record["task"]), record["attempt"], record["version"])
    images = {digest: base64.b64decode(content) for digest, content in record["images"].items()}
    opening: list[int] = []
    for stored in record["episodes"]:
        turns, before = [], opening
        for kept, added, *rest in stored["turns"]:
            turns.append(Turn(before[:kept] + added, *rest))
            before = turns[-1].context + turns[-1].ids
        opening = turns[0].context if turns else opening
        shown = {digest: images[digest] for digest in stored["images"]}
        group.episodes.append(Episode(**stored | {"turns": turns, "images": shown}))
    return group


def _common_length(first: list[int], second: list[int]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(index for index in range(length) if first[index] != second[index])


def _path(folder: Path, kind: Kind) -> Path:
    return folder / "episodes" / f"{kind}.jsonl"
