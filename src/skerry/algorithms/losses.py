"""The loss of each token. Every tensor here has one entry for each trained token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from skerry.config import AlgorithmConfig

MAX_LOG_RATIO = 20.0


@dataclass
class Terms:
    advantages: Tensor
    weights: Tensor
    sampler_logprobs: Tensor
    old_logprobs: Tensor | None = None  # absent while the policy is still the old one
    reference_logprobs: Tensor | None = None


def policy_loss(logprobs: Tensor, terms: Terms, config: AlgorithmConfig) -> tuple[Tensor, dict[str, Tensor]]:
    """The weighted sum of the tokens' losses, and each token's diagnostics."""
    old = logprobs.detach() if terms.old_logprobs is None else terms.old_logprobs
    ratio = _bounded(logprobs - old).exp()
    plain, clipped = -terms.advantages * ratio, -terms.advantages * ratio.clamp(*config.clip_ratio)
    correction = _bounded(old - terms.sampler_logprobs).exp()
    losses = torch.maximum(plain, clipped) * correction.clamp(max=config.correction_cap)
    diagnostics = {
        "pg_clipfrac": clipped > plain,
        "tis_clipfrac": correction > config.correction_cap,
        "train_rollout_logprob_abs_diff": (old - terms.sampler_logprobs).abs(),
    }
    if terms.reference_logprobs is not None:
        gap = _bounded(logprobs - terms.reference_logprobs)
        diagnostics["kl"] = gap.square() / 2 if config.kl_estimator == "k2" else torch.expm1(-gap) + gap
        losses = losses + config.kl_loss_coef * diagnostics["kl"]
    return (losses * terms.weights).sum(), diagnostics


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
