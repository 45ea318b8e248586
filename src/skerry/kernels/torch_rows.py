"""The row kernels in plain torch. row_loops.py has the same functions, compiled."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """RMS norm of an fp32 tensor's last dimension."""
    return nn.functional.rms_norm(x, weight.shape, weight, epsilon)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    activated = nn.functional.silu(gate)
    return activated * up if torch.is_grad_enabled() else activated.mul_(up)


def rotate(cos: Tensor, sin: Tensor, heads: Sequence[Tensor], direction: int) -> list[Tensor]:
    """Rotary position embedding of each of `heads` [tokens, heads, head_dim], without a gradient.

    `cos` and `sin` are [1, tokens, head_dim]. A `direction` of -1 undoes the rotation.
    """
    half = cos.shape[-1] // 2
    cos = cos.transpose(0, 1)
    sin = sin.transpose(0, 1)[..., :half]
    results = [x * cos for x in heads]
    for x, rotated in zip(heads, results, strict=True):
        rotated[..., :half].addcmul_(x[..., half:], sin, value=-direction)
        rotated[..., half:].addcmul_(x[..., :half], sin, value=direction)
    return results


def exp_logits_(logits: Tensor, peak: Tensor, floor: float) -> tuple[Tensor, Tensor, Tensor]:
    """The parts of a softmax of `logits` [rows, ids], which it overwrites. `peak` [rows] is each row's maximum.

    With x = max(logits - peak, floor), they are exp(x), each row's sum of that, and each row's sum of x * exp(x).
    """
    exp_logits = logits.sub_(peak[:, None]).clamp_(min=floor).exp()
    return exp_logits, exp_logits.sum(-1), logits.mul_(exp_logits).sum(-1)
