"""Decoding attention by compiled CPU loops, which read the cache where it lies, with no gather and no padding."""

import sys
from typing import Any

import numpy as np
from torch import Tensor

from skerry.attention import dense_block
from skerry.attention.dense_block import Scoring
from skerry.attention.gathered_decode import DecodeAttention, KVCache, cut
from skerry.attention.prefix_tree import PrefixTree
from skerry.kernels import availability

SHARED_READ = 14  # a key in the tree's loop costs as much as this many query heads reading it on their own
CALL_COST = 256  # in such reads


class LoopAttention:
    """As `DecodeAttention`. Prefixes that many rows share go through the tree's loop, and the rest row by row."""

    def __init__(self, forest: PrefixTree) -> None:
        self._forest = forest
        self._plans: dict[tuple[object, ...], Any] = {}

    def __call__(self, query: Tensor, pool: KVCache, scoring: Scoring) -> Tensor:
        kind = (scoring, query.shape, pool.values.shape)
        if kind not in self._plans:
            self._plans[kind] = self._plan(query, pool, scoring)
        return self._plans[kind](query, pool, scoring)

    def _plan(self, query: Tensor, pool: KVCache, scoring: Scoring) -> Any:
        decode, tree = availability.loops("decode", query), availability.loops("tree", query)
        if not decode or not dense_block.is_fused(query, pool.values, scoring):
            return DecodeAttention(self._forest)
        group, window, paths = query.shape[1] // pool.keys.shape[1], scoring.window, self._forest.sequences
        shared, own = cut(
            self._forest, lambda rows, keys: tree.fits(query) and (rows * group - SHARED_READ) * keys >= CALL_COST
        )
        reads = [paths[b.first][max(b.start, b.stop - (window or b.stop)) : b.stop] for b in own]
        slots, starts = np.concatenate(reads), np.cumsum([0, *map(len, reads)])
        if shared:
            _, first, end, start, stop = np.array(shared).T
            sizes, positions = stop - start, np.array([b.stop - 1 for b in own])
            layout = tree.Layout(
                *(column.repeat(sizes) for column in (first, end, sizes.cumsum())),
                np.concatenate([paths[b.first][b.start : b.stop] for b in shared]),
                np.concatenate([np.arange(b.start, b.stop) for b in shared]),
                positions,
                window or sys.maxsize,
            )

        def attend(query: Tensor, pool: KVCache, scoring: Scoring) -> Tensor:
            so_far = tree.attend(query, *pool, scoring.scale, layout) if shared else None
            return decode.attend(query, *pool, scoring.scale, slots, starts, so_far)

        return attend
