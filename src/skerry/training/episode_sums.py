"""Sums over whole episodes, for GSPO's ratio and for a sequence-level sampler correction.

The loss takes the sums of an episode that lies in one micro-batch by itself. An episode that is split over several
needs a pass without gradients first, or the result would depend on the split.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from skerry.algorithms.batch import Batch
from skerry.training.micro_batches import Scores
from skerry.training.packing import Pack, Packing


class EpisodeSums:
    """The sums of one update's split episodes: of policy - old policy, and of old policy - sampler."""

    def __init__(self, batch: Batch) -> None:
        self._lengths = np.array([span.stop - span.start for span in batch.spans], np.int64)  # [episodes]
        self._episode_of = np.repeat(np.arange(len(self._lengths)), self._lengths)  # [tokens]
        self._is_split = np.zeros(len(self._lengths), bool)
        self._sums = np.zeros((len(self._lengths), 2))

    def find_split_episodes(self, update: Packing) -> Packing:
        """The rounds of `update` in which some rank has a part of a split episode."""
        episodes = [[np.unique(self._episode_of[pack.batch_tokens]) for pack in own] for own in update]
        appearances = np.concatenate([in_pack for own in episodes for in_pack in own])
        self._is_split = np.bincount(appearances, minlength=len(self._lengths)) > 1
        rounds = [turn for turn in range(len(update[0])) if any(self._is_split[own[turn]].any() for own in episodes)]
        return [[own[turn] for turn in rounds] for own in update]

    def add_up(self, logprobs: Scores, old_logprobs: Scores, sampler_logprobs: Scores) -> None:
        """Take the sums from these columns, which need be right only for the split episodes' tokens."""
        for index, gaps in enumerate([logprobs - old_logprobs, old_logprobs - sampler_logprobs]):
            self._sums[:, index] = np.bincount(self._episode_of, weights=gaps, minlength=len(self._lengths))

    def columns(self, pack: Pack) -> dict[str, NDArray[Any]]:
        """A micro-batch's columns for these sums: see `PolicyObjective`."""
        episodes = self._episode_of[pack.batch_tokens]
        _, numbers = np.unique(episodes, return_inverse=True)
        return {
            "episode": numbers,
            "episode_tokens": self._lengths[episodes],
            "is_split": self._is_split[episodes],
            "split_sums": self._sums[episodes],
        }
