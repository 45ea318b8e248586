"""Attention on a prefix tree in plain torch, for any device.

In depth-first order, the queries that see a run of keys are one contiguous range. So attention is a few dense tiles,
merged by their log-sum-exps. No key is copied, and no full mask is built.
"""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from skerry.attention import dense_block
from skerry.attention.interface import Scoring
from skerry.attention.visibility import Visibility
from skerry.kernels import attention_sinks

CALL_COST = 4096  # a kernel call and its merge cost about as much as this many scores
# The largest tile that gets a mask
MASKED_QUERIES = 1024
MASKED_KEYS = 512


class Tile(NamedTuple):
    """One dense block of the attention matrix."""

    queries: slice
    keys: slice
    mask: Tensor | None = None  # [queries, keys], added to the scores
    causal: bool = False


class KeyRun(NamedTuple):
    """The keys `start:stop`."""

    start: int
    stop: int
    is_unbranched: bool


def plan(visibility: Visibility, window: int | None, is_fused: bool, device: torch.device) -> list[Tile]:
    """Tiles that cover each visible pair of query and key once. `is_fused` is as in `dense_block.is_fused`."""
    tiles: list[Tile] = []
    for start, stop, is_unbranched in _key_runs(visibility):
        seen_by = visibility.queries_that_see(start, stop)
        queries = slice(seen_by.start, seen_by.stop)
        reach = visibility.query_positions[queries].max() - visibility.key_positions[start:stop].min()
        if is_fused and is_unbranched and (window is None or reach < window):
            tiles.append(Tile(queries, slice(start, stop), causal=bool(visibility.is_query[start])))
        else:
            tiles += _masked_tiles(visibility, seen_by, range(start, stop), window, device)
    return tiles


def _key_runs(visibility: Visibility) -> list[KeyRun]:
    """The runs of keys between branchings. Small neighbours are joined, to save calls."""

    def area(start: int, stop: int) -> int:
        return (stop - start) * len(visibility.queries_that_see(start, stop))

    is_boundary = (np.diff(visibility.end) != 0) | np.diff(visibility.is_query)
    boundaries = [0, *(np.flatnonzero(is_boundary) + 1).tolist(), len(visibility.end)]
    runs: list[KeyRun] = []
    for start, stop in pairwise(boundaries):
        before = runs[-1].start if runs else None
        if before is not None and area(before, stop) <= area(before, start) + area(start, stop) + CALL_COST:
            runs[-1] = KeyRun(before, stop, is_unbranched=False)
        else:
            runs.append(KeyRun(start, stop, is_unbranched=True))
    return runs


def _masked_tiles(
    visibility: Visibility, all_queries: range, all_keys: range, window: int | None, device: torch.device
) -> Iterator[Tile]:
    """Small tiles that cover a block, each with a mask if it needs one."""
    for top, left in product(all_queries[::MASKED_QUERIES], all_keys[::MASKED_KEYS]):
        queries = slice(top, min(top + MASKED_QUERIES, all_queries.stop))
        keys = slice(left, min(left + MASKED_KEYS, all_keys.stop))
        index = np.arange(queries.start, queries.stop)[:, None]
        visible = (visibility.first[keys] <= index) & (index < visibility.end[keys])  # [queries, keys]
        if window is not None:
            visible &= visibility.query_positions[queries, None] - visibility.key_positions[keys] < window
        if visible.all():
            yield Tile(queries, keys)
        elif visible.any():
            yield Tile(queries, keys, dense_block.additive_mask(torch.from_numpy(visible).to(device)))


def _block(tensor: Tensor, tokens: slice) -> Tensor:
    """A view of some tokens of [tokens, heads, ...], as [1, heads, tokens, ...]."""
    return tensor[None, tokens].transpose(1, 2)


class TiledAttention(torch.autograd.Function):
    """Attention over the tiles of `plan`. Tensors are [tokens, heads, head_dim]."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scoring: Scoring, tiles: list[Tile]
    ) -> Tensor:
        def attend(tile: Tile) -> tuple[Tensor, Tensor]:
            blocks = _block(query, tile.queries), _block(key, tile.keys), _block(value, tile.keys)
            return dense_block.attend(*blocks, scoring, tile.mask, tile.causal)

        if tiles[0].queries == slice(0, len(query)):  # the first tile needs no merge
            output, logsumexp = (part[0].transpose(0, 1).contiguous() for part in attend(tiles[0]))
            to_merge = tiles[1:]
        else:
            output = query.new_zeros(*query.shape[:2], value.shape[-1], dtype=torch.float32)
            logsumexp = output.new_full(query.shape[:2], -torch.inf)
            to_merge = tiles

        for tile in to_merge:
            part, part_logsumexp = attend(tile)
            so_far = _block(logsumexp, tile.queries)
            _block(output, tile.queries).lerp_(part, torch.sigmoid(part_logsumexp - so_far)[..., None])
            so_far.copy_(torch.logaddexp(so_far, part_logsumexp))

        output, logsumexp = attention_sinks.add(output, logsumexp, sinks)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, sinks, output, logsumexp)
        ctx.scoring = scoring
        ctx.tiles = tiles
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, logsumexp = ctx.saved_tensors
        grad = grad.contiguous()
        totals = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in (query, key, value)]
        for queries, keys, mask, causal in ctx.tiles:
            parts = dense_block.attend_backward(
                _block(grad, queries),
                _block(query, queries),
                _block(key, keys),
                _block(value, keys),
                _block(output, queries),
                _block(logsumexp, queries),
                ctx.scoring,
                mask,
                causal,
            )
            for total, tokens, part in zip(totals, (queries, keys, keys), parts, strict=True):
                _block(total, tokens).add_(part)
        return *totals, attention_sinks.gradient(grad, output, logsumexp, sinks), None, None
