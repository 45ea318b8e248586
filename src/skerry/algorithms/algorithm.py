"""The estimator and the loss that the settings name, put together with the terms that go with any of them."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skerry.algorithms import estimators, losses
from skerry.algorithms.batch import Batch, Terms
from skerry.algorithms.estimators import Floats
from skerry.config import RETURN_ESTIMATORS, AlgorithmConfig
from skerry.errors import RunError, UsageError, suggestion
from skerry.records import Episode, Group
from skerry.workers.functions import Signature, resolve, user_traceback

ESTIMATOR_ARGUMENTS = ("rewards", "episodes")
LOSS_ARGUMENTS = (
    *("logprobs", "old_logprobs", "sampler_logprobs", "reference_logprobs", "entropy"),
    *("advantages", "ratio", "episode_ratio", "clip_ratio", "dual_clip"),
)


class _Chosen:
    """A built-in function or the user's own. Either gets its arguments by name."""

    def __init__(self, choice: Any, setting: str, built_in: Mapping[str, Any], offered: Sequence[str]) -> None:
        self.is_built_in = isinstance(choice, str) and choice in built_in
        self._function = built_in[choice] if self.is_built_in else resolve(choice, setting, {})
        self.signature = Signature(self._function, setting, {})
        if unknown := min(self.signature.required - {*offered}, default=None):
            raise UsageError(
                f'{setting} takes "{unknown}", but can have: {", ".join(offered)}.{suggestion(unknown, offered)}'
            )

    def __call__(self, **arguments: Any) -> Any:
        return self._function(**self.signature.select(arguments))

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise RunError(f"{self.signature.label} failed.\n{user_traceback(error)}") from error


