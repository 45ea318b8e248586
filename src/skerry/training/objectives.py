"""What the policy and the critic minimise, a micro-batch at a time."""

import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from skerry.algorithms.algorithm import Algorithm
from skerry.algorithms.batch import Batch, Terms
from skerry.algorithms.losses import value_loss
from skerry.models.critic import Critic
from skerry.models.policy import Packed, Scores
from skerry.training.distributed.ranks import Ranks
from skerry.training.packing import MicroBatch, in_turn

Update = Sequence[MicroBatch]


class Objective(Protocol):
    def begin(self, update: Update) -> None:
        """Called before each update."""

    def __call__(self, micro: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Each term's loss, and its diagnostics."""

    def output(self, packed: Packed) -> Tensor:
        """The model's forward alone."""


class PolicyObjective:
    """`columns` are as in `Terms`, for the whole batch. It fills in the first update's old log-probs by itself."""

    def __init__(
        self,
        algorithm: Algorithm,
        batch: Batch,
        columns: dict[str, Tensor],
        score: Callable[[Packed], Scores],
        ranks: Ranks,
    ) -> None:
        self._ranks = ranks
        self._algorithm, self._columns, self._score, self._updates = algorithm, columns, score, 0
        device, lengths = columns["advantages"].device, [episode.action_tokens for episode in batch.episodes]
        self._lengths = torch.tensor(lengths, device=device)
        self._owner = torch.as_tensor(np.repeat(np.arange(len(lengths)), lengths), device=device)

    def begin(self, update: Update) -> None:
        """Sum over the episodes that span micro-batches, in a pass without gradients, if the loss needs that."""
        self._updates += 1
        self._is_split = torch.zeros_like(self._lengths, dtype=torch.bool)
        self._split_sums = self._lengths.new_zeros(len(self._lengths), 2, dtype=torch.float64)
        # In the first update every ratio is 1, and from then on the old policy is known.
        if self._algorithm.needs_episode_correction or (self._algorithm.needs_episode_ratio and self._updates > 1):
            owners = [self._owner[micro.tokens].unique() for micro in update]
            self._is_split = self._ranks.sum(torch.cat(owners).bincount(minlength=len(self._lengths)), "data") > 1
            needed = self._ranks.sum(torch.stack([self._is_split[owned].sum() for owned in owners]), "data")
            for micro in in_turn(itertools.compress(update, needed.tolist())):
                with torch.no_grad():
                    self._split_sums += self._sums(micro.tokens, self.output(micro.packed)[: len(micro.tokens)])
            self._ranks.sum(self._split_sums, "data")

    def output(self, packed: Packed) -> Tensor:
        return self._score(packed).logprobs

    def __call__(self, micro: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        algorithm, (logprobs, entropy) = self._algorithm, self._score(micro.packed)
        self._note_old(micro.tokens, logprobs)
        terms = {name: column[micro.tokens] for name, column in self._columns.items()}
        if algorithm.needs_episode_ratio or algorithm.needs_episode_correction:
            owners = self._owner[micro.tokens]
            sums = self._split_sums.where(self._is_split[:, None], self._sums(micro.tokens, logprobs.detach()))
            terms["episode_tokens"], (ratio, correction) = self._lengths[owners], sums[owners].float().T
            terms |= {"episode_log_ratio": ratio} if algorithm.needs_episode_ratio else {}
            terms |= {"episode_log_correction": correction} if algorithm.needs_episode_correction else {}
        return algorithm.loss(logprobs, entropy, Terms(**terms))

    def _note_old(self, tokens: Tensor, logprobs: Tensor) -> None:
        if self._updates == 1:
            self._columns["old_logprobs"][tokens] = logprobs.detach()

    def _sums(self, tokens: Tensor, logprobs: Tensor) -> Tensor:
        """[episodes, 2] of policy - old policy and old policy - sampler, over these tokens."""
        self._note_old(tokens, logprobs)
        old, sampler = self._columns["old_logprobs"][tokens], self._columns["sampler_logprobs"][tokens]
        gaps = torch.stack([logprobs - old, old - sampler], 1).double()
        return torch.zeros_like(self._split_sums).index_add_(0, self._owner[tokens], gaps)


class CriticObjective:
    def __init__(self, critic: Critic, old_values: Tensor, returns: Tensor, clip: float) -> None:
        self._critic, self._old_values, self._returns, self._clip = critic, old_values, returns, clip

    def begin(self, update: Update) -> None:
        """It needs nothing beyond a micro-batch."""

    def output(self, packed: Packed) -> Tensor:
        return self._critic(packed)

    def __call__(self, micro: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        old_values, returns = self._old_values[micro.tokens], self._returns[micro.tokens]
        losses, clipped = value_loss(self.output(micro.packed), old_values, returns, self._clip)
        return losses, {"clipfrac": clipped, "value": old_values}
