"""One training step: score, estimate, pack, take the loss, update."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skerry.algorithms import losses
from skerry.algorithms.algorithm import Algorithm
from skerry.algorithms.batch import Batch
from skerry.algorithms.estimators import Floats
from skerry.config import OptimizerConfig, TrainerConfig
from skerry.errors import UsageError, if_out_of_memory
from skerry.kernels.report import KernelReport
from skerry.models.policy import Packed, Policy, Scores
from skerry.models.routers import routers
from skerry.training import manifest, trainer_state
from skerry.training.distributed.ranks import ALONE, Ranks
from skerry.training.export import Chat
from skerry.training.models import Models, Specs
from skerry.training.objectives import CriticObjective, Objective, PolicyObjective, Update
from skerry.training.optimizer import Optimizer
from skerry.training.packing import in_turn, pack, token_counts
from skerry.training.transport import StopCheck
from skerry.workers import allocator


class Trainer:
    @if_out_of_memory("Loading the model", "Set lora.rank, or share it out by trainer.processes or trainer.offload.")
    def __init__(
        self,
        specs: Specs,
        config: TrainerConfig,
        algorithm: Algorithm,
        optimizer: OptimizerConfig,
        temperature: float,
        value_clip: float,
        checkpoint: Path | None = None,
        ranks: Ranks = ALONE,
        check_stop: StopCheck = lambda: None,
    ) -> None:
        self._budget, self._algorithm, self._ranks = config.micro_batch_tokens, algorithm, ranks
        self._temperature, self._value_clip = temperature, value_clip
        self.models = Models(specs, config, algorithm.needs_reference, checkpoint, ranks)
        self.policy, self._critic = self.models.policy, self.models.critic
        self._optimizer = Optimizer(self.policy.model, optimizer, ranks)
        self._critic_optimizer = Optimizer(self._critic, optimizer, ranks) if self._critic else None
        self._attached: list[Any] = []
        if checkpoint:
            self._restore(checkpoint)
        self._between_steps = True
        self._check = check_stop

    @if_out_of_memory(
        "The trainer", "Lower trainer.micro_batch_tokens, or set trainer.activation_checkpointing = true."
    )
    def step(self, batch: Batch, lr: float | None, critic_lr: float = 0.0) -> dict[str, Any]:
        """Train, and report sums and counts. With no `lr`, only the critic learns.

        `check` may raise, to give up while the weights are still unchanged.
        """
        weights = self._column(batch.weights)
        columns, kl = self._score_ahead(batch)
        values = self._scores(batch, self._critic.body, self._critic) if self._critic else None
        advantages, returns = self._algorithm.advantages(batch, _floats(kl), _floats(values))
        report: dict[str, Any] = {}
        if self._critic and self._critic_optimizer and values is not None:
            updates = [self._pack(batch, update, self._critic.body) for update in batch.updates]
            critique = CriticObjective(self._critic, values, self._column(returns), self._value_clip)
            report["critic"] = self._descend(self._critic_optimizer, critique, updates, weights, critic_lr)
            if len(returns) and returns.min() < returns.max():
                report["critic"]["explained_variance"] = float(1 - np.var(returns - _floats(values)) / np.var(returns))
        skips = self._algorithm.skips_zero_advantage
        is_live = [lr is not None and (not skips or advantages[span].any()) for span in batch.spans]
        updates = [self._pack(batch, filter(is_live.__getitem__, u), self.policy) for u in batch.updates]
        if "old_logprobs" not in columns:
            columns["old_logprobs"] = self._fill(batch, [*filter(None, updates)][1:], self._logprobs(self.policy))
        objective = PolicyObjective(
            self._algorithm, batch, columns | {"advantages": self._column(advantages)}, self._score, self._ranks
        )
        report |= self._descend(self._optimizer, objective, updates, weights, lr or 0.0)
        self._between_steps = True
        if self._ranks.mesh:
            torch.cuda.empty_cache()  # an engine in another process may share the GPU
        return report | self._pooled(token_counts(micro for update in updates for micro in update))

    def logprob(self, batch: Batch) -> float:
        """Of all the batch's tokens, under the policy."""
        return self._scores(batch, self.policy, self._logprobs(self.policy)).double().sum().item()

    def kernel_report(self) -> KernelReport:
        return self.policy.kernel_report

    def attach(self, factory: Callable[[Policy, Ranks], object]) -> int:
        self._attached.append(factory(self.policy, self._ranks))
        return len(self._attached) - 1

    def call_attached(self, key: int, method: Callable[[Any], Any]) -> Any:
        return method(self._attached[key])

    def detach(self, key: int) -> None:
        self._attached[key] = None

    def is_between_steps(self) -> bool:
        """False if a step failed after it had begun to change the weights."""
        return self._between_steps

    def export(self, folder: Path, chat: Chat, precision: str) -> None:
        self.models.export(folder, chat, precision)

    def save_policy(self, folder: Path, chat: Chat | None = None) -> None:
        self.models.save(folder, chat)

    def save(self, folder: Path, chat: Chat) -> None:
        allocator.trim()
        self.save_policy(folder, chat)
        if not self._ranks.index:
            manifest.seal(folder, [*folder.glob("model*.safetensors")])
        trainer_state.save(self._state(), folder, self._ranks)

    def _restore(self, checkpoint: Path) -> None:
        """What the checkpoint's run did not train starts fresh: a router that was frozen, or a new critic."""
        state = self._state()
        stored = trainer_state.load(state, checkpoint, self._ranks)
        may_lack = [f"policy.{name}" for name in _routing(self.policy.model, self.policy)]
        if self._critic:
            may_lack += [f"critic.{name}" for name in _routing(self._critic, self._critic.body)]
        had_critic = any(key.startswith("critic.") for key in stored)
        for key in sorted(state.keys() - stored):
            if key.partition("/")[0] not in may_lack and (had_critic or not key.startswith("critic.")):
                raise UsageError(f"{checkpoint} holds no {key}. Resume with the model and the adapter that it had.")

    def _state(self) -> dict[str, Tensor]:
        """The state that the policy's own files lack. An adapter is small, and is read back from here."""
        policy = self._optimizer.state()
        if self.policy.adapter:
            policy |= _learned(self.policy.model, self.policy)
        state = {f"policy.{key}": tensor for key, tensor in policy.items()}
        if self._critic and self._critic_optimizer:
            critic = self._critic_optimizer.state() | _learned(self._critic, self._critic.body)
            state |= {f"critic.{key}": tensor for key, tensor in critic.items()}
        return state

    def _pack(self, batch: Batch, episodes: Iterable[int], model: Policy) -> Update:
        return pack(batch, episodes, model, self._budget, self._ranks)

    def _pooled(self, figures: dict[str, Any]) -> dict[str, Any]:
        total: Counter[str] = Counter()
        for each in self._ranks.gather(figures):
            total.update(each)
        return dict(total)

    def _score_ahead(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor | None]:
        """The log-probs that no update changes, and each token's KL penalty."""
        config, teacher, columns = self._algorithm.config, self.models.teacher, {}
        if sampled := [logprob for episode in batch.episodes for turn in episode.turns for logprob in turn.logprobs]:
            columns["sampler_logprobs"] = self._column(np.array(sampled))
        if teacher:
            columns["teacher_logprobs"] = self._scores(batch, teacher, self._logprobs(teacher))
        if self._algorithm.needs_reference:
            with self.models.reference() as reference:
                columns["reference_logprobs"] = self._scores(batch, reference, self._logprobs(reference))
        if not config.kl_reward_coef:
            return columns, None
        columns["old_logprobs"] = self._scores(batch, self.policy, self._logprobs(self.policy))
        return columns, losses.kl(columns["old_logprobs"], columns["reference_logprobs"], config.kl_estimator or "k1")

    def _descend(
        self, optimizer: Optimizer, objective: Objective, updates: Sequence[Update], weights: Tensor, lr: float
    ) -> dict[str, Any]:
        sums: Counter[str] = Counter()
        totals, norms, updates = [], [], [*filter(None, updates)] * self._algorithm.config.epochs_per_step
        for update in updates:
            optimizer.discard()
            objective.begin(update)
            parts: Counter[str] = Counter()
            for micro in in_turn(update):
                self._may_stop()
                if not len(micro.tokens):
                    (objective.output(micro.packed) * 0).sum().backward()
                    continue
                each, diagnostics = objective(micro)
                loss = (each * weights[micro.tokens]).sum()
                loss.backward()
                # These stay tensors until the update ends, so that a GPU is never waited for.
                figures: dict[str, Any] = {name: x.detach().double().sum() for name, x in diagnostics.items()}
                parts.update(figures | {"loss": loss.detach().double(), "tokens": len(each)})
            self._between_steps = False
            if math.isfinite(norm := optimizer.update(lr)):
                pooled = self._pooled({name: float(value) for name, value in parts.items()})
                totals.append(pooled.pop("loss"))
                sums.update(pooled)
                norms.append(norm)
        skipped = len(updates) - len(norms)
        return {"lr": lr, "losses": totals, "grad_norms": norms, "skipped_updates": skipped, "token_sums": dict(sums)}

    def _score(self, packed: Packed) -> Scores:
        scores = self.policy(packed, self._temperature)
        return scores if self._algorithm.needs_entropy_gradient else scores._replace(entropy=scores.entropy.detach())

    def _logprobs(self, model: Policy) -> Callable[[Packed], Tensor]:
        return lambda packed: model(packed, self._temperature).logprobs

    def _scores(self, batch: Batch, model: Policy, score: Callable[[Packed], Tensor]) -> Tensor:
        """A number for every token. It is packed as for training, so that equal weights give equal bits."""
        return self._fill(batch, [self._pack(batch, update, model) for update in batch.updates], score)

    @torch.no_grad()
    def _fill(self, batch: Batch, updates: Sequence[Update], score: Callable[[Packed], Tensor]) -> Tensor:
        column = self._column(np.zeros(len(batch.weights)))
        for micro in in_turn(micro for update in updates for micro in update):
            self._may_stop()
            column[micro.tokens] = score(micro.packed)[: len(micro.tokens)]
        return self._ranks.sum(column, "data")

    def _column(self, values: Floats) -> Tensor:
        return self.policy.tensor(values).float()

    def _may_stop(self) -> None:
        if self._between_steps:
            self._check()


def _routing(root: nn.Module, policy: Policy) -> set[str]:
    """The names in `root` of the parameters that are trained or not as `trainer.freeze_router` says."""
    inside = {parameter for router in routers(policy.model) for parameter in router.parameters()}
    names = {name for name, parameter in root.named_parameters() if parameter in inside}
    return {name for name in names if ".lora_" in name} if policy.adapter else names


def _learned(root: nn.Module, policy: Policy) -> dict[str, Tensor]:
    """The parameters that training may have changed. A router that is frozen now may have been trained before."""
    routing = _routing(root, policy)
    return {name: p.detach() for name, p in root.named_parameters() if p.requires_grad or name in routing}


def _floats(column: Tensor | None) -> Any:
    return None if column is None else column.double().cpu().numpy()
