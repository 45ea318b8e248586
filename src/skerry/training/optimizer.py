"""AdamW on the fp32 weights, with clipping and a schedule."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from skerry.config import Config, OptimizerConfig
from skerry.training.adam_8bit import LEAST_ELEMENTS, Adam8bit
from skerry.training.distributed.ranks import Ranks, local, placed_like
from skerry.training.trainer_state import Encoded, Entry

NORM_PIECE = {"cpu": 2**18, "cuda": 2**26}  # elements whose squares are added up in fp32


class LearningRates(NamedTuple):
    """The rates of one step."""

    policy: float | None  # None while the critic warms up: the policy then does not train
    critic: float = 0.0


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate of every update in `step`, counted from 1. No step is wasted on a rate of 0."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = min(1, (step - 1 - config.warmup_steps) / max(1, steps - config.warmup_steps))
    left = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[config.schedule]
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * left)


def learning_rates(config: Config, step: int, steps: int) -> LearningRates:
    """The rates of the policy and the critic. The policy's schedule begins after the critic's warm-up."""
    warmup = config.critic.warmup_steps
    policy = learning_rate(config.optimizer, step - warmup, steps - warmup) if step > warmup else None
    critic = learning_rate(config.optimizer.model_copy(update={"lr": config.critic.lr}), step, steps)
    return LearningRates(policy, critic)


def is_held_in_8_bits(parameter: Tensor, config: OptimizerConfig) -> bool:
    """Whether a trained parameter's moments are."""
    return config.state == "8bit" and parameter.ndim >= 2 and parameter.numel() >= LEAST_ELEMENTS


class Optimizer:
    """AdamW on this rank's shard of each of a model's trained parameters."""

    def __init__(self, model: nn.Module, config: OptimizerConfig, ranks: Ranks) -> None:
        self._max_grad_norm = config.max_grad_norm
        self._ranks = ranks
        self._parameters = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
        self.shards = {name: local(parameter) for name, parameter in self._parameters.items()}
        self._in_8_bits = {
            name: Adam8bit(shard, config, config.weight_decay)
            for name, shard in self.shards.items()
            if is_held_in_8_bits(self._parameters[name], config)
        }
        in_fp32 = [shard for name, shard in self.shards.items() if name not in self._in_8_bits]
        groups = [
            {"params": [shard for shard in in_fp32 if shard.ndim >= 2], "weight_decay": config.weight_decay},
            {"params": [shard for shard in in_fp32 if shard.ndim < 2], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, betas=(config.betas[0], config.betas[1]), eps=config.eps, fused=True)

        # The gradient and the moments are blocks for good. Made piecemeal during a backward pass, they would cut the
        # free memory into scraps.
        shards = list(self.shards.values())
        sizes = [shard.numel() for shard in shards]
        self._gradient = shards[0].new_zeros(sum(sizes))
        self._is_gradient_spent = False
        for parameter, shard, piece in zip(self._parameters.values(), shards, self._gradient.split(sizes), strict=True):
            shard.grad = piece.view_as(shard)
            parameter.grad = placed_like(shard.grad, parameter)

        sizes = [shard.numel() for shard in in_fp32]
        moments = self._gradient.new_zeros(2, sum(sizes))
        for shard, piece in zip(in_fp32, moments.split(sizes, dim=1) if sizes else (), strict=True):
            exp_avg, exp_avg_sq = (row.view_as(shard) for row in piece)
            self._adam.state[shard] = {"step": moments.new_zeros(()), "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Around backward passes. The gradient starts from zero after a `step`, and after passes that failed."""
        if self._is_gradient_spent:
            self._gradient.zero_()
        self._is_gradient_spent = True
        yield
        self._is_gradient_spent = False

    def step(self, lr: float) -> float:
        """Apply the accumulated gradient unless it is not finite. Returns its norm before clipping."""
        self._is_gradient_spent = True
        norm = self._gradient_norm()
        if math.isfinite(norm):
            if norm > self._max_grad_norm:
                self._gradient *= self._max_grad_norm / (norm + 1e-6)
            for group in self._adam.param_groups:
                group["lr"] = lr
            self._adam.step()
            for adam in self._in_8_bits.values():
                adam.step(lr)
        return norm

    def state(self) -> dict[str, Entry]:
        """Adam's tensors by "parameter/moment". That depends neither on the ranks nor on how the moments are held."""
        state: dict[str, Entry] = {}
        for name, parameter in self._parameters.items():
            if adam := self._in_8_bits.get(name):
                state[f"{name}/step"] = adam.steps
                for key, moment in adam.moments.items():
                    state[f"{name}/{key}"] = Encoded(parameter.detach(), moment.read, moment.write)
            else:
                for key, tensor in self._adam.state[self.shards[name]].items():
                    state[f"{name}/{key}"] = tensor if key == "step" else placed_like(tensor, parameter)
        return state

    def _gradient_norm(self) -> float:
        # By dot products, because a CPU adds those up far more exactly than a norm of this length.
        pieces = self._gradient.split(NORM_PIECE[self._gradient.device.type])
        squares = torch.stack([piece @ piece for piece in pieces]).double().sum()
        return math.sqrt(self._ranks.sum(squares, over="data").item())
