"""The scores of a run's evaluations, under one rule for episodes that have no score of their own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from skerry.storage.events import Evaluated, Event, LossMeasured
from skerry.storage.reports import GroupSummary

StepAndSet = tuple[int, str]


@dataclass(frozen=True)
class Tally:
    """The rewards of one evaluation, with the episodes that failed or were spoiled kept apart."""

    total: float  # of the episodes that have a score
    unscored: int
    episodes: int
    lowest: float  # the lowest score, or 0 if that is lower

    @classmethod
    def of(cls, groups: Sequence[GroupSummary]) -> Self:
        """The tally of an evaluation's groups."""
        scores = [
            reward
            for group in groups
            for episode, reward in enumerate(group.reward)
            if reward is not None and not group.is_spoiled(episode)
        ]
        episodes = sum(len(group.reward) for group in groups)
        return cls(
            total=math.fsum(scores),
            unscored=episodes - len(scores),
            episodes=episodes,
            lowest=min([0.0, *scores]),
        )

    def mean(self, lowest: float) -> float:
        """The mean reward, if each episode without a score counts as `lowest`."""
        return (self.total + self.unscored * lowest) / self.episodes


class EvalScores:
    """Each step's score on each evaluation set, from the events that it is fed.

    A failure counts as the lowest score that the run's evaluations have seen, or 0 if that is lower. So a step's score
    can fall when a later evaluation sees a lower reward.
    """

    def __init__(self) -> None:
        self.lowest = 0.0
        self._scoring: dict[StepAndSet, str | None] = {}  # the digest of how each evaluation was scored
        self._tallies: dict[StepAndSet, Tally] = {}
        self._losses: dict[StepAndSet, float | None] = {}

    def feed(self, event: Event) -> None:
        """Take any event. A later evaluation of the same step and set replaces an earlier one."""
        if not isinstance(event, Evaluated | LossMeasured):
            return

        key = (event.version, event.set)
        self._scoring[key] = event.scoring
        if isinstance(event, Evaluated):
            tally = Tally.of(event.groups)
            self._tallies[key] = tally
            self.lowest = min(self.lowest, tally.lowest)
        else:
            self._losses[key] = event.loss

    def score(self, step: int, set: str, scoring: str | None) -> float | None:
        """The mean reward, or minus the loss. None if the step has no evaluation of that set under that digest.

        The digest of an evaluation in format 1 is None.
        """
        key = (step, set)
        if key not in self._scoring or self._scoring[key] != scoring:
            return None
        if key in self._tallies:
            return self._tallies[key].mean(self.lowest)

        loss = self._losses[key]
        if loss is None or not math.isfinite(loss):
            return -math.inf
        return -loss

    def with_failures(self) -> Iterator[tuple[int, str, float]]:
        """The step, set and present score of each evaluation whose score depends on the lowest."""
        for (step, name), tally in self._tallies.items():
            if tally.unscored:
                yield step, name, tally.mean(self.lowest)
