"""Which checkpoints are kept for their evaluation scores."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from skerry.storage.events import Evaluation, Event, Start
from skerry.telemetry.eval_scores import EvalScores

Scoring = Mapping[str, str | None]  # each evaluation set's digest: see `RunStart.scoring`


class BestSteps:
    """Ranks steps by their mean score over the evaluation sets.

    Scores from before a change of the sets or the reward are not compared with later ones. The checkpoint that was
    the best until then stays, as one of `former`, since no later score shows that it has been beaten.
    """

    def __init__(
        self, scoring: Scoring, history: Sequence[Event], saved: Sequence[int], last_start: Start | None
    ) -> None:
        self._scoring = scoring
        self._scores = EvalScores()
        for event in history:
            self._scores.feed(event)

        self.former = list(last_start.former_best) if last_start else []
        earlier_scoring = _latest_scoring(history)
        if earlier_scoring != scoring:
            self.former += [step for step in self._best(saved, earlier_scoring) if step not in self.former]

    def feed(self, event: Event) -> None:
        self._scores.feed(event)

    def has_score(self, step: int, name: str) -> bool:
        """Whether the step has been scored on this set, as it is scored now."""
        return self._scores.score(step, name, self._scoring[name]) is not None

    def score(self, step: int) -> float | None:
        """The step's mean score, if it has one on every set."""
        return self._mean(step, self._scoring)

    def is_best(self, step: int, saved: Iterable[int]) -> bool:
        return self._best([*saved, step], self._scoring) == [step]

    def to_keep(self, saved: Iterable[int]) -> list[int]:
        return self.former + self._best(saved, self._scoring)

    def _best(self, steps: Iterable[int], scoring: Scoring) -> list[int]:
        """The earliest of the best steps, or none."""
        scores = {step: score for step in steps if (score := self._mean(step, scoring)) is not None}
        return [max(scores, key=scores.__getitem__)] if scores else []

    def _mean(self, step: int, scoring: Scoring) -> float | None:
        scores = [self._scores.score(step, name, digest) for name, digest in scoring.items()]
        known = [score for score in scores if score is not None]
        return statistics.fmean(known) if known and len(known) == len(scores) else None


def _latest_scoring(history: Sequence[Event]) -> Scoring:
    """How the latest step that has an evaluation was scored."""
    latest = {event.set: event for event in history if isinstance(event, Evaluation)}
    last_step = max((event.version for event in latest.values()), default=0)
    return {name: event.scoring for name, event in latest.items() if event.version == last_step}
