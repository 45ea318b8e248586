"""One training step: pack, score, take the loss, update."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from skerry.algorithms.advantages import Batch
from skerry.algorithms.losses import policy_loss
from skerry.config import AlgorithmConfig, OptimizerConfig, TrainerConfig
from skerry.models.loading import ModelSpec, save_model
from skerry.models.policy import Policy
from skerry.training.optimizer import Optimizer
from skerry.training.packing import MicroBatch, pack

OPTIMIZER_FILE = "optimizer.safetensors"


class Trainer:
    def __init__(
        self,
        spec: ModelSpec,
        config: TrainerConfig,
        algorithm: AlgorithmConfig,
        optimizer: OptimizerConfig,
        temperature: float,
        checkpoint: Path | None = None,
    ) -> None:
        self._budget, self._algorithm, self._temperature = config.micro_batch_tokens, algorithm, temperature
        self.policy = Policy(dataclasses.replace(spec, name=str(checkpoint)) if checkpoint else spec)
        # A micro-batch touches few of its rows, so a dense gradient would be nearly all zeros.
        self.policy.model.get_input_embeddings().sparse = True
        if config.activation_checkpointing:
            self.policy.checkpoint_activations()
        self._reference = Policy(spec).requires_grad_(False) if algorithm.kl_loss_coef else None
        self._optimizer = Optimizer(self.policy.model, optimizer)
        if checkpoint:
            self._optimizer.restore(load_file(checkpoint / OPTIMIZER_FILE))
        self._between_steps = True

    def step(self, batch: Batch, lr: float, check: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """Train, and report sums and counts. `check` may raise, to give up while the weights are still unchanged."""
        updates = [update for episodes in batch if (update := pack(episodes, self.policy, self._budget))]
        everything = list(itertools.chain(*updates))
        for micro in everything[len(updates[0]) :] if updates else ():
            micro.terms.old_logprobs = self._score(self.policy, micro, check)
        for micro in everything if self._reference else ():
            micro.terms.reference_logprobs = self._score(self._reference, micro, check)
        sums: Counter[str] = Counter()
        losses, norms = [], []
        for update in updates:
            loss, update_sums = self.accumulate(update, check if self._between_steps else lambda: None)
            self._between_steps = False
            if math.isfinite(norm := self._optimizer.update(lr)):
                sums.update(update_sums)
                losses.append(loss)
                norms.append(norm)
        self._between_steps = True
        return {
            "lr": lr,
            "losses": losses,
            "grad_norms": norms,
            "skipped_updates": len(updates) - len(norms),
            "token_sums": dict(sums),
            "packed_tokens": sum(int(micro.packed.forest.offsets[-1]) for micro in everything),
            "unpacked_tokens": sum(len(ids) for micro in everything for ids in micro.packed.forest.sequences),
        }

    def accumulate(self, update: list[MicroBatch], check: Callable[[], None]) -> tuple[float, dict[str, float]]:
        """Leave one update's gradient on the parameters. Returns its loss, and its diagnostics summed over tokens."""
        self._optimizer.discard()
        total, sums = 0.0, dict[str, float]()
        for micro in update:
            check()
            logprobs, entropy = self.policy(micro.packed, self._temperature)
            loss, diagnostics = policy_loss(logprobs, micro.terms, self._algorithm)
            loss.backward()
            total += loss.item()
            for name, values in (diagnostics | {"entropy": entropy, "tokens": torch.ones_like(entropy)}).items():
                sums[name] = sums.get(name, 0.0) + values.detach().sum(dtype=torch.float64).item()
        return total, sums

    def weights(self) -> list[tuple[str, Tensor]]:
        return list(self.policy.weights())

    def is_between_steps(self) -> bool:
        """False if a step failed after it had begun to change the weights."""
        return self._between_steps

    def export(self, folder: Path, tokenizer: Any, template_kwargs: dict[str, Any], precision: str) -> None:
        save_model(self.policy.model, tokenizer, folder, template_kwargs, precision, self.policy.processor)

    def save(self, folder: Path, tokenizer: Any, template_kwargs: dict[str, Any]) -> None:
        self.export(folder, tokenizer, template_kwargs, "fp32")
        save_file(self._optimizer.state(), folder / OPTIMIZER_FILE)

    @torch.no_grad()
    def _score(self, policy: Any, micro: MicroBatch, check: Callable[[], None]) -> Tensor:
        check()
        return policy(micro.packed, self._temperature).logprobs
