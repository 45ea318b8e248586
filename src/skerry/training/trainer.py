"""The trainer on one rank. It computes on packed sequences, and knows nothing of episodes.

It has three calls: `forward` scores tokens, `forward_backward` adds to a gradient, and `optim_step` applies that.
step.py makes a training step of them. With several ranks, all are called together, with equally many micro-batches.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skerry.algorithms.algorithm import Algorithm
from skerry.attention import shared_prefix
from skerry.config import OptimizerConfig, TrainerConfig
from skerry.errors import if_out_of_memory
from skerry.models.policy import Packed, Policy
from skerry.training import manifest, trainer_state
from skerry.training.chat_files import ChatFiles
from skerry.training.distributed.ranks import ALONE, Ranks
from skerry.training.export import export_adapter
from skerry.training.micro_batches import BackwardResult, MicroBatch, ModelName, Scores, TrainedModel, TrainerInfo
from skerry.training.models import Models, Specs
from skerry.training.objectives import CriticObjective, Objective, PolicyObjective
from skerry.training.optimizer import Optimizer
from skerry.training.resumable_state import ResumableState
from skerry.training.transport import StopCheck
from skerry.workers import allocator

OUT_OF_MEMORY_ADVICE = (
    "Lower trainer.micro_batch_tokens, or set trainer.activation_checkpointing = true. See `skerry plan`."
)


class Trainer:
    """The models and their optimizers, as new or as `checkpoint` has them.

    `check_stop` raises if the run is to stop. A call with `may_stop` asks it before each micro-batch.
    """

    @if_out_of_memory("Loading the model", "Set lora.rank, or see `skerry plan` for other ways to make it fit.")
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
        self.models = Models(specs, config, algorithm.needs_reference, checkpoint, ranks)
        self.policy = self.models.policy
        self.ranks = ranks
        self._temperature = temperature
        self._check_stop = check_stop
        self._attached: list[Any] = []

        self.optimizers: dict[TrainedModel, Optimizer] = {"policy": Optimizer(self.policy.model, optimizer, ranks)}
        self._objectives: dict[ModelName, Objective] = {"policy": PolicyObjective(self.policy, algorithm, temperature)}
        if self.models.critic:
            self.optimizers["critic"] = Optimizer(self.models.critic, optimizer, ranks)
            self._objectives["critic"] = CriticObjective(self.models.critic, value_clip)

        self.state = ResumableState(self.models, self.optimizers)
        if checkpoint:
            self.state.restore(checkpoint, ranks)

    def describe(self) -> TrainerInfo:
        bodies = self.models.bodies()
        return TrainerInfo(
            packing={name: self.models.packing_rules(body) for name, body in bodies.items()},
            kernels={name: body.kernel_report for name, body in bodies.items()},
        )

    # The three calls

    @if_out_of_memory("The trainer", OUT_OF_MEMORY_ADVICE)
    @torch.no_grad()
    def forward(self, model: ModelName, micro_batches: Sequence[Packed], may_stop: bool = False) -> list[Scores]:
        """The log-prob of each target token under a model, or its value under the critic."""
        if model in self._objectives:
            return self._score(self._objectives[model].scores, micro_batches, may_stop)
        with self.models.frozen(model) as frozen:
            return self._score(lambda packed: frozen(packed, self._temperature).logprobs, micro_batches, may_stop)

    @if_out_of_memory("The trainer", OUT_OF_MEMORY_ADVICE)
    def forward_backward(
        self, model: TrainedModel, micro_batches: Sequence[MicroBatch], may_stop: bool = False
    ) -> BackwardResult:
        """Add the gradient of the loss, a sum that the column `weights` weighs, to the model's gradient."""
        objective = self._objectives[model]
        scores = []
        # These stay tensors until the end, so that a GPU is never waited for.
        sums: defaultdict[str, Tensor | int] = defaultdict(int)
        with self.optimizers[model].accumulating():
            for index in self._in_turn([micro_batch.packed for micro_batch in micro_batches], may_stop):
                micro_batch = micro_batches[index]
                if micro_batch.columns is None:
                    filler_scores = objective.scores(micro_batch.packed)
                    (filler_scores * 0).sum().backward()
                    scores.append(filler_scores.detach())
                    continue

                columns = {name: self.policy.tensor(column) for name, column in micro_batch.columns.items()}
                evaluation = objective.evaluate(micro_batch.packed, columns)
                loss = (evaluation.losses * columns["weights"]).sum()
                loss.backward()

                scores.append(evaluation.scores.detach())
                for name, values in (evaluation.diagnostics | {"loss": loss}).items():
                    sums[name] += values.detach().double().sum()
                sums["tokens"] += len(evaluation.losses)
        return BackwardResult(_to_arrays(scores), {name: float(total) for name, total in sums.items()})

    @if_out_of_memory("The trainer", OUT_OF_MEMORY_ADVICE)
    def optim_step(self, model: TrainedModel, lr: float) -> float:
        """Apply the model's gradient, unless it is not finite. Returns its norm before clipping."""
        return self.optimizers[model].step(lr)

    # Files

    def save(self, folder: Path, chat_files: ChatFiles | None) -> None:
        """Write this rank's part of a checkpoint."""
        allocator.trim()
        self.save_policy(folder, chat_files)
        if self.ranks.is_first:
            manifest.seal(folder, [*folder.glob("model*.safetensors")])
        trainer_state.save(self.state.tensors(), folder, self.ranks)

    def save_policy(self, folder: Path, chat_files: ChatFiles | None = None) -> None:
        self.models.save(folder, chat_files)

    def export_adapter(self, folder: Path, chat_files: ChatFiles) -> None:
        export_adapter(self.policy.trainable, folder, chat_files, self.ranks)

    def export(self, folder: Path, chat_files: ChatFiles | None, precision: str) -> None:
        self.models.export(folder, chat_files, precision)

    # Objects that live beside the policy: see `TrainerClient.attach`

    def attach(self, factory: Callable[[Policy, Ranks], object]) -> int:
        self._attached.append(factory(self.policy, self.ranks))
        return len(self._attached) - 1

    def call_attached(self, key: int, method: Callable[[Any], Any]) -> Any:
        return method(self._attached[key])

    def detach(self, key: int) -> None:
        self._attached[key] = None

    def release_memory(self) -> None:
        """Give back the GPU memory that torch has cached, since an engine in another process may share the GPU."""
        torch.cuda.empty_cache()

    def _score(
        self, score: Callable[[Packed], Tensor], micro_batches: Sequence[Packed], may_stop: bool
    ) -> list[Scores]:
        return _to_arrays([score(micro_batches[index]) for index in self._in_turn(micro_batches, may_stop)])

    def _in_turn(self, micro_batches: Sequence[Packed], may_stop: bool) -> Iterator[int]:
        """Each micro-batch's index. A shared prefix is closed after the last micro-batch that has it."""
        for index, packed in enumerate(micro_batches):
            if may_stop:
                self._check_stop()
            yield index
            is_last = index + 1 == len(micro_batches)
            still_needed = set() if is_last else set(shared_prefix.lineage(micro_batches[index + 1].prefix))
            for prefix in shared_prefix.lineage(packed.prefix):
                if prefix not in still_needed:
                    prefix.close()


def _to_arrays(scores: list[Tensor]) -> list[Scores]:
    return [np.asarray(tensor.float().cpu()) for tensor in scores]
