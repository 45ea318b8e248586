"""The scores of a run's evaluations, under one rule for episodes that have no score of their own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from skerry.storage.event_log import Event


@dataclass(frozen=True)
class Tally:
    """The rewards of one evaluation, with the episodes that failed or were spoiled kept apart."""

    total: float
    unscored: int
    episodes: int
    lowest: float  # never above 0

    @classmethod
    def of(cls, groups: Sequence[dict[str, Any]]) -> "Tally":
        """`groups` are as `store.summarize` gives them."""
        scores: list[float] = []
        for group in groups:
            spoiled = group.get("spoiled") or [False] * len(group["reward"])  # format 1 has no such list
            scores += [
                r for r, is_spoiled in zip(group["reward"], spoiled, strict=True) if not is_spoiled and r is not None
            ]
        episodes = sum(len(group["reward"]) for group in groups)
        return cls(math.fsum(scores), episodes - len(scores), episodes, min([0.0, *scores]))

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
        self._scoring: dict[tuple[int, str], str | None] = {}  # all three by step and set
        self._tallies: dict[tuple[int, str], Tally] = {}
        self._losses: dict[tuple[int, str], float | None] = {}

    def feed(self, event: Event) -> None:
        """Take any event. A later evaluation of the same step and set replaces an earlier one."""
        if event["event"] not in ("evaluated", "loss_measured"):
            return
        key = (event["version"], event["set"])
        self._scoring[key] = event.get("scoring")
        if event["event"] == "evaluated":
            self._tallies[key] = Tally.of(event["groups"])
            self.lowest = min(self.lowest, self._tallies[key].lowest)
        else:
            self._losses[key] = event["loss"]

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
        return -loss if loss is not None and math.isfinite(loss) else -math.inf

    def with_failures(self) -> Iterator[tuple[int, str, float]]:
        """The step, set and present score of each evaluation whose score depends on the lowest."""
        for (step, name), tally in self._tallies.items():
            if tally.unscored:
                yield step, name, tally.mean(self.lowest)
