"""The row kernels of torch_rows.py as compiled CPU loops.

Each makes one pass over a row, where torch would make several. All arithmetic is in fp32.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skerry.kernels.aligned_memory import aligned_like
from skerry.kernels.common import Array
from skerry.kernels.jit import as_array, as_tensor, exp, inlined, kernel, to_element, to_fp32

ROWS_PER_JOB = 16


def _job_count(rows: Array) -> int:
    return -(-len(rows) // ROWS_PER_JOB)


@inlined
def _rows_of(job: int, rows: Array) -> range:
    return range(job * ROWS_PER_JOB, min(len(rows), (job + 1) * ROWS_PER_JOB))


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """RMS norm of an fp32 tensor's last dimension."""
    if torch.is_grad_enabled():
        return _RmsNorm.apply(x, weight, epsilon)
    output, _, _ = _rms_norm_forward(x, weight, epsilon)
    return output


def _rms_norm_forward(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Array, Array]:
    """The output, a copy of the weight, and the factor that each row was scaled by."""
    values = as_array(x)
    weights = as_array(weight.clone())  # FSDP could no longer free a weight that NumPy has seen
    output = aligned_like(values)
    rows = values.reshape(-1, len(weights))
    scales = np.empty(len(rows), np.float32)
    _rms_norm_loop(_job_count(rows), rows, weights, epsilon, output.reshape(rows.shape), scales)
    return as_tensor(output), weights, scales


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, ctx.weights, ctx.scales = _rms_norm_forward(x, weight, epsilon)
        ctx.save_for_backward(x)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x,) = ctx.saved_tensors
        width = len(ctx.weights)
        weight_trains = ctx.needs_input_grad[1]
        rows = as_array(x).reshape(-1, width)
        grads = as_array(grad).reshape(-1, width)

        jobs = _job_count(rows)
        grad_x = aligned_like(rows)
        grad_weight_by_job = np.zeros((jobs, width if weight_trains else 0), np.float32)
        _rms_norm_backward_loop(jobs, grads, rows, ctx.weights, ctx.scales, grad_x, grad_weight_by_job)
        grad_weight = as_tensor(grad_weight_by_job.sum(0)) if weight_trains else None
        return as_tensor(grad_x.reshape(x.shape)), grad_weight, None


@kernel
def _rms_norm_loop(job: int, x: Array, weight: Array, epsilon: float, output: Array, scales: Array) -> None:
    for row in _rows_of(job, x):
        squares = np.float32(0)
        for k in range(len(weight)):
            squares += x[row, k] * x[row, k]
        scale = np.float32(1 / np.sqrt(squares / len(weight) + epsilon))
        scales[row] = scale
        for k in range(len(weight)):
            output[row, k] = x[row, k] * scale * to_fp32(weight[k])


@kernel
def _rms_norm_backward_loop(
    job: int, grad: Array, x: Array, weight: Array, scales: Array, grad_x: Array, grad_weight_by_job: Array
) -> None:
    for row in _rows_of(job, x):
        scale = scales[row]
        along_x = np.float32(0)  # the part of the gradient that would only change the row's length
        for k in range(len(weight)):
            along_x += grad[row, k] * x[row, k] * to_fp32(weight[k])
        along_x *= scale * scale / np.float32(len(weight))
        for k in range(len(weight)):
            grad_x[row, k] = (grad[row, k] * to_fp32(weight[k]) - x[row, k] * along_x) * scale
        for k in range(grad_weight_by_job.shape[1]):
            grad_weight_by_job[job, k] += grad[row, k] * x[row, k] * scale


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, of tensors [tokens, features]."""
    if torch.is_grad_enabled():
        return _SwiGlu.apply(gate, up)
    gates = as_array(gate)
    output = aligned_like(gates)
    _swiglu_loop(_job_count(gates), gates, as_array(up), output)
    return as_tensor(output)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = map(as_array, ctx.saved_tensors)
        grad_gate = aligned_like(gate)
        grad_up = aligned_like(up)
        _swiglu_backward_loop(_job_count(gate), as_array(grad), gate, up, grad_gate, grad_up)
        return as_tensor(grad_gate), as_tensor(grad_up)


@kernel
def _swiglu_loop(job: int, gate: Array, up: Array, output: Array) -> None:
    for row in _rows_of(job, gate):
        for k in range(gate.shape[1]):
            x = to_fp32(gate[row, k])
            output[row, k] = to_element(x / (np.float32(1) + exp(-x)) * to_fp32(up[row, k]), output)


@kernel
def _swiglu_backward_loop(job: int, grad: Array, gate: Array, up: Array, grad_gate: Array, grad_up: Array) -> None:
    one = np.float32(1)
    for row in _rows_of(job, gate):
        for k in range(gate.shape[1]):
            x = to_fp32(gate[row, k])
            sigmoid = one / (one + exp(-x))
            passed = to_fp32(grad[row, k]) * sigmoid
            grad_gate[row, k] = to_element(passed * to_fp32(up[row, k]) * (one + x * (one - sigmoid)), grad_gate)
            grad_up[row, k] = to_element(passed * x, grad_up)


def rotate(cos: Tensor, sin: Tensor, heads: Sequence[Tensor], direction: int) -> list[Tensor]:
    """See `torch_rows.rotate`."""
    cosines = as_array(cos)[0]
    sines = as_array(sin)[0]
    results = []
    for x in map(as_array, heads):
        output = aligned_like(x)
        _rotate_loop(_job_count(x), x, cosines, sines, np.float32(direction), output)
        results.append(as_tensor(output))
    return results


@kernel
def _rotate_loop(job: int, x: Array, cos: Array, sin: Array, direction: np.float32, output: Array) -> None:
    half = x.shape[2] // 2
    for row in _rows_of(job, x):
        for head in range(x.shape[1]):
            lows, highs = x[row, head, :half], x[row, head, half:]
            new_lows, new_highs = output[row, head, :half], output[row, head, half:]
            for k in range(half):
                low, high = to_fp32(lows[k]), to_fp32(highs[k])
                sine = to_fp32(sin[row, k]) * direction
                new_lows[k] = to_element(low * to_fp32(cos[row, k]) - high * sine, output)
                new_highs[k] = to_element(high * to_fp32(cos[row, k]) + low * sine, output)


def exp_logits_(logits: Tensor, peak: Tensor, floor: float) -> tuple[Tensor, Tensor, Tensor]:
    """See `torch_rows.exp_logits_`."""
    rows = as_array(logits)
    totals, moments = np.empty((2, len(logits)), np.float32)
    _exp_logits_loop(_job_count(rows), rows, as_array(peak), np.float32(floor), totals, moments)
    return as_tensor(rows), as_tensor(totals), as_tensor(moments)


@kernel
def _exp_logits_loop(job: int, logits: Array, peak: Array, floor: float, totals: Array, moments: Array) -> None:
    for row in _rows_of(job, logits):
        top = peak[row]
        total = np.float32(0)
        moment = np.float32(0)
        for k in range(logits.shape[1]):
            x = logits[row, k] - top
            x = floor if x < floor else x
            exp_x = exp(x)
            logits[row, k] = exp_x
            total += exp_x
            moment += x * exp_x
        totals[row] = total
        moments[row] = moment
