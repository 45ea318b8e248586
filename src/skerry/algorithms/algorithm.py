"""The estimator and the loss that the settings name, with the terms that go with any of them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skerry.algorithms import estimators, losses
from skerry.algorithms.batch import Batch
from skerry.algorithms.estimators import Floats
from skerry.config import RETURN_ESTIMATORS, AlgorithmConfig
from skerry.errors import RunError, UsageError, suggestion
from skerry.records import Episode, Group
from skerry.workers.functions import Signature, resolve, user_traceback

ESTIMATOR_ARGUMENTS = ("rewards", "episodes")
LOSS_ARGUMENTS = (
    "logprobs",
    "old_logprobs",
    "sampler_logprobs",
    "reference_logprobs",
    "entropy",
    "advantages",
    "ratio",
    "episode_ratio",
    "clip_ratio",
    "dual_clip",
)
WHITENED_BY_DEFAULT = ("reinforce", "reinforce_baseline")

Diagnostics = dict[str, Tensor]  # each is [tokens], and its mean becomes the metric train/NAME


@dataclass(frozen=True)
class LossInputs:
    """What the loss knows of some tokens, besides the policy's output. Each tensor is [tokens].

    One that begins with `episode_` holds a sum over the token's whole episode.
    """

    advantages: Tensor
    old_logprobs: Tensor  # of the policy as it was before this step
    sampler_logprobs: Tensor | None = None  # absent in supervised training
    reference_logprobs: Tensor | None = None
    teacher_logprobs: Tensor | None = None
    episode_tokens: Tensor | None = None
    episode_log_ratio: Tensor | None = None  # policy - old policy
    episode_log_correction: Tensor | None = None  # old policy - sampler


class _NamedFunction:
    """A built-in function or the user's own. Either gets the arguments that it names."""

    def __init__(self, choice: Any, setting: str, built_in: Mapping[str, Any], offered: Sequence[str]) -> None:
        self.is_built_in = isinstance(choice, str) and choice in built_in
        self._function: Callable[..., Any] = built_in[choice] if self.is_built_in else resolve(choice, setting, {})
        self.signature = Signature(self._function, setting, {})
        if unknown := min(self.signature.required - {*offered}, default=None):
            raise UsageError(
                f'{setting} takes "{unknown}", but can have: {", ".join(offered)}.{suggestion(unknown, offered)}'
            )

    def __call__(self, **arguments: object) -> Any:
        return self._function(**self.signature.select(arguments))

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Report an error in this block as the function's."""
        try:
            yield
        except Exception as error:
            raise RunError(f"{self.signature.label} failed.\n{user_traceback(error)}") from error


