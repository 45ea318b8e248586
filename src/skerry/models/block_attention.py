"""Tree attention for short paths on a CPU, where torch's fused kernel runs at half its speed.

The queries are cut into equal blocks, whatever the branches. Only the keys on their paths are gathered for a block, and
all the blocks that have equally many are one batched product.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from skerry.models import kernels
from skerry.models.forest import Ints

QUERIES = KEY_STEP = 32  # in a block, and what its keys are rounded up to
MOST_MEAN_PATH = 224  # beyond it, gathering a path anew for each block costs more than it gains
MOST_SCORES = 2**18  # for each head: all are in memory at once
KEPT_WEIGHTS = 3 * 2**19  # up to this many wait for the backward pass. More are computed again


class Plan(NamedTuple):
    """The indices are into [tokens * key heads], and run through the batches, their blocks, and the key heads."""

    queries: Tensor
    keys: Tensor
    places: Tensor  # of each query's result. Padding repeats the last query, and is left out here
    masks: list[Tensor]  # for each batch, [blocks, 1, queries, 1, keys]


def pays(positions: Ints, keys: int) -> bool:
    """For queries at these positions. A key that is no query comes from a cache, and a whole block scores it."""
    scores = positions.sum() + QUERIES * (keys - len(positions))
    return bool(scores <= min(MOST_SCORES, MOST_MEAN_PATH * len(positions)))


def plan(first: Ints, end: Ints, positions: Ints, key_positions: Ints, window: int | None, key_heads: int) -> Plan:
    """Key j is seen by queries `first[j]:end[j]`."""
    blocks = []
    for top in range(0, len(positions), QUERIES):
        rows, keys = np.arange(top, top + QUERIES), np.flatnonzero((first < top + QUERIES) & (end > top))
        visible = (first[keys] <= rows[:, None]) & (rows[:, None] < end[keys])
        rows = rows.clip(max=len(positions) - 1)
        if window is not None:
            visible &= positions[rows, None] - key_positions[keys] < window
        padding = (0, -len(keys) % KEY_STEP)
        blocks.append((rows, np.pad(keys, padding), np.pad(visible, ((0, 0), padding))))
    blocks.sort(key=lambda block: len(block[1]))
    queries, reads = (
        np.concatenate([(block[part] * key_heads + np.arange(key_heads)[:, None]).ravel() for block in blocks])
        for part in (0, 1)
    )
    masks = [np.stack([visible for *_, visible in batch]) for _, batch in groupby(blocks, lambda block: len(block[1]))]
    places = np.unique(queries, return_index=True)[1]
    additive = [kernels.additive_mask(torch.from_numpy(mask[:, None, :, None])) for mask in masks]
    return Plan(torch.from_numpy(queries), torch.from_numpy(reads), torch.from_numpy(places), additive)


class BlockAttention(torch.autograd.Function):
    """Tensors are [tokens, heads, dim]. The query heads that share a key head count as more queries."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, plan: Plan) -> Tensor:
        queries, keys, values = _gathered(query, key, value, scale, plan)
        keeps = query.shape[1] * sum(mask.numel() for mask in plan.masks) <= KEPT_WEIGHTS
        kept = []
        for mask, q, k, v in _batches(plan, [queries], [keys, values]):
            weights = _weights(q, k, mask)
            torch.bmm(weights, v, out=q)
            kept += [weights.to(query.dtype)] if keeps else []
        ctx.save_for_backward(query, key, value, *kept)
        ctx.scale, ctx.plan = scale, plan
        return queries.index_select(0, plan.places).view(query.shape).to(query.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, *kept), plan = ctx.saved_tensors, ctx.plan
        queries, keys, values = _gathered(query, key, value, ctx.scale, plan)
        grads = torch.zeros_like(queries).index_copy_(0, plan.places, grad.reshape(len(plan.places), -1).float())
        # Each gradient takes the place of what is no longer needed.
        for mask, q, g, k, v in _batches(plan, [queries, grads], [keys, values]):
            weights = kept.pop(0).float() if kept else _weights(q, k, mask)
            grad_scores = torch._softmax_backward_data(g @ v.mT, weights, -1, torch.float32)
            torch.bmm(weights.mT, g, out=v)
            torch.bmm(grad_scores, k, out=g)
            torch.bmm(grad_scores.mT, q, out=k)
        grad_key, grad_value = (
            part.new_zeros(key.shape).flatten(0, 1).index_add_(0, plan.keys, part).view(key.shape)
            for part in (keys, values)
        )
        return grads.index_select(0, plan.places).view(query.shape), grad_key.mul_(ctx.scale), grad_value, None, None


def _gathered(query: Tensor, key: Tensor, value: Tensor, scale: float, plan: Plan) -> tuple[Tensor, Tensor, Tensor]:
    queries = query.float().reshape(len(plan.places), -1).index_select(0, plan.queries)
    keys, values = (part.flatten(0, 1).index_select(0, plan.keys) for part in (key.float() * scale, value.float()))
    return queries, keys, values


def _batches(plan: Plan, by_query: list[Tensor], by_key: list[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    """Each batch's mask, and its views of the gathered tensors as [blocks * key heads, queries or keys, dim]."""
    key_heads = len(plan.queries) // (QUERIES * sum(map(len, plan.masks)))
    counts, dim = [len(mask) * key_heads for mask in plan.masks], by_key[0].shape[1]
    sizes = [count * mask.shape[-1] for count, mask in zip(counts, plan.masks, strict=True)]
    parts = [
        *(tensor.split([count * QUERIES for count in counts]) for tensor in by_query),
        *(tensor.split(sizes) for tensor in by_key),
    ]
    for mask, count, *views in zip(plan.masks, counts, *parts, strict=True):
        yield mask, *(view.view(count, -1, dim) for view in views)


def _weights(query: Tensor, key: Tensor, mask: Tensor) -> Tensor:
    scores = query @ key.mT
    scores.view(len(mask), len(scores) // len(mask), QUERIES, -1, mask.shape[-1]).add_(mask)
    return torch.softmax(scores, -1, out=scores)
