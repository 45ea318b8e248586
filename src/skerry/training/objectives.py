"""What the policy and the critic minimise, on one micro-batch, and the columns that each takes."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from skerry.algorithms.algorithm import Algorithm, Diagnostics, LossInputs
from skerry.algorithms.losses import value_loss
from skerry.models.critic import Critic
from skerry.models.policy import Packed, Policy


class Evaluation(NamedTuple):
    """An objective's result. Each tensor is [targets]."""

    scores: Tensor
    losses: Tensor
    diagnostics: Diagnostics


class Objective(Protocol):
    """A model with its loss. Besides its own columns, each gets `weights`, which the trainer applies."""

    def scores(self, packed: Packed) -> Tensor:
        """The model's forward pass alone."""

    def evaluate(self, packed: Packed, columns: dict[str, Tensor]) -> Evaluation:
        """The forward pass and the loss."""


class PolicyObjective:
    """The algorithm's loss. Its columns are the fields of `LossInputs`, with two differences.

    Without `old_logprobs`, the policy has not changed in this step, and its present log-probs are the old ones.

    For the sums over an episode, `episode` gives a number to each token's episode, and the sums are taken here. If
    some of an episode's tokens are in other micro-batches, `is_split` says so, and `split_sums` [targets, 2] has them.
    """

    def __init__(self, policy: Policy, algorithm: Algorithm, temperature: float) -> None:
        self._policy = policy
        self._algorithm = algorithm
        self._temperature = temperature

    def scores(self, packed: Packed) -> Tensor:
        return self._policy(packed, self._temperature).logprobs

    def evaluate(self, packed: Packed, columns: dict[str, Tensor]) -> Evaluation:
        algorithm = self._algorithm
        logprobs, entropy = self._policy(packed, self._temperature)
        if not algorithm.needs_entropy_gradient:
            entropy = entropy.detach()
        old_logprobs = columns["old_logprobs"] if "old_logprobs" in columns else logprobs.detach().clone()

        log_ratio = log_correction = None
        if "episode" in columns:
            gaps = torch.stack([logprobs.detach() - old_logprobs, old_logprobs - columns["sampler_logprobs"]], 1)
            log_ratio, log_correction = _episode_sums(gaps, columns).T
        inputs = LossInputs(
            advantages=columns["advantages"],
            old_logprobs=old_logprobs,
            sampler_logprobs=columns.get("sampler_logprobs"),
            reference_logprobs=columns.get("reference_logprobs"),
            teacher_logprobs=columns.get("teacher_logprobs"),
            episode_tokens=columns.get("episode_tokens"),
            episode_log_ratio=log_ratio if algorithm.needs_episode_ratio else None,
            episode_log_correction=log_correction if algorithm.needs_episode_correction else None,
        )
        losses, diagnostics = algorithm.loss(logprobs, entropy, inputs)
        return Evaluation(logprobs, losses, diagnostics)


class CriticObjective:
    """The clipped value loss. Its columns are `old_values` and `returns`."""

    def __init__(self, critic: Critic, clip: float) -> None:
        self._critic = critic
        self._clip = clip

    def scores(self, packed: Packed) -> Tensor:
        return self._critic(packed)

    def evaluate(self, packed: Packed, columns: dict[str, Tensor]) -> Evaluation:
        values = self.scores(packed)
        losses, is_clipped = value_loss(values, columns["old_values"], columns["returns"], self._clip)
        return Evaluation(values, losses, {"clipfrac": is_clipped, "value": columns["old_values"]})


def _episode_sums(gaps: Tensor, columns: dict[str, Tensor]) -> Tensor:
    """For each token, the sums of `gaps` [targets, 2] over its whole episode."""
    episode = columns["episode"]  # each is below the number of targets
    sums = torch.zeros_like(gaps, dtype=torch.float64).index_add_(0, episode, gaps.double())[episode]
    return torch.where(columns["is_split"][:, None], columns["split_sums"], sums).float()