class Algorithm:
    """Turns groups into a batch, a batch into advantages, and the policy's log-probs into a loss.

    `token_limit` is the most tokens that an episode samples.
    """

    def __init__(self, config: AlgorithmConfig, token_limit: int = 1) -> None:
        self.config = config
        self._token_limit = token_limit
        self._estimator = _NamedFunction(
            config.estimator, "algorithm.estimator", estimators.BY_NAME, ESTIMATOR_ARGUMENTS
        )
        self._loss = _NamedFunction(config.loss, "algorithm.loss", losses.BY_NAME, LOSS_ARGUMENTS)

        loss_takes = self._loss.signature.names
        self.needs_reference = bool(config.kl_loss_coef or config.kl_reward_coef or "reference_logprobs" in loss_takes)
        self.needs_episode_ratio = "episode_ratio" in loss_takes
        self.needs_episode_correction = config.correction in ("sequence", "geometric")
        self.needs_entropy_gradient = bool(config.entropy_coef or "entropy" in loss_takes)
        has_other_terms = config.kl_loss_coef or config.entropy_coef or config.teacher
        self.skips_zero_advantage = self._loss.is_built_in and not has_other_terms

    def __reduce__(self) -> tuple[type[Algorithm], tuple[AlgorithmConfig, int]]:
        """Pickle only the settings. Another process finds the user's functions by itself."""
        return Algorithm, (self.config, self._token_limit)

    def build_batch(self, groups: Sequence[Group]) -> Batch:
        """Divide the groups among the step's updates, and give each token its signal and its weight.

        A masked episode is left out, but it counts in its group's baseline and in its update's denominator.
        """
        if not self.config.compares_episodes:
            groups = _with_spoiled_groups_lowest(groups)
        update_count = min(self.config.updates_per_step, len(groups))
        group_bounds = [update * len(groups) // update_count for update in range(update_count + 1)]

        episodes: list[Episode] = []
        updates: list[range] = []
        signals = [np.empty(0)]
        weights = [np.empty(0)]
        for start, stop in pairwise(group_bounds):
            estimated = [pair for group in groups[start:stop] for pair in self._estimate(group.usable)]
            update_tokens = sum(len(signal) for _, signal in estimated)
            first_episode = len(episodes)
            for episode, signal in estimated:
                if self.config.mask_truncated and episode.truncated:
                    continue
                denominator = {
                    "token": update_tokens,
                    "episode": len(estimated) * len(signal),
                    "constant": len(estimated) * self._token_limit,
                }[self.config.aggregation]
                episodes.append(episode)
                signals.append(signal)
                weights.append(np.full(len(signal), 1 / denominator))
            updates.append(range(first_episode, len(episodes)))
        return Batch(episodes, updates, np.concatenate(signals), np.concatenate(weights))

    def advantages(self, batch: Batch, kl: Floats | None, values: Floats | None) -> tuple[Floats, Floats]:
        """Each token's advantage, and its return: what a critic's value should have been."""
        config = self.config
        advantages = batch.signal.copy()
        values = np.zeros_like(advantages) if values is None else values
        if kl is not None:
            advantages -= config.kl_reward_coef * kl
        if config.estimator in RETURN_ESTIMATORS:
            for span in batch.spans:
                advantages[span] = estimators.gae(advantages[span], values[span], config.gamma, config.gae_lambda)
        returns = advantages + values

        whitens = config.estimator in WHITENED_BY_DEFAULT if config.whiten is None else config.whiten
        return estimators.whitened(advantages) if whitens else advantages, returns

    def loss(self, logprobs: Tensor, entropy: Tensor, inputs: LossInputs) -> tuple[Tensor, Diagnostics]:
        """Each token's whole loss: the chosen one, corrected for the sampler, with the KL and entropy terms."""
        config = self.config
        diagnostics = {"entropy": entropy}
        advantages = inputs.advantages
        if inputs.teacher_logprobs is not None:
            diagnostics["teacher_kl"] = inputs.old_logprobs - inputs.teacher_logprobs
            advantages = advantages - config.distill_coef * diagnostics["teacher_kl"]

        ratio = losses.ratio_of(logprobs - inputs.old_logprobs)
        episode_ratio = ratio
        if inputs.episode_log_ratio is not None and inputs.episode_tokens is not None:
            # The episode's value with the token's own gradient. Summed over the episode, that is the mean's gradient.
            mean_log_ratio = inputs.episode_log_ratio / inputs.episode_tokens
            episode_ratio = losses.ratio_of(mean_log_ratio + (logprobs - logprobs.detach()))

        with self._loss.blamed():
            token_losses = self._loss(
                **vars(inputs) | {"advantages": advantages},
                logprobs=logprobs,
                entropy=entropy,
                ratio=ratio,
                episode_ratio=episode_ratio,
                clip_ratio=config.clip_ratio,
                dual_clip=config.dual_clip,
            )
            has_shape = torch.is_tensor(token_losses) and token_losses.shape == logprobs.shape
            if not (has_shape and token_losses.requires_grad):
                raise ValueError("it must return a tensor with a gradient, and an entry for each token")
        if self._loss.is_built_in:
            clipped_ratio = episode_ratio if self.needs_episode_ratio else ratio
            diagnostics["pg_clipfrac"] = self._is_clipped(clipped_ratio, advantages)

        if inputs.sampler_logprobs is not None:
            sampler_gap = inputs.old_logprobs - inputs.sampler_logprobs
            diagnostics["train_rollout_logprob_abs_diff"] = sampler_gap.abs()
            if config.correction != "off":
                weights, diagnostics["tis_clipfrac"] = self._correction(sampler_gap, inputs)
                token_losses = token_losses * weights
        if inputs.reference_logprobs is not None:
            diagnostics["kl"] = losses.kl(logprobs, inputs.reference_logprobs, config.kl_estimator or "k3")
            token_losses = token_losses + config.kl_loss_coef * diagnostics["kl"]
        return token_losses - config.entropy_coef * entropy, diagnostics

    def _estimate(self, episodes: list[Episode]) -> list[tuple[Episode, Floats]]:
        """One group's episodes, each with the estimator's result for each of its tokens."""
        with self._estimator.blamed():
            results = list(self._estimator(rewards=[episode.reward for episode in episodes], episodes=episodes))
            if len(results) != len(episodes):
                raise ValueError(f"it returned {len(results)} results for {len(episodes)} episodes")
            pairs = zip(episodes, results, strict=True)
            return [(episode, _for_each_token(result, episode)) for episode, result in pairs]

    def _is_clipped(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        low, high = self.config.clip_ratio
        if self.config.loss == "cispo":
            return (ratio < low) | (ratio > high)
        dual_clip = self.config.dual_clip or torch.inf
        return ((advantages > 0) & (ratio > high)) | ((advantages < 0) & ((ratio < low) | (ratio > dual_clip)))

    def _correction(self, sampler_gap: Tensor, inputs: LossInputs) -> tuple[Tensor, Tensor]:
        config = self.config
        log_weight = sampler_gap
        if inputs.episode_log_correction is not None and inputs.episode_tokens is not None:
            log_weight = inputs.episode_log_correction
            if config.correction == "geometric":
                log_weight = log_weight / inputs.episode_tokens
        return losses.correction(log_weight, config.correction_mode, config.correction_bounds)


def _with_spoiled_groups_lowest(groups: Sequence[Group]) -> list[Group]:
    """The groups, where those with only spoiled episodes have at most the batch's lowest reward.

    Such a group has 0, which among negative rewards is the best, unless episodes are compared only within groups.
    """
    scored = (episode for group in groups for episode in group.usable if not episode.spoiled)
    lowest = min((episode.reward or 0.0 for episode in scored), default=0.0)

    def lowered(group: Group) -> Group:
        episodes = [dataclasses.replace(episode, reward=min(episode.reward or 0.0, lowest)) for episode in group.usable]
        return dataclasses.replace(group, episodes=episodes)

    return [lowered(group) if all(episode.spoiled for episode in group.usable) else group for group in groups]


def _for_each_token(result: Any, episode: Episode) -> Floats:
    values = np.asarray(result, np.float64)
    if values.shape not in ((), (episode.action_tokens,)) or not np.isfinite(values).all():
        raise ValueError(f"an episode needs one finite number, or one for each sampled token, not {result!r:.80}")
    return np.broadcast_to(values, episode.action_tokens)