class Algorithm:
    """`token_limit` is the most tokens that an episode samples."""

    def __init__(self, config: AlgorithmConfig, token_limit: int = 1) -> None:
        self.config, self._token_limit = config, token_limit
        self._estimator = _Chosen(config.estimator, "algorithm.estimator", estimators.BY_NAME, ESTIMATOR_ARGUMENTS)
        self._loss = _Chosen(config.loss, "algorithm.loss", losses.BY_NAME, LOSS_ARGUMENTS)
        asks = self._loss.signature.names
        self.needs_reference = bool(config.kl_loss_coef or config.kl_reward_coef or "reference_logprobs" in asks)
        self.needs_episode_ratio = "episode_ratio" in asks
        self.needs_episode_correction = config.correction in ("sequence", "geometric")
        self.needs_entropy_gradient = bool(config.entropy_coef or "entropy" in asks)
        others = config.kl_loss_coef or config.entropy_coef or config.teacher
        self.skips_zero_advantage = self._loss.is_built_in and not others

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process finds the user's functions by itself."""
        return Algorithm, (self.config, self._token_limit)

    def build_batch(self, groups: Sequence[Group]) -> Batch:
        """A masked episode is left out, but it counts in its group's baseline and its update's denominator."""
        if not self.config.compares_episodes:
            groups = _with_spoiled_groups_lowest(groups)
        count = min(self.config.updates_per_step, len(groups))
        episodes: list[Episode] = []
        bounds, signal, weights = [0], [np.empty(0)], [np.empty(0)]
        for start, stop in pairwise(update * len(groups) // count for update in range(count + 1)):
            share = [pair for group in groups[start:stop] for pair in self._estimate(group.usable)]
            tokens = sum(len(values) for _, values in share)
            for episode, values in share:
                if not (self.config.mask_truncated and episode.truncated):
                    by = {
                        "token": tokens,
                        "episode": len(share) * len(values),
                        "constant": len(share) * self._token_limit,
                    }
                    episodes.append(episode)
                    signal.append(values)
                    weights.append(np.full(len(values), 1 / by[self.config.aggregation]))
            bounds.append(len(episodes))
        updates = [range(start, stop) for start, stop in pairwise(bounds)]
        return Batch(episodes, updates, np.concatenate(signal), np.concatenate(weights))

    def advantages(self, batch: Batch, kl: Floats | None, values: Floats | None) -> tuple[Floats, Floats]:
        """Each token's advantage, and its return: what a critic's value should have been."""
        config, advantages = self.config, batch.signal.copy()
        values = np.zeros_like(advantages) if values is None else values
        if kl is not None:
            advantages -= config.kl_reward_coef * kl
        if config.estimator in RETURN_ESTIMATORS:
            for span in batch.spans:
                advantages[span] = estimators.gae(advantages[span], values[span], config.gamma, config.gae_lambda)
        whitens = config.estimator in ("reinforce", "reinforce_baseline") if config.whiten is None else config.whiten
        return estimators.whitened(advantages) if whitens else advantages, advantages + values

    def loss(self, logprobs: Tensor, entropy: Tensor, terms: Terms) -> tuple[Tensor, dict[str, Tensor]]:
        """Each token's loss, and its diagnostics."""
        config, old, advantages = self.config, terms.old_logprobs, terms.advantages
        diagnostics = {"entropy": entropy}
        if terms.teacher_logprobs is not None:
            diagnostics["teacher_kl"] = old - terms.teacher_logprobs
            advantages = advantages - config.distill_coef * diagnostics["teacher_kl"]
        ratio = episode_ratio = losses.ratio_of(logprobs - old)
        if terms.episode_log_ratio is not None and terms.episode_tokens is not None:
            # The episode's value with the token's own gradient. Summed over the episode, that is the mean's gradient.
            mean = terms.episode_log_ratio / terms.episode_tokens
            episode_ratio = losses.ratio_of(mean + (logprobs - logprobs.detach()))
        with self._loss.blamed():
            each = self._loss(
                **vars(terms) | {"advantages": advantages, "clip_ratio": config.clip_ratio},
                **dict(logprobs=logprobs, entropy=entropy, ratio=ratio, episode_ratio=episode_ratio),
                dual_clip=config.dual_clip,
            )
            if not (torch.is_tensor(each) and each.shape == logprobs.shape and each.requires_grad):
                raise ValueError("it must return a tensor with a gradient, and an entry for each token")
        if self._loss.is_built_in:
            diagnostics["pg_clipfrac"] = self._clipped(episode_ratio if self.needs_episode_ratio else ratio, advantages)
        if terms.sampler_logprobs is not None:
            diagnostics["train_rollout_logprob_abs_diff"] = (old - terms.sampler_logprobs).abs()
            if config.correction != "off":
                weights, diagnostics["tis_clipfrac"] = self._correction(old - terms.sampler_logprobs, terms)
                each = each * weights
        if terms.reference_logprobs is not None:
            diagnostics["kl"] = losses.kl(logprobs, terms.reference_logprobs, config.kl_estimator or "k3")
            each = each + config.kl_loss_coef * diagnostics["kl"]
        return each - config.entropy_coef * entropy, diagnostics

    def _estimate(self, episodes: list[Episode]) -> list[tuple[Episode, Floats]]:
        with self._estimator.blamed():
            results = list(self._estimator(rewards=[episode.reward for episode in episodes], episodes=episodes))
            if len(results) != len(episodes):
                raise ValueError(f"it returned {len(results)} results for {len(episodes)} episodes")
            spread = [_for_each_token(result, episode) for result, episode in zip(results, episodes, strict=True)]
        return list(zip(episodes, spread, strict=True))

    def _clipped(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        (low, high), dual = self.config.clip_ratio, self.config.dual_clip or torch.inf
        if self.config.loss == "cispo":
            return (ratio < low) | (ratio > high)
        return ((advantages > 0) & (ratio > high)) | ((advantages < 0) & ((ratio < low) | (ratio > dual)))

    def _correction(self, log_weight: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
        config = self.config
        if terms.episode_log_correction is not None and terms.episode_tokens is not None:
            log_weight = terms.episode_log_correction / (
                terms.episode_tokens if config.correction == "geometric" else 1
            )
        return losses.correction(log_weight, config.correction_mode, config.correction_bounds)


def _with_spoiled_groups_lowest(groups: Sequence[Group]) -> list[Group]:
    """The groups, where those with only spoiled episodes have at most the batch's lowest reward.

    Such a group has 0, which among negative rewards is the best, unless episodes are compared only within groups.
    """
    scored = (episode for group in groups for episode in group.usable if not episode.spoiled)
    lowest = min((episode.reward or 0.0 for episode in scored), default=0.0)

    def lowered(group: Group) -> Group:
        episodes = [dataclasses.replace(e, reward=min(e.reward or 0.0, lowest)) for e in group.usable]
        return dataclasses.replace(group, episodes=episodes)

    return [lowered(group) if all(episode.spoiled for episode in group.usable) else group for group in groups]


def _for_each_token(result: Any, episode: Episode) -> Floats:
    values = np.asarray(result, np.float64)
    if values.shape not in ((), (episode.action_tokens,)) or not np.isfinite(values).all():
        raise ValueError(f"an episode needs one finite number, or one for each sampled token, not {result!r:.80}")
    return np.broadcast_to(values, episode.action_tokens)
