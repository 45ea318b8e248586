"""Attention of one block of queries on one block of keys, in torch.

The forward also returns the log-sum-exp of the scores, which lets the results of several blocks be merged exactly.
Queries are [batch, heads, queries, head_dim], and keys and values are [batch, key_heads, keys, head_dim].
The work is done in fp32, in which torch's CPU kernel is up to twice as fast as in bf16.
"""

import torch
from torch import Tensor

from skerry import private_apis
from skerry.attention.interface import Scoring
from skerry.kernels.common import MASK_VALUE


def additive_mask(visible: Tensor) -> Tensor:
    """What is added to the scores, given which of them count."""
    return torch.zeros_like(visible, dtype=torch.float32).masked_fill_(~visible, MASK_VALUE)


def is_fused(query: Tensor, value: Tensor, scoring: Scoring) -> bool:
    """Whether torch's fused CPU kernel applies. Without it all scores are held, so blocks must be small."""
    is_plain = scoring.softcap is None and query.shape[-1] == value.shape[-1]
    return query.is_cpu and is_plain and private_apis.has_cpu_flash_attention()


def attend(
    query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, mask: Tensor | None, causal: bool = False
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp [batch, heads, queries].

    With `causal`, which only the fused kernel takes, query i sees keys 0 to i.
    """
    query, key, value = query.float(), key.float(), value.float()
    if is_fused(query, value, scoring):
        return private_apis.cpu_flash_attention(query, key, value, scale=scoring.scale, mask=mask, causal=causal)
    scores, _ = _scores(query, key, scoring, mask)
    output = _fold_heads(scores.softmax(-1), key) @ value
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
    """This block's share of the gradients of query, key and value, for a batch of 1.

    `output` and `logsumexp` are those that were merged over all blocks.
    """
    grad, query, key, value, output = (tensor.float() for tensor in (grad, query, key, value, output))
    if is_fused(query, value, scoring):
        # The kernel gives a thread a whole key head, and those are few. As a batch, each query head is a job.
        key_heads = key.shape[1]
        grad, query, output, logsumexp = (x[0].unflatten(0, (key_heads, -1)) for x in (grad, query, output, logsumexp))
        key, value = (x.transpose(0, 1).expand(-1, query.shape[1], -1, -1) for x in (key, value))
        grad_query, grad_key, grad_value = private_apis.cpu_flash_attention_backward(
            grad, query, key, value, output, logsumexp, scale=scoring.scale, mask=mask, causal=causal
        )
        return grad_query.flatten(0, 1)[None], grad_key.sum(1)[None], grad_value.sum(1)[None]

    scores, slope = _scores(query, key, scoring, mask)
    weights = (scores - logsumexp[..., None]).exp_()
    grad_weights = (_fold_heads(grad, key) @ value.mT).reshape(weights.shape)
    grad_scores = _fold_heads(weights * (grad_weights - (grad * output).sum(-1, keepdim=True)) * slope, key)
    grad_query = (grad_scores @ key).reshape(query.shape)
    grad_key = grad_scores.mT @ _fold_heads(query, key)
    grad_value = _fold_heads(weights, key).mT @ _fold_heads(grad, key)
    return grad_query, grad_key, grad_value


def _fold_heads(per_head: Tensor, key: Tensor) -> Tensor:
    """Treat the query heads that share a key head as more queries."""
    return per_head.reshape(*key.shape[:2], -1, per_head.shape[-1])


def _scores(query: Tensor, key: Tensor, scoring: Scoring, mask: Tensor | None) -> tuple[Tensor, Tensor | float]:
    """The scores [batch, heads, queries, keys], and their derivative by the dot product."""
    scores = (_fold_heads(query, key) @ key.mT).reshape(*query.shape[:-1], -1) * scoring.scale
    slope: Tensor | float = scoring.scale
    if scoring.softcap is not None:
        squashed = torch.tanh(scores / scoring.softcap)
        scores = squashed * scoring.softcap
        slope = (1 - squashed**2) * scoring.scale
    if mask is not None:
        scores = scores + mask
    return scores, slope
