"""A step's episodes, with a number for each sampled token."""

import functools
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from skerry.algorithms.estimators import Floats
from skerry.records import Episode


@dataclass(frozen=True)
class Batch:
    """The work of one step, before it is packed into micro-batches.

    Its tokens are the sampled ones. They are numbered episode by episode, and turn by turn.
    """

    episodes: list[Episode]
    updates: list[range]  # the episodes of each optimizer update
    signal: Floats  # [tokens]: the advantage; or the reward, if the estimator goes on from there
    weights: Floats  # [tokens]: the token's factor in its update's loss

    @property
    def token_count(self) -> int:
        return len(self.weights)

    @functools.cached_property
    def spans(self) -> list[slice]:
        """Each episode's tokens."""
        bounds = np.cumsum([0, *(episode.action_tokens for episode in self.episodes)]).tolist()
        return [slice(start, stop) for start, stop in pairwise(bounds)]

    def sampler_logprobs(self) -> Floats | None:
        """Each token's log-prob as it was sampled. Written examples have none."""
        logprobs = [logprob for episode in self.episodes for turn in episode.turns for logprob in turn.logprobs]
        return np.array(logprobs) if logprobs else None
