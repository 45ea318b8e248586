"""One training step, made of the trainer's three calls.

The step keeps a column for each thing that is known of the batch's tokens. It packs the episodes once, and sends each
rank only its own micro-batches, with their rows of the columns.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from skerry.algorithms import losses
from skerry.algorithms.algorithm import Algorithm
from skerry.algorithms.batch import Batch
from skerry.algorithms.estimators import Floats
from skerry.storage.reports import CriticReport, StepReport, UpdateReport
from skerry.training.client import TrainerClient
from skerry.training.episode_sums import EpisodeSums
from skerry.training.micro_batches import Columns, MicroBatch, ModelName, PackingRules, Scores, TrainedModel
from skerry.training.optimizer import LearningRates
from skerry.training.packing import Pack, Packing, pack, token_counts


async def train_step(trainer: TrainerClient, algorithm: Algorithm, batch: Batch, rates: LearningRates) -> StepReport:
    """Train the critic, if there is one, and then the policy."""
    step = _Step(trainer, batch)
    columns, kl = await step.score_before_training(algorithm)
    values = _fp64(await step.scores("critic")) if trainer.has("critic") else None
    advantages, returns = await trainer.prepare(algorithm.advantages, batch, kl, values)

    critic_report = None
    if values is not None:
        critic_report = await step.train_critic(algorithm, values, returns, rates.critic)
    report = await step.train_policy(algorithm, columns, advantages, rates.policy)
    await trainer.end_step()
    report.critic = critic_report
    return report


async def token_logprobs(trainer: TrainerClient, batch: Batch) -> Scores:
    """The policy's log-prob of each of the batch's tokens."""
    return await _Step(trainer, batch).scores("policy")


class _Step:
    """The passes over one batch."""

    def __init__(self, trainer: TrainerClient, batch: Batch) -> None:
        self._trainer = trainer
        self._batch = batch
        self._packings: dict[tuple[PackingRules, tuple[int, ...]], Packing] = {}

    async def scores(self, model: ModelName) -> Scores:
        """A model's score for every token. It is packed as for training, so that equal weights give equal bits."""
        return await self._forward(model, await self._pack(model, self._batch.updates))

    async def score_before_training(self, algorithm: Algorithm) -> tuple[dict[str, Scores], Floats | None]:
        """The columns of log-probs that no update changes, and each token's KL penalty if the reward has one."""
        columns = {}
        if (sampler_logprobs := self._batch.sampler_logprobs()) is not None:
            columns["sampler_logprobs"] = _fp32(sampler_logprobs)
        if self._trainer.has("teacher"):
            columns["teacher_logprobs"] = await self.scores("teacher")
        if self._trainer.has("reference"):
            columns["reference_logprobs"] = await self.scores("reference")
        if not algorithm.config.kl_reward_coef:
            return columns, None

        columns["old_logprobs"] = await self.scores("policy")
        old, reference = (torch.from_numpy(columns[name]) for name in ("old_logprobs", "reference_logprobs"))
        kl = losses.kl(old, reference, algorithm.config.kl_estimator or "k1")
        return columns, _fp64(kl.numpy())

    async def train_critic(self, algorithm: Algorithm, values: Floats, returns: Floats, lr: float) -> CriticReport:
        columns = {"old_values": _fp32(values), "returns": _fp32(returns), "weights": _fp32(self._batch.weights)}
        updates = await self._pack("critic", self._batch.updates)
        tally = _Tally()
        for update in updates * algorithm.config.epochs_per_step:
            await self._optimize("critic", update, lambda pack: _rows(columns, pack), lr, tally)

        report = CriticReport(**msgspec.structs.asdict(tally.report(lr)))
        if len(returns) and returns.min() < returns.max():
            report.explained_variance = float(1 - np.var(returns - values) / np.var(returns))
        return report

    async def train_policy(
        self, algorithm: Algorithm, scores: dict[str, Scores], advantages: Floats, lr: float | None
    ) -> StepReport:
        """With no `lr`, the policy waits for the critic, and nothing is computed."""
        batch = self._batch

        def has_gradient(episode: int) -> bool:
            return not algorithm.skips_zero_advantage or bool(advantages[batch.spans[episode]].any())

        trained_episodes = [] if lr is None else [filter(has_gradient, update) for update in batch.updates]
        updates = await self._pack("policy", trained_episodes)

        columns = scores | {"advantages": _fp32(advantages), "weights": _fp32(batch.weights)}
        # The first update's old log-probs come from its own forward pass, which spares one.
        old_logprobs = columns.pop("old_logprobs", None)
        if old_logprobs is None:
            old_logprobs = await self._forward("policy", updates[1:])

        tally = _Tally()
        for number, update in enumerate(updates * algorithm.config.epochs_per_step):
            if number == 0:
                logprobs = await self._update_policy(algorithm, update, columns, lr or 0.0, tally)
                tokens = np.concatenate([pack.batch_tokens for own in update for pack in own])
                old_logprobs[tokens] = logprobs[tokens]
                columns["old_logprobs"] = old_logprobs
            else:
                await self._update_policy(algorithm, update, columns, lr or 0.0, tally)

        packed_tokens, unpacked_tokens = token_counts(updates)
        report = msgspec.structs.asdict(tally.report(lr or 0.0))
        return StepReport(**report, packed_tokens=packed_tokens, unpacked_tokens=unpacked_tokens)

    async def _update_policy(
        self, algorithm: Algorithm, update: Packing, columns: Columns, lr: float, tally: _Tally
    ) -> Scores:
        if not (algorithm.needs_episode_ratio or algorithm.needs_episode_correction):
            return await self._optimize("policy", update, lambda pack: _rows(columns, pack), lr, tally)

        sums = EpisodeSums(self._batch)
        # In the first update every ratio is 1, so only the correction needs a sum.
        if algorithm.needs_episode_correction or "old_logprobs" in columns:
            spanning = sums.find_split_episodes(update)
            logprobs = await self._forward("policy", [spanning])
            sums.add_up(logprobs, columns.get("old_logprobs", logprobs), columns["sampler_logprobs"])
        return await self._optimize("policy", update, lambda pack: _rows(columns, pack) | sums.columns(pack), lr, tally)

    async def _optimize(
        self, model: TrainedModel, update: Packing, columns_of: Callable[[Pack], Columns], lr: float, tally: _Tally
    ) -> Scores:
        """One optimizer update. Returns the scores that the model gave before it."""

        def micro_batch(pack: Pack) -> MicroBatch:
            is_filler = not len(pack.batch_tokens)
            return MicroBatch(pack.packed, None if is_filler else columns_of(pack))

        results = await self._trainer.forward_backward(model, [[micro_batch(pack) for pack in own] for own in update])
        grad_norm = await self._trainer.optim_step(model, lr)
        tally.add([result.sums for result in results], grad_norm)
        return self._column(update, [result.scores for result in results])

    async def _forward(self, model: ModelName, updates: Sequence[Packing]) -> Scores:
        """A column of the model's scores, with 0 for the tokens that are in none of `updates`."""
        by_rank = [[pack for own in ranks_own for pack in own] for ranks_own in zip(*updates, strict=True)]
        if not any(by_rank):
            return self._column([], [])
        scores = await self._trainer.forward(model, [[pack.packed for pack in own] for own in by_rank])
        return self._column(by_rank, scores)

    async def _pack(self, model: ModelName, updates: Iterable[Iterable[int]]) -> list[Packing]:
        """The micro-batches of each update that has episodes. Models with the same rules get the same ones."""
        rules = self._trainer.info.packing[model]
        packings = []
        for episodes in map(tuple, updates):
            if (rules, episodes) not in self._packings:
                budget = self._trainer.micro_batch_tokens
                self._packings[rules, episodes] = await self._trainer.prepare(
                    pack, self._batch, episodes, rules, budget
                )
            packings.append(self._packings[rules, episodes])
        return [packing for packing in packings if packing]

    def _column(self, packing: Packing, scores: Sequence[Sequence[Scores]]) -> Scores:
        """Each rank's scores, at their tokens' places in the batch."""
        column = np.zeros(self._batch.token_count, np.float32)
        for packs, rank_scores in zip(packing, scores, strict=True):
            for (_, tokens), pack_scores in zip(packs, rank_scores, strict=True):
                column[tokens] = pack_scores[: len(tokens)]
        return column


class _Tally:
    """Adds up one model's updates in a step."""

    def __init__(self) -> None:
        self._losses: list[float] = []
        self._grad_norms: list[float] = []
        self._skipped = 0
        self._token_sums: Counter[str] = Counter()

    def add(self, sums_by_rank: list[dict[str, float]], grad_norm: float) -> None:
        if not math.isfinite(grad_norm):
            self._skipped += 1
            return
        sums: Counter[str] = Counter()
        for rank_sums in sums_by_rank:
            sums.update(rank_sums)
        self._losses.append(sums.pop("loss"))
        self._grad_norms.append(grad_norm)
        self._token_sums.update(sums)

    def report(self, lr: float) -> UpdateReport:
        return UpdateReport(
            lr=lr,
            losses=self._losses,
            grad_norms=self._grad_norms,
            skipped_updates=self._skipped,
            token_sums=dict(self._token_sums),
        )


def _rows(columns: Columns, pack: Pack) -> dict[str, NDArray[Any]]:
    return {name: column[pack.batch_tokens] for name, column in columns.items()}


def _fp32(values: Floats) -> Scores:
    return values.astype(np.float32)


def _fp64(scores: Scores) -> Floats:
    return scores.astype(np.float64)
