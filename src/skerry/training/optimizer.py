"""AdamW on the fp32 weights, with clipping and a schedule."""

import math

import torch
from torch import Tensor, nn

from skerry.config import Config, OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate of every update in `step`, counted from 1. It has no state, and no step is wasted on a rate of 0."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = min(1, (step - 1 - config.warmup_steps) / max(1, steps - config.warmup_steps))
    left = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[config.schedule]
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * left)


def learning_rates(config: Config, step: int, steps: int) -> tuple[float | None, float]:
    """The policy's rate, which is None while the critic warms up, and the critic's."""
    waits, critic = config.critic.warmup_steps, config.optimizer.model_copy(update={"lr": config.critic.lr})
    policy = learning_rate(config.optimizer, step - waits, steps - waits) if step > waits else None
    return policy, learning_rate(critic, step, steps)


class Optimizer:
    def __init__(self, model: nn.Module, config: OptimizerConfig) -> None:
        self._max_grad_norm = config.max_grad_norm
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        parameters = list(self._parameters.values())
        groups = [
            {"params": [p for p in parameters if p.ndim >= 2], "weight_decay": config.weight_decay},
            {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, betas=(config.betas[0], config.betas[1]), eps=config.eps, fused=True)
        # One block for good. Made piecemeal during a backward pass, these would cut the free memory into scraps.
        sizes = [parameter.numel() for parameter in parameters]
        block = parameters[0].new_zeros(3, sum(sizes))
        self._gradient = block[0]
        for parameter, piece in zip(parameters, block.split(sizes, dim=1), strict=True):
            parameter.grad, first, second = (row.view_as(parameter) for row in piece)
            self._adam.state[parameter] = {"step": block.new_zeros(()), "exp_avg": first, "exp_avg_sq": second}

    def discard(self) -> None:
        """Set the accumulated gradient to zero."""
        self._gradient.zero_()

    def update(self, lr: float) -> float:
        """Apply the accumulated gradient unless it is not finite. Returns its norm before clipping."""
        norm = nn.utils.clip_grad_norm_(self._parameters.values(), self._max_grad_norm, foreach=True).item()
        if math.isfinite(norm):
            for group in self._adam.param_groups:
                group["lr"] = lr
            self._adam.step()
        return norm

    def state(self, with_parameters: bool = False) -> dict[str, Tensor]:
        """Keyed by "parameter/moment", so that it does not depend on how parameters are grouped."""
        states = {name: self._adam.state[parameter] for name, parameter in self._parameters.items()}
        moments = {f"{name}/{key}": tensor for name, state in states.items() for key, tensor in state.items()}
        return moments | {name: parameter.detach() for name, parameter in self._parameters.items() if with_parameters}

    def restore(self, tensors: dict[str, Tensor], with_parameters: bool = False) -> None:
        for key, tensor in self.state(with_parameters).items():
            tensor.copy_(tensors[key])
