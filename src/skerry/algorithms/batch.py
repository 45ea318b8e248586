"""A step's work before anything is split by size. Its tokens are numbered episode by episode, and turn by turn."""

import functools
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from torch import Tensor

from skerry.algorithms.estimators import Floats
from skerry.records import Episode


@dataclass(frozen=True)
class Batch:
    episodes: list[Episode]
    updates: list[range]  # of episodes
    signal: Floats  # a token's advantage; or its reward, if the estimator goes on from there
    weights: Floats  # a token's factor in its update's loss

    @functools.cached_property
    def spans(self) -> list[slice]:
        """Each episode's tokens."""
        bounds = np.cumsum([0, *(episode.action_tokens for episode in self.episodes)]).tolist()
        return [slice(start, stop) for start, stop in pairwise(bounds)]


@dataclass(frozen=True)
class Terms:
    """What the loss needs to know of some tokens. An `episode_` entry is a sum over the token's whole episode."""

    advantages: Tensor
    old_logprobs: Tensor
    sampler_logprobs: Tensor | None = None  # absent in supervised training
    reference_logprobs: Tensor | None = None
    teacher_logprobs: Tensor | None = None
    episode_tokens: Tensor | None = None
    episode_log_ratio: Tensor | None = None  # policy - old policy
    episode_log_correction: Tensor | None = None  # old policy - sampler
