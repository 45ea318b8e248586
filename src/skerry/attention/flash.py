"""Attention on a prefix tree by torch's FlashAttention, for a GPU.

The nodes that a sequence adds to the tree are the end of its own path. So once each path's keys are gathered, this is
causal attention over sequences of varying length. The gathered keys are not kept for the backward pass.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from skerry import private_apis
from skerry.attention.interface import Scoring
from skerry.attention.visibility import Visibility
from skerry.kernels import attention_sinks
from skerry.kernels.common import Ints

MOST_KEYS = 2**18  # in one gather, unless one path is longer


class Path(NamedTuple):
    """One sequence, as the kernel sees it."""

    query_count: int
    keys: Ints  # nodes


class Call(NamedTuple):
    """One call of the kernel."""

    queries: slice
    keys: Tensor  # the nodes to gather, path after path
    layout: private_apis.VarlenLayout


def applies(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> bool:
    """Whether the kernel takes these tensors [tokens, heads, head_dim] on this GPU."""
    if not query.is_cuda or scoring.softcap is not None or query.shape[-1] % 8:
        return False
    query, key, value = (tensor[None].transpose(1, 2) for tensor in (query, key, value))
    mask, dropout, is_causal, enable_gqa = None, 0.0, False, True
    return can_use_flash_attention(SDPAParams(query, key, value, mask, dropout, is_causal, enable_gqa))


def plan(visibility: Visibility, window: int | None, device: torch.device) -> list[Call]:
    """The calls that compute all queries, in their order."""
    calls = []
    first_query = 0
    for paths in _within_most_keys(_paths(visibility, window)):
        query_counts = [path.query_count for path in paths]
        key_counts = [len(path.keys) for path in paths]
        layout = private_apis.VarlenLayout(
            query_starts=torch.as_tensor(np.cumsum([0, *query_counts], dtype=np.int32), device=device),
            key_starts=torch.as_tensor(np.cumsum([0, *key_counts], dtype=np.int32), device=device),
            # A length of 1 would send the kernel down its path for decoding, which lays out its results otherwise.
            most_queries=max(2, *query_counts),
            most_keys=max(key_counts),
        )
        keys = torch.as_tensor(np.concatenate([path.keys for path in paths]), device=device)
        calls.append(Call(slice(first_query, first_query + sum(query_counts)), keys, layout))
        first_query += sum(query_counts)
    return calls


def _paths(visibility: Visibility, window: int | None) -> Iterator[Path]:
    """The runs of queries that the sequences add, each with the keys that those can reach."""
    tree = visibility.tree
    for shared, nodes in zip(tree.shared, tree.paths(), strict=True):
        # Cached nodes may lie between queries: a hybrid model computes some again, for their states.
        edges = np.flatnonzero(np.diff(visibility.is_query[nodes[shared:]], prepend=False, append=False)) + shared
        for start, stop in edges.reshape(-1, 2).tolist():
            yield Path(stop - start, nodes[max(0, start - window + 1) if window else 0 : stop])


def _within_most_keys(paths: Iterator[Path]) -> Iterator[list[Path]]:
    part: list[Path] = []
    keys = 0
    for path in paths:
        if part and keys + len(path.keys) > MOST_KEYS:
            yield part
            part = []
            keys = 0
        part.append(path)
        keys += len(path.keys)
    yield part


class FlashAttention(torch.autograd.Function):
    """Attention by the calls of `plan`. Tensors are [tokens, heads, head_dim]."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scoring: Scoring, calls: list[Call]
    ) -> Tensor:
        ctx.calls = calls
        ctx.scoring = scoring
        ctx.states = []
        outputs = []
        for queries, keys, layout in calls:
            output, state = private_apis.varlen_flash_attention(
                query[queries], key[keys], value[keys], layout, scale=scoring.scale, window=scoring.window
            )
            output, logsumexp = attention_sinks.add(output, state.logsumexp.T, sinks)
            outputs.append(output)
            ctx.states.append(state._replace(logsumexp=logsumexp.T.contiguous()))
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        ctx.save_for_backward(query, key, value, sinks, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output = ctx.saved_tensors
        grad = grad.contiguous()
        grad_query = torch.empty_like(query)
        grad_key = torch.zeros_like(key, dtype=torch.float32)
        grad_value = torch.zeros_like(value, dtype=torch.float32)
        for (queries, keys, layout), state in zip(ctx.calls, ctx.states, strict=True):
            grad_query[queries], key_part, value_part = private_apis.varlen_flash_attention_backward(
                grad[queries],
                query[queries],
                key[keys],
                value[keys],
                output[queries],
                state,
                layout,
                scale=ctx.scoring.scale,
                window=ctx.scoring.window,
            )
            grad_key.index_add_(0, keys, key_part.float())
            grad_value.index_add_(0, keys, value_part.float())
        logsumexp = torch.cat([state.logsumexp.T for state in ctx.states])
        return grad_query, grad_key, grad_value, attention_sinks.gradient(grad, output, logsumexp, sinks), None, None
