"""The loss of each token. Every tensor here is [tokens], with an entry for each trained token.

A policy loss takes any of `algorithm.LOSS_ARGUMENTS`, by name. To add one, list it in `BY_NAME` and in
config/algorithm.py. A built-in loss must be 0 where the advantage is, since such episodes are not computed.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0


def ppo(ratio: Tensor, advantages: Tensor, clip_ratio: Sequence[float], dual_clip: float | None) -> Tensor:
    """PPO's clipped surrogate, which GRPO uses too."""
    losses = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(*clip_ratio))
    return losses if dual_clip is None else losses.minimum(advantages.abs() * dual_clip)


def gspo(episode_ratio: Tensor, advantages: Tensor, clip_ratio: Sequence[float], dual_clip: float | None) -> Tensor:
    """PPO's surrogate on the geometric mean of the episode's ratios."""
    return ppo(episode_ratio, advantages, clip_ratio, dual_clip)


def cispo(ratio: Tensor, advantages: Tensor, logprobs: Tensor, clip_ratio: Sequence[float]) -> Tensor:
    """REINFORCE, weighted by the clipped ratio. A clipped token keeps its gradient."""
    return -ratio.detach().clamp(*clip_ratio) * advantages * logprobs


def likelihood(advantages: Tensor, logprobs: Tensor) -> Tensor:
    """The weighted negative log-likelihood. With advantages of 1, this is supervised training."""
    return -advantages * logprobs


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """The critic's clipped squared errors, and where they were clipped."""
    clipped_values = values.clamp(old_values - clip, old_values + clip)
    error = (values - returns).square()
    clipped_error = (clipped_values - returns).square()
    return torch.maximum(error, clipped_error) / 2, clipped_error > error


def ratio_of(log_ratio: Tensor) -> Tensor:
    """A ratio of probabilities that cannot overflow."""
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def kl(logprobs: Tensor, reference_logprobs: Tensor, estimator: str) -> Tensor:
    """An estimate of the KL divergence from the reference: "k1", "k2" or "k3"."""
    log_ratio = (logprobs - reference_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    if estimator == "k1":
        return log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    return torch.expm1(-log_ratio) + log_ratio


def correction(log_weight: Tensor, mode: str, bounds: Sequence[float]) -> tuple[Tensor, Tensor]:
    """The importance weights that correct for the sampler, and where they lay out of bounds."""
    weight = ratio_of(log_weight)
    low = 0.0 if mode == "truncate" else bounds[0]
    high = bounds[1]
    is_outside = (weight < low) | (weight > high)
    corrected = weight * ~is_outside if mode == "mask" else weight.clamp(low, high)
    return corrected, is_outside


BY_NAME = {"ppo": ppo, "gspo": gspo, "cispo": cispo}
