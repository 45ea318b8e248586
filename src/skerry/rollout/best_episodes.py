"""A run's best episodes, as examples for supervised training."""

import dataclasses
import hashlib
from collections.abc import Iterator
from pathlib import Path

from skerry.config import Source
from skerry.errors import RunError, UsageError
from skerry.records import Episode, Group, Task
from skerry.storage import episode_store, event_log, json_lines
from skerry.storage.events import GroupSettled


class BestEpisodes:
    """The episodes of an earlier run that scored well, as a set of tasks.

    They keep their tokens, so tool calls, branches and images are trained as they happened. Without `min_reward`,
    they are that run's successes. `set_index` says which of the new run's sets of examples this is.
    """

    def __init__(self, source: Source, min_reward: float | None, set_index: int) -> None:
        self.folder = Path(source.path)
        self.weight = source.weight
        self._set_index = set_index
        self._store = episode_store.StoredGroups(self.folder, "train")

        history = event_log.read_events(self.folder)
        start = event_log.latest_start(history)
        settled = [event for event in history if isinstance(event, GroupSettled)]
        self.vocabulary = start.vocabulary  # a digest; empty if that line is damaged
        self._group_ids = {event.stored: event.group for event in settled}  # by offset in the store

        # Each chosen episode is known by its group's offset and its index in the group.
        self._chosen = self._choose(settled, min_reward, start.success_threshold)
        self.fingerprint = hashlib.sha256(repr(self._chosen).encode()).hexdigest()

        offsets = dict.fromkeys(offset for offset, _ in self._chosen)
        self.has_images = any(episode.images for offset in offsets for episode in self._read_group(offset).episodes)

    def __len__(self) -> int:
        return len(self._chosen)

    def task(self, index: int, position: int) -> Task:
        """The task of a chosen episode, with the episode's place added to its row."""
        offset, episode_index = self._chosen[index]
        task = self._read_group(offset).task
        row = task.row | {"stored": (offset, episode_index)}
        return dataclasses.replace(task, position=position, row=row, setup=self._set_index)

    def episode(self, task: Task) -> Episode:
        """The episode that one of this set's tasks stands for."""
        offset, episode_index = task.row["stored"]
        return self._read_group(offset).episodes[episode_index]

    def _choose(
        self, settled: list[GroupSettled], min_reward: float | None, success_threshold: float
    ) -> list[tuple[int, int]]:
        """The episodes that are good enough. Raises if there is none."""
        by_success = min_reward is None
        minimum = success_threshold if min_reward is None else min_reward
        scores = {
            (group.stored, index): score
            for group in settled
            if self._is_stored(group)
            for index, score in _scores_of_whole_episodes(group, by_success)
        }

        chosen = [place for place, score in scores.items() if score >= minimum]
        if chosen:
            return chosen

        quantity = "success" if by_success else "reward"
        advice = "None was scored and whole."
        if scores:
            advice = f"The best has {max(scores.values()):g}: set sft.min_reward."
        raise UsageError(f"{self.folder} has no episode with a {quantity} of at least {minimum:g}. {advice}")

    def _is_stored(self, group: GroupSettled) -> bool:
        """Whether the group's line in the store is sound. If it is not, the user is warned."""
        place = episode_store.Place(group.stored, group.group)
        if self._store.has(place):
            return True
        json_lines.warn(self._store.skipped(place))
        return False

    def _read_group(self, offset: int) -> Group:
        place = episode_store.Place(offset, self._group_ids[offset])
        group = self._store.get(place)
        if group is None:
            raise RunError(f"{self._store.describe_loss(place)}. It was sound when this run started.")
        return group


def _scores_of_whole_episodes(group: GroupSettled, by_success: bool) -> Iterator[tuple[int, float]]:
    """The index and score of each episode that was scored, and was neither cut off, dropped nor failed."""
    for index, score in enumerate(group.success if by_success else group.reward):
        if score is None or group.truncated[index] or group.drop_reason[index] or group.is_spoiled(index):
            continue
        yield index, score
