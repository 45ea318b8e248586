"""Compiled CPU loops that make one pass over each row, where torch would make several. All arithmetic is fp32."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from skerry.models.jit import exp, inlined, kernel, stored, wide

ROWS = 16  # in a job


def _jobs(rows: Tensor) -> int:
    return -(-len(rows) // ROWS)


@inlined
def _rows(job: int, array: Any) -> range:
    return range(job * ROWS, min(len(array), (job + 1) * ROWS))


def _passing(like: Tensor) -> Tensor:
    """Room for a result that is soon freed. Without the spare row, glibc could not fit an aligned twin in its hole."""
    return like.new_empty(len(like) + 1, *like.shape[1:])[1:]


class Norm(torch.autograd.Function):
    """RMS norm of fp32 rows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        # A copy, because FSDP could no longer free a weight that NumPy has seen.
        output, scales, weight = _passing(x), x.new_empty(len(x)), weight.clone()
        _norm(_jobs(x), x, weight, epsilon, output, scales)
        ctx.save_for_backward(x, weight, scales)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        grad_x, by_job = grad.new_empty(grad.shape), grad.new_zeros(_jobs(grad), grad.shape[1])
        _norm_backward(_jobs(grad), grad.contiguous(), *ctx.saved_tensors, grad_x, by_job)
        return grad_x, by_job.sum(0), None


@kernel
def _norm(job: int, x: Any, weight: Any, epsilon: float, output: Any, scales: Any) -> None:
    for row in _rows(job, x):
        squares = np.float32(0)
        for k in range(len(weight)):
            squares += x[row, k] * x[row, k]
        scale = scales[row] = np.float32(1 / np.sqrt(squares / len(weight) + epsilon))
        for k in range(len(weight)):
            output[row, k] = x[row, k] * scale * wide(weight[k])


@kernel
def _norm_backward(job: int, grad: Any, x: Any, weight: Any, scales: Any, grad_x: Any, by_job: Any) -> None:
    for row in _rows(job, x):
        scale, along = scales[row], np.float32(0)
        for k in range(len(weight)):
            along += grad[row, k] * x[row, k] * wide(weight[k])
        along *= scale * scale / np.float32(len(weight))
        for k in range(len(weight)):
            grad_x[row, k] = (grad[row, k] * wide(weight[k]) - x[row, k] * along) * scale
            by_job[job, k] += grad[row, k] * x[row, k] * scale


class Gated(torch.autograd.Function):
    """`silu(gate) * up`."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        gate, up, output = gate.contiguous(), up.contiguous(), _passing(gate)
        ctx.save_for_backward(gate, up)
        _gated(_jobs(gate), gate, up, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate, grad_up = torch.empty_like(gate), torch.empty_like(up)
        _gated_backward(_jobs(grad), grad.contiguous(), gate, up, grad_gate, grad_up)
        return grad_gate, grad_up


@kernel
def _gated(job: int, gate: Any, up: Any, output: Any) -> None:
    for row in _rows(job, gate):
        for k in range(gate.shape[1]):
            x = wide(gate[row, k])
            output[row, k] = stored(x / (np.float32(1) + exp(-x)) * wide(up[row, k]), output)


@kernel
def _gated_backward(job: int, grad: Any, gate: Any, up: Any, grad_gate: Any, grad_up: Any) -> None:
    one = np.float32(1)
    for row in _rows(job, gate):
        for k in range(gate.shape[1]):
            x = wide(gate[row, k])
            sigmoid = one / (one + exp(-x))
            passed = wide(grad[row, k]) * sigmoid
            grad_gate[row, k] = stored(passed * wide(up[row, k]) * (one + x * (one - sigmoid)), grad_gate)
            grad_up[row, k] = stored(passed * x, grad_up)


def odds_(logits: Tensor, peak: Tensor, floor: float) -> tuple[Tensor, Tensor, Tensor]:
    """With `x = max(logits - peak, floor)`: exp(x) in the place of the logits, its sum, and that of x * exp(x)."""
    totals, moments = logits.new_empty(2, len(logits))
    _odds(_jobs(logits), logits, peak, np.float32(floor), totals, moments)
    return logits, totals, moments


@kernel
def _odds(job: int, logits: Any, peak: Any, floor: float, totals: Any, moments: Any) -> None:
    for row in _rows(job, logits):
        top, total, moment = peak[row], np.float32(0), np.float32(0)
        for k in range(logits.shape[1]):
            x = logits[row, k] - top
            x = floor if x < floor else x
            odds = logits[row, k] = exp(x)
            total, moment = total + odds, moment + x * odds
        totals[row], moments[row] = total, moment
