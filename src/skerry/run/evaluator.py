"""The evaluations during a run."""

from skerry.run.best import BestSteps, Scoring
from skerry.run.episode_source import EpisodeSource, EvaluationContext
from skerry.storage.event_log import EventLog


class Evaluator:
    """Scores a step's weights on each evaluation set, once, however often the run is resumed there."""

    def __init__(
        self, source: EpisodeSource, scoring: Scoring, best: BestSteps, log: EventLog, context: EvaluationContext
    ) -> None:
        self._source = source
        self._scoring = scoring
        self._best = best
        self._log = log
        self._context = context
        self._outdated_step: int | None = None

    def weights_changed(self, step: int) -> None:
        """Say that the weights of this step are no longer those that were scored, as an island's after a merge."""
        self._outdated_step = step

    async def evaluate(self, step: int) -> None:
        for name in self._source.eval_sets:
            if step == self._outdated_step or not self._best.has_score(step, name):
                event = await self._source.evaluate_version(name, step, self._context)
                event.scoring = self._scoring[name]
                self._log.write(event)
        self._outdated_step = None
