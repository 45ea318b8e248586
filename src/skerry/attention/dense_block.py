"""Attention of one block of queries on one block of keys.

The forward returns the log-sum-exp of the scores too, which is what lets blocks be merged exactly.
Queries are [batch, heads, queries, dim]; keys and values may have fewer heads. The work is done in fp32, in which
torch's CPU kernel is up to twice as fast as in bf16.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Finite, so that a row that sees nothing in a block gets no weight in the merge instead of NaN.
HIDDEN = -1e30


class Scoring(NamedTuple):
    """How one layer turns queries and keys into scores."""

    scale: float
    window: int | None = None
    softcap: float | None = None


def additive_mask(visible: Tensor) -> Tensor:
    return torch.zeros_like(visible, dtype=torch.float32).masked_fill_(~visible, HIDDEN)


def is_fused(query: Tensor, value: Tensor, scoring: Scoring) -> bool:
    """Whether torch's fused kernel applies. The plain one holds all scores, so its blocks must be small."""
    return query.device.type == "cpu" and scoring.softcap is None and query.shape[-1] == value.shape[-1]


def attend(
    query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, mask: Tensor | None, causal: bool = False
) -> tuple[Tensor, Tensor]:
    """Output and log-sum-exp. `causal`, for the fused kernel alone, lets query i see keys 0 to i."""
    query, key, value = query.float(), key.float(), value.float()
    if is_fused(query, value, scoring):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, is_causal=causal, attn_mask=mask, scale=scoring.scale
        )
    scores, _ = _scores(query, key, scoring, mask)
    output = _fold(scores.softmax(-1), key) @ value
    return output.reshape(*query.shape[:-1], -1), scores.logsumexp(-1)


def attend_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    scoring: Scoring,
    mask: Tensor | None,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """This block's share of the gradients, given the output and log-sum-exp merged over all blocks. The batch is 1."""
    grad, query, key, value, output = (tensor.float() for tensor in (grad, query, key, value, output))
    if is_fused(query, value, scoring):
        # The kernel gives a thread a whole key head, and those are few. As a batch, each query head is a job.
        grad, query, output, logsumexp = (
            x[0].unflatten(0, (key.shape[1], -1)) for x in (grad, query, output, logsumexp)
        )
        key, value = (x.transpose(0, 1).expand(-1, query.shape[1], -1, -1) for x in (key, value))
        grad_query, grad_key, grad_value = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, query, key, value, output, logsumexp, 0.0, causal, attn_mask=mask, scale=scoring.scale
        )
        return grad_query.flatten(0, 1)[None], grad_key.sum(1)[None], grad_value.sum(1)[None]
    scores, slope = _scores(query, key, scoring, mask)
    weights = (scores - logsumexp[..., None]).exp_()
    grad_weights = (_fold(grad, key) @ value.mT).reshape(weights.shape)
    grad_scores = _fold(weights * (grad_weights - (grad * output).sum(-1, keepdim=True)) * slope, key)
    return (
        (grad_scores @ key).reshape(query.shape),
        grad_scores.mT @ _fold(query, key),
        _fold(weights, key).mT @ _fold(grad, key),
    )


def _fold(per_head: Tensor, key: Tensor) -> Tensor:
    """Treat the query heads that share a key head as more queries."""
    return per_head.reshape(*key.shape[:2], -1, per_head.shape[-1])


def _scores(query: Tensor, key: Tensor, scoring: Scoring, mask: Tensor | None) -> tuple[Tensor, Tensor | float]:
    """Scores, and their derivative by the dot product."""
    scores = (_fold(query, key) @ key.mT).reshape(*query.shape[:-1], -1) * scoring.scale
    slope: Tensor | float = scoring.scale
    if scoring.softcap is not None:
        squashed = torch.tanh(scores / scoring.softcap)
        scores, slope = squashed * scoring.softcap, (1 - squashed**2) * scoring.scale
    return scores if mask is None else scores + mask, slope
