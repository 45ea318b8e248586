"""Tree attention in one call of torch's FlashAttention, for a GPU.

The nodes that a sequence adds to the forest are the end of its own path. So with each path's keys gathered, this is
causal attention over sequences of varying length. The gathered keys are not kept for the backward pass.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from skerry.attention.dense_block import Scoring
from skerry.attention.prefix_tree import Ints, PrefixTree

MOST_KEYS = 2**18  # in one gather, unless one path is longer


class Call(NamedTuple):
    queries: slice
    reads: Tensor
    layout: tuple[Tensor, Tensor, int, int]  # where each path's queries and keys start, and the most of each


def applies(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> bool:
    if not query.is_cuda or scoring.softcap is not None or query.shape[-1] % 8:
        return False
    query, key, value = (tensor[None].transpose(1, 2) for tensor in (query, key, value))
    return can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, False, True))


def plan(forest: PrefixTree, queries_before: Ints, window: int | None, device: torch.device) -> list[Call]:
    """`queries_before[i]` counts the queries among the nodes before i."""
    counts = np.diff(queries_before[forest.offsets]).tolist()
    paths = [
        (count, path[-(count + window - 1) :] if window else path)
        for count, path in zip(counts, forest.paths(), strict=True)
        if count
    ]
    calls, done = [], 0
    for part in _parts(paths):
        sizes = np.array([(0, 0), *((count, len(path)) for count, path in part)], np.int32).T
        starts, count = torch.as_tensor(sizes.cumsum(1, np.int32).copy(), device=device), int(sizes[0].sum())
        reads = torch.as_tensor(np.concatenate([path for _, path in part]), device=device)
        # A length of 1 would send the kernel down its path for decoding, which lays its results out otherwise.
        layout = (starts[0], starts[1], max(2, int(sizes[0].max())), int(sizes[1].max()))
        calls.append(Call(slice(done, done + count), reads, layout))
        done += count
    return calls


def _parts(paths: list[tuple[int, Ints]]) -> Iterator[list[tuple[int, Ints]]]:
    start = keys = 0
    for index, (_, path) in enumerate(paths):
        if keys and keys + len(path) > MOST_KEYS:
            yield paths[start:index]
            start, keys = index, 0
        keys += len(path)
    yield paths[start:]


class FlashAttention(torch.autograd.Function):
    """Tensors are [tokens, heads, dim]."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, calls: list[Call]) -> Tensor:
        ctx.calls, ctx.settings = calls, {"scale": scoring.scale}
        if scoring.window:
            ctx.settings |= {"window_size_left": scoring.window - 1, "window_size_right": 0}
        outputs, ctx.states = [], []
        for queries, reads, layout in calls:
            output, logsumexp, *random, _ = torch.ops.aten._flash_attention_forward(
                query[queries], key[reads], value[reads], *layout, 0.0, True, False, **ctx.settings
            )
            outputs.append(output)
            ctx.states.append((logsumexp, random))
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output = ctx.saved_tensors
        grad, grad_query = grad.contiguous(), torch.empty_like(query)
        totals = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in (key, value)]
        for (queries, reads, layout), (logsumexp, random) in zip(ctx.calls, ctx.states, strict=True):
            inputs = (query[queries], key[reads], value[reads])
            grad_query[queries], *parts = torch.ops.aten._flash_attention_backward(
                grad[queries], *inputs, output[queries], logsumexp, *layout, 0.0, True, *random, **ctx.settings
            )
            for total, part in zip(totals, parts, strict=True):
                total.index_add_(0, reads, part.float())
        return grad_query, *totals, None, None
