"""Another run's trained groups in place of the scheduler, to debug the trainer without generating."""

from collections import defaultdict
from pathlib import Path

from skerry.errors import UsageError
from skerry.records import Group
from skerry.rollout.ledger import Ledger
from skerry.telemetry import store, tape
from skerry.telemetry.books import Books


class Recording:
    """Where each step's groups are stored."""

    def __init__(self, folder: Path, temperature: float) -> None:
        events = tape.read(folder)
        books = Books(events)
        self._folder, self._offsets = folder, defaultdict[int, list[int]](list)
        for group, step, reason in books.ends:
            if reason is None:
                self._offsets[step].append(books.stored[group])
        self.steps = len(self._offsets)
        if not self.steps:
            raise UsageError(f"replay: {folder} has no trained step.")
        self.has_images = any(episode.images for group in self.groups(1) for episode in group.episodes)
        start = tape.last_start(events)
        self.vocabulary: str = start["vocabulary"]
        if (sampled_at := start["fixed"]["rollout.temperature"]) != temperature:
            raise UsageError(f"replay: its episodes were sampled at rollout.temperature = {sampled_at}. Set that.")

    def groups(self, step: int) -> list[Group]:
        return list(store.read(self._folder, "train", self._offsets[step]))


class Replay:
    is_busy = False
    stale_drops = 0

    def __init__(self, recording: Recording, steps: int, ledger: Ledger) -> None:
        self._recording, self._steps, self._ledger = recording, steps, ledger

    async def next_batch(self) -> list[Group]:
        ledger = self._ledger
        # Groups are open here only if the run was stopped in the middle of their step.
        if not ledger.open and ledger.step < self._steps:
            for stored in self._recording.groups(ledger.step + 1):
                group = ledger.start(stored.task, stored.attempt, stored.version, len(stored.episodes))
                group.episodes = stored.episodes
                ledger.settle(group)
        return list(ledger.open.values())

    async def close(self) -> None:
        """Nothing runs."""
