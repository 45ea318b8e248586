"""Attention on a prefix tree: each token sees its ancestors and itself."""

import sys

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from skerry.attention import dense_block, flash, tiled
from skerry.attention.interface import Scoring
from skerry.attention.prefix_tree import PrefixTree
from skerry.attention.visibility import Visibility
from skerry.kernels.choice import Kernels


class TreeAttention:
    """The attention of one forward pass over a tree's nodes. It plans the work once for all layers of a kind.

    `is_query` marks the nodes that are computed, if the others' keys come from a cache.
    """

    def __init__(self, tree: PrefixTree, kernels: Kernels, is_query: NDArray[np.bool_] | None = None) -> None:
        self.visibility = Visibility(tree, is_query)
        self._backend = kernels.attention
        self._tiles: dict[tuple[int | None, bool], list[tiled.Tile]] = {}  # by window, and whether they are fused
        self._flash_calls: dict[int | None, list[flash.Call]] = {}  # by window

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """`query` is [queries, heads, head_dim], and `key` and `value` are [nodes, key_heads, head_dim]."""
        if self._backend == "flash" and flash.applies(query, key, value, scoring):
            return self._by_flash(query, key, value, scoring)
        if self._backend == "loops":
            return self._by_loops(query, key, value, scoring)
        return self._by_tiles(query, key, value, scoring)

    def _by_flash(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if scoring.window not in self._flash_calls:
            self._flash_calls[scoring.window] = flash.plan(self.visibility, scoring.window, query.device)
        return flash.FlashAttention.apply(query, key, value, scoring.sinks, scoring, self._flash_calls[scoring.window])

    def _by_loops(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        from skerry.kernels import tree_loops

        if scoring.softcap is not None or not tree_loops.fits(query, value):
            return self._by_tiles(query, key, value, scoring)  # a layer that is unlike what the config says
        visibility = self.visibility
        layout = tree_loops.Layout(
            first=visibility.first,
            end=visibility.end,
            after=visibility.subtree_ends,
            slots=np.arange(len(key)),
            key_positions=visibility.key_positions,
            positions=visibility.query_positions,
            window=scoring.window or sys.maxsize,
        )
        return tree_loops.Attention.apply(query, key, value, scoring.sinks, scoring.scale, layout)

    def _by_tiles(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        is_fused = dense_block.is_fused(query, value, scoring)
        kind = (scoring.window, is_fused)
        if kind not in self._tiles:
            self._tiles[kind] = tiled.plan(self.visibility, scoring.window, is_fused, query.device)
        return tiled.TiledAttention.apply(query, key, value, scoring.sinks, scoring, self._tiles[kind])
