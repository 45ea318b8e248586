"""AdamW on the fp32 weights, with clipping and a schedule."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from skerry.config import Config, OptimizerConfig
from skerry.training.distributed.ranks import Ranks, local, placed_like

NORM_PIECE = {"cpu": 2**18, "cuda": 2**26}


class LearningRates(NamedTuple):
    """The rates of one step."""

    policy: float | None  # None while the critic warms up: the policy then does not train
    critic: float = 0.0


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate of every update in `step`, counted from 1. It has no state, and no step is wasted on a rate of 0."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = min(1, (step - 1 - config.warmup_steps) / max(1, steps - config.warmup_steps))
    left = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[config.schedule]
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * left)


def learning_rates(config: Config, step: int, steps: int) -> LearningRates:
    """The policy's rate, which is None while the critic warms up, and the critic's."""
    waits, critic = config.critic.warmup_steps, config.optimizer.model_copy(update={"lr": config.critic.lr})
    policy = learning_rate(config.optimizer, step - waits, steps - waits) if step > waits else None
    return LearningRates(policy, learning_rate(critic, step, steps))


class Optimizer:
    """It works on this rank's part of each parameter."""

    def __init__(self, model: nn.Module, config: OptimizerConfig, ranks: Ranks) -> None:
        self._max_grad_norm, self._ranks = config.max_grad_norm, ranks
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.parts = {name: local(parameter) for name, parameter in self._parameters.items()}
        parts = list(self.parts.values())
        groups = [
            {"params": [part for part in parts if part.ndim >= 2], "weight_decay": config.weight_decay},
            {"params": [part for part in parts if part.ndim < 2], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, betas=(config.betas[0], config.betas[1]), eps=config.eps, fused=True)
        # One block for good. Made piecemeal during a backward pass, these would cut the free memory into scraps.
        sizes = [part.numel() for part in parts]
        block = parts[0].new_zeros(3, sum(sizes))
        self._gradient = block[0]
        for parameter, part, piece in zip(self._parameters.values(), parts, block.split(sizes, dim=1), strict=True):
            part.grad, first, second = (row.view_as(part) for row in piece)
            parameter.grad = placed_like(part.grad, parameter)
            self._adam.state[part] = {"step": block.new_zeros(()), "exp_avg": first, "exp_avg_sq": second}

    def discard(self) -> None:
        """Set the accumulated gradient to zero."""
        self._gradient.zero_()

    def update(self, lr: float) -> float:
        """Apply the accumulated gradient unless it is not finite. Returns its norm before clipping."""
        # A product, because a CPU adds it up far more exactly than a norm of this length.
        squares = torch.stack([piece @ piece for piece in self._gradient.split(NORM_PIECE[self._gradient.device.type])])
        norm = math.sqrt(self._ranks.sum(squares.double().sum(), over="data").item())
        if math.isfinite(norm):
            if norm > self._max_grad_norm:
                self._gradient *= self._max_grad_norm / (norm + 1e-6)
            for group in self._adam.param_groups:
                group["lr"] = lr
            self._adam.step()
        return norm

    def state(self) -> dict[str, Tensor]:
        """Keyed by "parameter/moment", so that it depends neither on the parameters' groups nor on the ranks."""
        state: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            for key, tensor in self._adam.state[self.parts[name]].items():
                state[f"{name}/{key}"] = tensor if key == "step" else placed_like(tensor, parameter)
        return state
