"""Compiled CPU loops that make one pass over each row, where torch would make several. All arithmetic is fp32."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skerry.kernels.aligned_memory import aligned_like
from skerry.kernels.jit import array, exp, inlined, kernel, stored, tensor, wide

ROWS = 16  # in a job


def _jobs(rows: Any) -> int:
    return -(-len(rows) // ROWS)


@inlined
def _rows(job: int, array: Any) -> range:
    return range(job * ROWS, min(len(array), (job + 1) * ROWS))


def norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """RMS norm of an fp32 tensor's last dimension."""
    return _Norm.apply(x, weight, epsilon) if torch.is_grad_enabled() else _normed(x, weight, epsilon)[0]


def _normed(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Any, Any]:
    # A copy, because FSDP could no longer free a weight that NumPy has seen.
    values, factors = array(x), array(weight.clone())
    output, rows = aligned_like(values), values.reshape(-1, len(factors))
    scales = np.empty(len(rows), np.float32)
    _norm(_jobs(rows), rows, factors, epsilon, output.reshape(rows.shape), scales)
    return tensor(output), factors, scales


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, ctx.factors, ctx.scales = _normed(x, weight, epsilon)
        ctx.save_for_backward(x)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x,), width, trains = ctx.saved_tensors, len(ctx.factors), ctx.needs_input_grad[1]
        rows, grads = array(x).reshape(-1, width), array(grad).reshape(-1, width)
        grad_x, by_job = aligned_like(rows), np.zeros((_jobs(rows), width if trains else 0), np.float32)
        _norm_backward(_jobs(rows), grads, rows, ctx.factors, ctx.scales, grad_x, by_job)
        return tensor(grad_x.reshape(x.shape)), tensor(by_job.sum(0)) if trains else None, None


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
        for k in range(by_job.shape[1]):
            by_job[job, k] += grad[row, k] * x[row, k] * scale


def gated(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    if torch.is_grad_enabled():
        return _Gated.apply(gate, up)
    output = aligned_like(gates := array(gate))
    _gated(_jobs(gates), gates, array(up), output)
    return tensor(output)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return gated(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = map(array, ctx.saved_tensors)
        grad_gate, grad_up = aligned_like(gate), aligned_like(up)
        _gated_backward(_jobs(gate), array(grad), gate, up, grad_gate, grad_up)
        return tensor(grad_gate), tensor(grad_up)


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


def rotate(cos: Tensor, sin: Tensor, heads: Sequence[Tensor], direction: int) -> list[Tensor]:
    """Rotary position embedding of each of `heads`. It has no gradient of its own."""
    angles, results = (array(cos)[0], array(sin)[0], np.float32(direction)), []
    for x in map(array, heads):
        _rotate(_jobs(x), x, *angles, output := aligned_like(x))
        results.append(tensor(output))
    return results


@kernel
def _rotate(job: int, x: Any, cos: Any, sin: Any, direction: Any, output: Any) -> None:
    half = x.shape[2] // 2
    for row in _rows(job, x):
        for head in range(x.shape[1]):
            lows, highs = x[row, head, :half], x[row, head, half:]
            new_lows, new_highs = output[row, head, :half], output[row, head, half:]
            for k in range(half):
                low, high, turn = wide(lows[k]), wide(highs[k]), wide(sin[row, k]) * direction
                new_lows[k] = stored(low * wide(cos[row, k]) - high * turn, output)
                new_highs[k] = stored(high * wide(cos[row, k]) + low * turn, output)


def odds_(logits: Tensor, peak: Tensor, floor: float) -> tuple[Tensor, Tensor, Tensor]:
    """With `x = max(logits - peak, floor)`: exp(x) in the place of the logits, its sum, and that of x * exp(x)."""
    odds, (totals, moments) = array(logits), np.empty((2, len(logits)), np.float32)
    _odds(_jobs(odds), odds, array(peak), np.float32(floor), totals, moments)
    return tensor(odds), tensor(totals), tensor(moments)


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
