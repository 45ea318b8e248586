"""Attention of each sequence's last token on its cached keys. A common prefix is read once for all who share it."""

import functools
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from skerry.attention import dense_block
from skerry.attention.dense_block import Scoring
from skerry.attention.prefix_tree import PrefixTree

CALL_COST = 1024  # a kernel call costs about as much as reading this many keys
WORTH_SHARING = 2048  # key reads that a shared block must save
MOST_KEYS = 2**15  # in one gather


class Block(NamedTuple):
    """Positions `start:stop`, read by rows `first:end`. Blocks of one level have no row in common."""

    level: int
    first: int
    end: int
    start: int
    stop: int


class KVCache(NamedTuple):
    """One layer's cache, as [slots, key heads, dim]."""

    keys: Tensor
    values: Tensor


class Gathered:
    """Blocks of one level, padded to one shape. The query heads that share a key head count as more queries."""

    def __init__(self, queries: Tensor, slots: Tensor, mask: Tensor) -> None:
        self._queries = queries  # [blocks, rows * query heads a key head, key heads], of indices into rows * heads
        self._slots = slots  # [blocks, keys]
        self._mask = mask  # [blocks, 1, as `queries` (or 1), keys]

    def attend(self, query: Tensor, pool: KVCache, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """An output and its log-sum-exp for each of `queries`."""
        query = torch.embedding(query.flatten(0, 1), self._queries)
        key, value = (
            torch.embedding(part.flatten(1), self._slots).unflatten(2, part.shape[1:]).transpose(1, 2) for part in pool
        )
        output, logsumexp = dense_block.attend(query.transpose(1, 2), key, value, scoring, self._mask)
        return output.transpose(1, 2).flatten(0, 2), logsumexp.transpose(1, 2).flatten()


def cut(forest: PrefixTree, pays: Callable[[int, int], bool]) -> tuple[list[Block], list[Block]]:
    """The shared blocks, depth first, and each row's own. `pays(rows, keys)` says whether to share one."""
    lengths, shared = [len(path) for path in forest.sequences], []
    covered, levels = np.zeros_like(lengths), np.ones_like(lengths)
    for first, end, _, stop in forest.segments():
        stop = min(stop, lengths[first] - 1)  # every row keeps a block of its own
        if end - first > 1 and stop > covered[first] and pays(end - first, stop - covered[first]):
            shared.append(Block(levels[first], first, end, covered[first], stop))
            covered[first:end] = stop
            levels[first:end] += 1
    return shared, [Block(0, row, row + 1, covered[row], length) for row, length in enumerate(lengths)]


class DecodeAttention:
    """`forest` holds the cache slots of distinct sequences. Row i is the last token of sequence i."""

    def __init__(self, forest: PrefixTree) -> None:
        self._paths = forest.sequences
        self._lengths = np.array([len(path) for path in self._paths])
        shared, own = cut(forest, lambda rows, keys: (rows - 1) * keys >= WORTH_SHARING)
        self._blocks = own + sorted(shared)
        self._plans: dict[tuple[object, ...], tuple[list[Gathered], Tensor]] = {}

    def __call__(self, query: Tensor, pool: KVCache, scoring: Scoring) -> Tensor:
        """`query` is [rows, heads, dim]."""
        (count, heads, _), kind = query.shape, (scoring.window, query.shape, pool.keys.shape)
        if kind not in self._plans:
            self._plans[kind] = self._plan(scoring.window, heads, pool)
        batches, sources = self._plans[kind]
        parts = [batch.attend(query.float(), pool, scoring) for batch in batches]
        outputs = parts[0][0] if len(parts) == 1 else torch.cat([output for output, _ in parts])
        if sources.shape[1] > 1:
            # The last entry stands for a level on which a row has no block.
            logsumexps = [*(part for _, part in parts), outputs.new_full((1,), -torch.inf)]
            weights = torch.cat(logsumexps).take(sources).softmax(-1)
            outputs = embedding_bag(sources.clamp(min=0), outputs, per_sample_weights=weights, mode="sum")
        else:
            outputs = torch.embedding(outputs, sources)
        return outputs.view(count, heads, -1).to(pool.values.dtype)

    def _plan(self, window: int | None, heads: int, pool: KVCache) -> tuple[list[Gathered], Tensor]:
        """The batches, and [rows * heads, levels] of where each head's results lie among theirs (-1 for none)."""
        key_heads = pool.keys.shape[1]
        group, tensor = heads // key_heads, functools.partial(torch.as_tensor, device=pool.keys.device)
        folded_heads = np.arange(heads).reshape(key_heads, group).T
        sources = np.full((len(self._paths) * heads, self._blocks[-1].level + 1), -1)
        batches, done, left = list[Gathered](), 0, self._blocks
        if window is not None:
            left = [b._replace(start=max(b.start, self._lengths[b.first : b.end].min() - window)) for b in left]
        for blocks in _similar(left):
            level, first, end, start, stop = (np.array(column)[:, None] for column in zip(*blocks, strict=True))
            rows, positions = first + np.arange((end - first).max()), start + np.arange((stop - start).max())
            real = np.flatnonzero((rows < end).repeat(heads))
            rows, visible = np.minimum(rows, end - 1), (positions < stop)[:, None]
            queries = (rows[..., None, None] * heads + folded_heads).reshape(len(blocks), -1, key_heads)
            sources[queries.flat[real], level[0, 0]] = done + real
            done += queries.size
            if window is not None:
                visible = (visible & (positions[:, None] >= self._lengths[rows, None] - window)).repeat(group, axis=1)
            # Padding repeats a real slot, since an unwritten one could hold NaN.
            positions = np.minimum(positions, stop - 1)
            slots = np.stack([self._paths[block.first][at] for block, at in zip(blocks, positions, strict=True)])
            batches.append(
                Gathered(tensor(queries), tensor(slots), dense_block.additive_mask(tensor(visible[:, None])))
            )
        return batches, tensor(sources)


def _similar(blocks: list[Block]) -> Iterator[list[Block]]:
    """Batches in which padding costs less than a call."""
    for _, level in groupby((block for block in blocks if block.start < block.stop), lambda block: block.level):
        batch: list[Block] = []
        longest = padding = 0
        for block in sorted(level, key=lambda block: block.start - block.stop):
            padding += longest - (block.stop - block.start)
            if batch and (padding > CALL_COST or len(batch) * longest > MOST_KEYS):
                yield batch
                batch = []
            if not batch:
                longest, padding = block.stop - block.start, 0
            batch.append(block)
        yield batch
