"""Times each step, and writes it to the ledger."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from skerry.records import Group
from skerry.rollout.batch_source import BatchSource
from skerry.rollout.ledger import Ledger
from skerry.run.ownership import Ownership
from skerry.storage.events import CarryOver
from skerry.storage.reports import StepReport, StepSeconds


@dataclass(frozen=True)
class StepRecorder:
    """What the steps of one start of a run are recorded with."""

    ledger: Ledger
    source: BatchSource
    ownership: Ownership
    is_colocated: bool  # the engine

    def begin_step(self) -> StepRecord:
        """Call this as the wait for a batch begins."""
        return StepRecord(self)


class StepRecord:
    """One step while it is taken."""

    def __init__(self, recorder: StepRecorder) -> None:
        self.number = recorder.ledger.step + 1
        self._recorder = recorder
        self._began = time.perf_counter()
        self._seconds: dict[str, float] = {}

    def begin_training(self, groups: list[Group]) -> None:
        """Call this as the trainer starts. Only then is it known whether rollouts really overlap with it."""
        self._groups = groups
        self._seconds["wait"] = self._elapsed()
        self._carry_over = self._measure_carry_over()

    def add_seconds(self, seconds: dict[str, float]) -> None:
        """Add fields of `StepSeconds`."""
        self._seconds |= seconds

    @contextlib.contextmanager
    def recording(self, report: StepReport) -> Iterator[None]:
        """Around the rest of a step whose training is done. At its end, the step is written whatever has happened."""
        self._seconds["train"] = self._elapsed() - self._seconds["wait"]
        try:
            self._recorder.ownership.check()
            yield
        finally:
            seconds = StepSeconds(step=self._elapsed(), **self._seconds)
            self._carry_over.time = round(time.time(), 3)  # so that the log stays in the order of time
            self._recorder.ledger.train(self._groups, report, seconds, self._carry_over)

    def _elapsed(self) -> float:
        return time.perf_counter() - self._began

    def _measure_carry_over(self) -> CarryOver:
        source = self._recorder.source
        version = self.number - 1
        groups = [group for group in self._groups if group.version < version]
        episodes = [episode for group in groups for episode in group.usable]
        token_versions = (sampled_by for episode in episodes for turn in episode.turns for sampled_by in turn.versions)
        placement = "colocated" if self._recorder.is_colocated else "partitioned"
        return CarryOver(
            step=self.number,
            execution_mode=f"{placement}-{'overlap' if source.is_busy else 'serial'}",
            carried_groups=len(groups),
            carried_episodes=len(episodes),
            carried_tokens=sum(episode.action_tokens for episode in episodes),
            older_version_tokens=sum(sampled_by < version for sampled_by in token_versions),
            stale_dropped_groups=source.stale_drops,
        )
