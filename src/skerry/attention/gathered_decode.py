"""Decoding attention in plain torch, for any device. It gathers blocks of keys from the cache into padded batches."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from skerry.attention import dense_block
from skerry.attention.decode_blocks import Block, split_into_blocks
from skerry.attention.interface import KVCache, Scoring
from skerry.kernels import attention_sinks
from skerry.kernels.common import Ints

CALL_COST = 1024  # a kernel call costs about as much as reading this many keys
WORTH_SHARING = 2048  # key reads that a shared block must save
MOST_KEYS = 2**15  # in one gather
NO_RESULT = -1


class BlockBatch(NamedTuple):
    """Blocks of one level, padded to one shape. The query heads that share a key head count as more queries."""

    queries: Tensor  # [blocks, queries, key_heads], of indices into rows * heads
    slots: Tensor  # [blocks, keys]
    mask: Tensor  # [blocks, 1, queries or 1, keys]

    def attend(self, query: Tensor, cache: KVCache, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """An output [head_dim] and its log-sum-exp for each entry of `queries`."""
        query = torch.embedding(query.flatten(0, 1), self.queries).transpose(1, 2)
        key, value = (self._gather(part) for part in cache)
        output, logsumexp = dense_block.attend(query, key, value, scoring, self.mask)
        return output.transpose(1, 2).flatten(0, 2), logsumexp.transpose(1, 2).flatten()

    def _gather(self, cached: Tensor) -> Tensor:
        """[blocks, key_heads, keys, head_dim]"""
        return torch.embedding(cached.flatten(1), self.slots).unflatten(2, cached.shape[1:]).transpose(1, 2)


class Plan(NamedTuple):
    batches: list[BlockBatch]
    sources: Tensor  # [rows * heads, levels]: where a head's result on each level lies among those of the batches


class GatheredDecodeAttention:
    """The `DecodeAttention` of distinct sequences, whose cache slots are `paths`, in tree order."""

    def __init__(self, paths: Sequence[Ints]) -> None:
        self._paths = paths
        self._lengths = np.array([len(path) for path in paths])
        shared, own = split_into_blocks(paths, lambda rows, keys: (rows - 1) * keys >= WORTH_SHARING)
        self._blocks = own + sorted(shared)
        self._plans: dict[tuple[object, ...], Plan] = {}  # by the kind of layer

    def __call__(self, query: Tensor, cache: KVCache, scoring: Scoring) -> Tensor:
        rows, heads, _ = query.shape
        kind = (scoring.window, query.shape, cache.keys.shape)
        if kind not in self._plans:
            self._plans[kind] = self._plan(scoring.window, heads, cache)
        batches, sources = self._plans[kind]

        parts, logsumexps = zip(*(batch.attend(query.float(), cache, scoring) for batch in batches), strict=True)
        outputs = parts[0] if len(parts) == 1 else torch.cat(parts)
        if sources.shape[1] == 1 and scoring.sinks is None:
            merged = torch.embedding(outputs, sources)
        else:
            no_result = outputs.new_full((1,), -torch.inf)  # it comes last, where NO_RESULT points
            by_level = torch.cat([*logsumexps, no_result]).take(sources).view(rows, heads, -1)
            weights = attention_sinks.softmax(by_level, scoring.sinks).flatten(0, 1)
            merged = embedding_bag(sources.clamp(min=0), outputs, per_sample_weights=weights, mode="sum")
        return merged.view(rows, heads, -1).to(cache.values.dtype)

    def _plan(self, window: int | None, heads: int, cache: KVCache) -> Plan:
        key_heads = cache.keys.shape[1]
        heads_per_key = heads // key_heads
        folded_heads = np.arange(heads).reshape(key_heads, heads_per_key).T
        levels = self._blocks[-1].level + 1
        sources = np.full((len(self._paths) * heads, levels), NO_RESULT)

        def tensor(array: np.ndarray) -> Tensor:
            return torch.as_tensor(array, device=cache.keys.device)

        batches = []
        results_so_far = 0
        for blocks in _in_batches(self._blocks_within(window)):
            level, first, end, start, stop = (np.array(column)[:, None] for column in zip(*blocks, strict=True))

            rows = first + np.arange((end - first).max())  # [blocks, rows]
            unpadded = np.flatnonzero((rows < end).repeat(heads))
            rows = np.minimum(rows, end - 1)
            queries = (rows[..., None, None] * heads + folded_heads).reshape(len(blocks), -1, key_heads)
            sources[queries.flat[unpadded], level[0, 0]] = results_so_far + unpadded
            results_so_far += queries.size

            positions = start + np.arange((stop - start).max())  # [blocks, keys]
            visible = (positions < stop)[:, None]
            if window is not None:
                is_in_window = positions[:, None] >= self._lengths[rows, None] - window
                visible = (visible & is_in_window).repeat(heads_per_key, axis=1)
            # Padding repeats a real slot, since an unwritten one could hold NaN.
            positions = np.minimum(positions, stop - 1)
            slots = np.stack([self._paths[block.first][at] for block, at in zip(blocks, positions, strict=True)])

            mask = dense_block.additive_mask(tensor(visible[:, None]))
            batches.append(BlockBatch(tensor(queries), tensor(slots), mask))
        return Plan(batches, tensor(sources))

    def _blocks_within(self, window: int | None) -> Iterator[Block]:
        """The blocks, without the keys that have left the window of all their rows."""
        for block in self._blocks:
            if window is not None:
                shortest = self._lengths[block.first : block.end].min()
                block = block._replace(start=max(block.start, shortest - window))
            if block.start < block.stop:
                yield block


def _in_batches(blocks: Iterator[Block]) -> Iterator[list[Block]]:
    """Batches of blocks that are so alike in length that their padding costs less than a call."""
    for _, level in groupby(blocks, lambda block: block.level):
        batch: list[Block] = []
        longest = padding = 0
        for block in sorted(level, key=lambda block: block.start - block.stop):
            length = block.stop - block.start
            padding += longest - length
            if batch and (padding > CALL_COST or len(batch) * longest > MOST_KEYS):
                yield batch
                batch = []
            if not batch:
                longest = length
                padding = 0
            batch.append(block)
        yield batch
