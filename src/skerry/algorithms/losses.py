"""The loss of each token. Every tensor here has one entry for each trained token."""

from collections.abc import Sequence

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0


def ppo(ratio: Tensor, advantages: Tensor, clip_ratio: Sequence[float], dual_clip: float | None) -> Tensor:
    losses = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(*clip_ratio))
    return losses if dual_clip is None else losses.minimum(advantages.abs() * dual_clip)


def gspo(episode_ratio: Tensor, advantages: Tensor, clip_ratio: Sequence[float], dual_clip: float | None) -> Tensor:
    return ppo(episode_ratio, advantages, clip_ratio, dual_clip)


def cispo(ratio: Tensor, advantages: Tensor, logprobs: Tensor, clip_ratio: Sequence[float]) -> Tensor:
    return -ratio.detach().clamp(*clip_ratio) * advantages * logprobs


def likelihood(advantages: Tensor, logprobs: Tensor) -> Tensor:
    """With advantages of 1, this is supervised training."""
    return -advantages * logprobs


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """The losses, and where they were clipped."""
    near = values.clamp(old_values - clip, old_values + clip)
    plain, clipped = (values - returns).square(), (near - returns).square()
    return torch.maximum(plain, clipped) / 2, clipped > plain


def ratio_of(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def kl(logprobs: Tensor, reference_logprobs: Tensor, estimator: str) -> Tensor:
    gap = (logprobs - reference_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return gap if estimator == "k1" else gap.square() / 2 if estimator == "k2" else torch.expm1(-gap) + gap


def correction(log_weight: Tensor, mode: str, bounds: Sequence[float]) -> tuple[Tensor, Tensor]:
    """The weights that correct for the sampler, and where they lay out of bounds."""
    weight, low = ratio_of(log_weight), 0.0 if mode == "truncate" else bounds[0]
    outside = (weight < low) | (weight > bounds[1])
    return weight * ~outside if mode == "mask" else weight.clamp(low, bounds[1]), outside


BY_NAME = {"ppo": ppo, "gspo": gspo, "cispo": cispo}
