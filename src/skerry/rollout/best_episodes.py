"""A run's best episodes, as examples for supervised training."""

import dataclasses
import hashlib
from pathlib import Path

from skerry.config import Source
from skerry.errors import RunError, UsageError
from skerry.records import Episode, Group, Task
from skerry.storage import episode_store, event_log, json_lines


class BestEpisodes:
    """They keep their tokens, so tool calls, branches and images are trained as they happened."""

    def __init__(self, source: Source, min_reward: float | None, cast: int) -> None:
        self.folder, self.weight, self._cast = Path(source.path), source.weight, cast
        events = event_log.read(self.folder)
        start = event_log.last_start(events)
        self.vocabulary: str = start.get("vocabulary", "")  # empty if damage took it
        name, least = ("success", start["success_threshold"]) if min_reward is None else ("reward", min_reward)
        self._stored = episode_store.StoredGroups(self.folder, "train")
        settled = [event for event in events if event["event"] == "group_settled"]
        self._ids = {event["stored"]: event["group"] for event in settled}
        scored = [
            (value, event["stored"], index)
            for event in settled
            if self._is_stored(event)
            for index, value in enumerate(event[name])
            if value is not None and not event["truncated"][index] and not event["drop_reason"][index]
            if "spoiled" not in event or not event["spoiled"][index]  # format 1 has no such list
        ]
        self._places = [(offset, index) for value, offset, index in scored if value >= least]
        if not self._places:
            best = f"The best has {max(scored)[0]:g}: set sft.min_reward." if scored else "None was scored and whole."
            raise UsageError(f"{self.folder} has no episode with a {name} of at least {least:g}. {best}")
        self.fingerprint = hashlib.sha256(repr(self._places).encode()).hexdigest()
        groups = map(self._group, dict(self._places))
        self.has_images = any(episode.images for group in groups for episode in group.episodes)

    def __len__(self) -> int:
        return len(self._places)

    def task(self, index: int, position: int) -> Task:
        task = self._group(self._places[index][0]).task
        return dataclasses.replace(
            task, position=position, row=task.row | {"stored": self._places[index]}, cast=self._cast
        )

    def episode(self, task: Task) -> Episode:
        offset, index = task.row["stored"]
        return self._group(offset).episodes[index]

    def _is_stored(self, settled: event_log.Event) -> bool:
        place = episode_store.Place(settled["stored"], settled["group"])
        if not (is_stored := self._stored.has(place)):
            json_lines.warn(self._stored.skipped(place))
        return is_stored

    def _group(self, offset: int) -> Group:
        place = episode_store.Place(offset, self._ids[offset])
        if not (group := self._stored.get(place)):
            raise RunError(f"{self._stored.loss(place)}. It was sound when this run started.")
        return group
