"""The protocol of what gives a run its episodes: an agent that samples them, or a set of written examples."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from skerry.algorithms.algorithm import Algorithm
from skerry.records import Group
from skerry.rollout.plan import PlayGroup
from skerry.storage.events import Evaluation
from skerry.storage.reports import GroupSummary
from skerry.training.client import TrainerClient


@dataclass(frozen=True)
class EvaluationContext:
    """What an evaluation during training may use of the run."""

    trainer: TrainerClient
    algorithm: Algorithm
    store: Callable[[Group], GroupSummary]
    show_status: Callable[[str], None]
    notice: Callable[[str], None]


class EpisodeSource(Protocol):
    """`RolloutRunner` or `SftSource`. The scheduler makes batches of its episodes."""

    @property
    def eval_sets(self) -> Collection[str]:
        """The names of its evaluation sets."""

    @property
    def cleanup_seconds(self) -> float:
        """How long a cancelled episode may take to end."""

    def play_for_training(self) -> PlayGroup:
        """The function that fills in a training group's episodes."""

    def set_progress(self, step: int, steps: int) -> None:
        """Say how far the run has come, for rewards that depend on that."""

    async def evaluate_version(self, name: str, version: int, context: EvaluationContext) -> Evaluation:
        """Score the present policy on an evaluation set."""
