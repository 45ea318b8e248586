"""Attention over a packed prefix forest: each token sees its ancestors and itself.

In depth-first order, the queries that see a run of keys are one contiguous range. So attention is a
few dense tiles, merged by their log-sum-exps. No key is copied and no full mask is built.
"""

import sys
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skerry.attention import dense_block, flash
from skerry.attention.dense_block import Scoring
from skerry.attention.prefix_tree import PrefixTree
from skerry.kernels import availability

CALL_COST = 4096  # a kernel call and its merge cost about as much as this many scores
MASKED_QUERIES, MASKED_KEYS = 1024, 512  # the largest tile that gets a mask


class Tile(NamedTuple):
    queries: slice
    keys: slice
    mask: Tensor | None = None
    causal: bool = False


class TreeAttention:
    """Attention for one forward pass. `is_query` marks the nodes to compute, if some keys come from a cache."""

    wanted: Tensor | None = None  # the rows whose outputs the caller reads, if not all

    def __init__(self, forest: PrefixTree, is_query: NDArray[np.bool_] | None = None) -> None:
        self._key_positions = forest.positions()
        self._is_query = np.ones(len(self._key_positions), bool) if is_query is None else is_query
        self.positions = self._key_positions[self._is_query]
        self._forest = forest
        self._queries_before = queries_before = np.concatenate([[0], np.cumsum(self._is_query)])
        # Key j is seen by queries first[j]:end[j].
        self._after = forest.subtree_ends()
        self._first, self._end = queries_before[:-1], queries_before[self._after]
        self._tiles: dict[tuple[int | None, bool], list[Tile]] = {}
        self._calls: dict[int | None, list[flash.Call]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Tensors are [tokens, heads, dim]."""
        if flash.applies(query, key, value, scoring):
            if (window := scoring.window) not in self._calls:
                self._calls[window] = flash.plan(self._forest, self._queries_before, window, query.device)
            return flash.FlashAttention.apply(query, key, value, scoring, self._calls[window])
        kind = (scoring.window, dense_block.is_fused(query, value, scoring))
        if kind[1] and (loops := availability.loops("tree", query)) and loops.fits(query):
            keys = self._first, self._end, self._after, np.arange(len(key)), self._key_positions
            layout = loops.Layout(*keys, self.positions, scoring.window or sys.maxsize)
            return loops.Attention.apply(query, key, value, scoring.scale, layout)
        if kind not in self._tiles:
            self._tiles[kind] = [tile for run in self._runs() for tile in self._cover(*run, *kind, query)]
        return _TiledAttention.apply(query, key, value, scoring, self._tiles[kind])

    def _seen_by(self, start: int, stop: int) -> range:
        return range(self._first[start], self._end[start:stop].max())

    def _runs(self) -> list[tuple[int, int, bool]]:
        """Key ranges, and whether each is unbranched. Small neighbours are joined, to save calls."""

        def area(start: int, stop: int) -> int:
            return (stop - start) * len(self._seen_by(start, stop))

        changes = (np.diff(self._end) != 0) | np.diff(self._is_query)
        runs: list[tuple[int, int, bool]] = []
        for start, stop in pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), len(self._end)]):
            before = runs[-1][0] if runs else None
            if before is not None and area(before, stop) <= area(before, start) + area(start, stop) + CALL_COST:
                runs[-1] = (before, stop, False)
            else:
                runs.append((start, stop, True))
        return runs

    def _cover(
        self, start: int, stop: int, unbranched: bool, window: int | None, fused: bool, like: Tensor
    ) -> list[Tile]:
        seen_by = self._seen_by(start, stop)
        queries = slice(seen_by.start, seen_by.stop)
        reach = self.positions[queries].max() - self._key_positions[start:stop].min()
        if fused and unbranched and (window is None or reach < window):
            return [Tile(queries, slice(start, stop), causal=bool(self._is_query[start]))]
        tiles = []
        for top, left in product(seen_by[::MASKED_QUERIES], range(start, stop, MASKED_KEYS)):
            queries, keys = (
                slice(top, min(top + MASKED_QUERIES, seen_by.stop)),
                slice(left, min(left + MASKED_KEYS, stop)),
            )
            index = np.arange(queries.start, queries.stop)[:, None]
            visible = (self._first[keys] <= index) & (index < self._end[keys])
            if window is not None:
                visible &= self.positions[queries, None] - self._key_positions[keys] < window
            if visible.all():
                tiles.append(Tile(queries, keys))
            elif visible.any():
                mask = dense_block.additive_mask(torch.from_numpy(visible).to(like.device))
                tiles.append(Tile(queries, keys, mask))
        return tiles


def _block(tensor: Tensor, tokens: slice) -> Tensor:
    """A view of some tokens in the kernels' layout."""
    return tensor[None, tokens].transpose(1, 2)


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, tiles: list[Tile]) -> Tensor:
        parts = (
            (
                rows,
                *dense_block.attend(_block(query, rows), _block(key, keys), _block(value, keys), scoring, mask, causal),
            )
            for rows, keys, mask, causal in tiles
        )
        if tiles[0].queries == slice(0, len(query)):
            output, logsumexp = (part[0].transpose(0, 1).contiguous() for part in next(parts)[1:])
        else:
            output = query.new_zeros(*query.shape[:2], value.shape[-1], dtype=torch.float32)
            logsumexp = output.new_full(query.shape[:2], -torch.inf)
        for queries, part, part_logsumexp in parts:
            so_far = _block(logsumexp, queries)
            _block(output, queries).lerp_(part, torch.sigmoid(part_logsumexp - so_far)[..., None])
            so_far.copy_(torch.logaddexp(so_far, part_logsumexp))
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, logsumexp)
        ctx.scoring, ctx.tiles = scoring, tiles
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, logsumexp = ctx.saved_tensors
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
        return *totals, None, None
