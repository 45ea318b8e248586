"""Decoding attention by compiled CPU loops, which read the cache where it lies, with no gather and no padding."""

import sys
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from skerry.attention.decode_blocks import Block, split_into_blocks
from skerry.attention.gathered_decode import GatheredDecodeAttention
from skerry.attention.interface import DecodeAttention, KVCache, Scoring
from skerry.kernels import attention_sinks, decode_loops, tree_loops
from skerry.kernels.common import Array, Ints
from skerry.kernels.jit import as_array, as_tensor

SHARED_READ = 14  # a key in the tree's loop costs as much as this many query heads that each read it on their own
CALL_COST = 256  # in such reads


class LoopDecodeAttention:
    """The `DecodeAttention` of distinct sequences, whose cache slots are `paths`, in tree order."""

    def __init__(self, paths: Sequence[Ints]) -> None:
        self._paths = paths
        self._plans: dict[tuple[object, ...], DecodeAttention] = {}  # by the kind of layer

    def __call__(self, query: Tensor, cache: KVCache, scoring: Scoring) -> Tensor:
        kind = (scoring.window, scoring.softcap, query.shape, cache.values.shape)
        if kind not in self._plans:
            if scoring.softcap is None and query.shape[-1] == cache.values.shape[-1]:
                self._plans[kind] = _Plan(self._paths, query, cache, scoring.window)
            else:  # a layer that is unlike what the config says
                self._plans[kind] = GatheredDecodeAttention(self._paths)
        return self._plans[kind](query, cache, scoring)


class _Plan:
    """The work of one kind of layer. Prefixes of many rows go through the tree's loop, and the rest row by row."""

    def __init__(self, paths: Sequence[Ints], query: Tensor, cache: KVCache, window: int | None) -> None:
        heads_per_key = query.shape[1] // cache.keys.shape[1]
        can_share = tree_loops.fits(query, cache.values)

        def pays(rows: int, keys: int) -> bool:
            return can_share and (rows * heads_per_key - SHARED_READ) * keys >= CALL_COST

        shared, own = split_into_blocks(paths, pays)
        self._shared = _layout(paths, shared, window) if shared else None

        reads = [paths[block.first][block.start : block.stop] for block in own]
        if window:
            reads = [slots[-window:] for slots in reads]
        self._own_slots = np.concatenate(reads)
        self._own_starts = np.cumsum([0, *map(len, reads)])

    def __call__(self, query: Tensor, cache: KVCache, scoring: Scoring) -> Tensor:
        so_far = None
        if self._shared is not None:
            so_far = tree_loops.attend(query, cache.keys, cache.values, scoring.scale, self._shared)
        if scoring.sinks is not None:
            so_far = _with_sinks(so_far, query, scoring.sinks)
        return decode_loops.attend(
            query, cache.keys, cache.values, scoring.scale, self._own_slots, self._own_starts, so_far
        )


def _with_sinks(so_far: tuple[Array, Array] | None, query: Tensor, sinks: Tensor) -> tuple[Array, Array]:
    """The output and log-sum-exp on the shared keys, if there are any, and on the sinks."""
    if so_far is None:
        return as_array(torch.zeros_like(query)), as_array(sinks.repeat(len(query), 1))
    output, logsumexp = attention_sinks.add(as_tensor(so_far[0]), as_tensor(so_far[1]), sinks)
    return as_array(output), as_array(logsumexp)


def _layout(paths: Sequence[Ints], shared: list[Block], window: int | None) -> tree_loops.Layout:
    """The shared blocks as keys of the tree's loop, whose queries are the rows."""
    _, first, end, start, stop = np.array(shared).T
    sizes = stop - start
    return tree_loops.Layout(
        first=first.repeat(sizes),
        end=end.repeat(sizes),
        after=sizes.cumsum().repeat(sizes),
        slots=np.concatenate([paths[block.first][block.start : block.stop] for block in shared]),
        key_positions=np.concatenate([np.arange(block.start, block.stop) for block in shared]),
        positions=np.array([len(path) - 1 for path in paths]),
        window=window or sys.maxsize,
    )
