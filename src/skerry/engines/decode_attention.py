"""Attention of each sequence's last token on its cached keys. A common prefix is read once for all who share it."""

import functools
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from skerry.models import compiled, kernels
from skerry.models.forest import Forest, Ints
from skerry.models.kernels import Scoring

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


class Pool(NamedTuple):
    """One layer's cache, as [slots, key heads, dim]."""

    keys: Tensor
    values: Tensor


class Gathered:
    """Blocks of one level, padded to one shape. The query heads that share a key head count as more queries."""

    def __init__(self, queries: Tensor, slots: Tensor, mask: Tensor) -> None:
        self._queries = queries  # [blocks, rows * query heads a key head, key heads], of indices into rows * heads
        self._slots = slots  # [blocks, keys]
        self._mask = mask  # [blocks, 1, as `queries` (or 1), keys]

    def attend(self, query: Tensor, pool: Pool, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """An output and its log-sum-exp for each of `queries`."""
        query = torch.embedding(query.flatten(0, 1), self._queries)
        key, value = (
            torch.embedding(part.flatten(1), self._slots).unflatten(2, part.shape[1:]).transpose(1, 2) for part in pool
        )
        output, logsumexp = kernels.attend(query.transpose(1, 2), key, value, scoring, self._mask)
        return output.transpose(1, 2).flatten(0, 2), logsumexp.transpose(1, 2).flatten()


class InPlace:
    """The rows' own blocks, on a CPU: a compiled loop reads the cache where it lies, with no gather and no padding."""

    def __init__(self, paths: list[Ints], loops: Any) -> None:
        self._reads, self._loops = (np.concatenate(paths), np.cumsum([0, *map(len, paths)])), loops

    def attend(self, query: Tensor, pool: Pool, scoring: Scoring) -> tuple[Tensor, Tensor]:
        output, logsumexp = self._loops.attend(query * scoring.scale, *pool, *self._reads)
        return output.flatten(0, 1), logsumexp.flatten()


class DecodeAttention:
    """`forest` holds the cache slots of distinct sequences. Row i is the last token of sequence i."""

    def __init__(self, forest: Forest) -> None:
        self._paths = forest.sequences
        self._lengths = np.array([len(path) for path in self._paths])
        self._blocks = sorted(self._cut(forest))
        self._plans: dict[tuple[object, ...], tuple[list[Gathered | InPlace], Tensor]] = {}

    def __call__(self, query: Tensor, pool: Pool, scoring: Scoring) -> Tensor:
        """`query` is [rows, heads, dim]."""
        (count, heads, _), is_fused = query.shape, kernels.is_fused(query, pool.values, scoring)
        kind = (scoring.window, query.shape, pool.keys.shape, is_fused)
        if kind not in self._plans:
            loops = is_fused and compiled.loops("decode", query)
            self._plans[kind] = self._plan(scoring.window, heads, pool, loops)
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

    def _cut(self, forest: Forest) -> Iterator[Block]:
        covered, levels = np.zeros_like(self._lengths), np.ones_like(self._lengths)
        for first, end, _, stop in forest.segments():
            stop = min(stop, self._lengths[first] - 1)  # every row keeps a block of its own
            if (end - first - 1) * (stop - covered[first]) >= WORTH_SHARING:
                yield Block(levels[first], first, end, covered[first], stop)
                covered[first:end] = stop
                levels[first:end] += 1
        for row, length in enumerate(self._lengths):
            yield Block(0, row, row + 1, covered[row], length)

    def _plan(self, window: int | None, heads: int, pool: Pool, loops: Any) -> tuple[list[Gathered | InPlace], Tensor]:
        """The batches, and [rows * heads, levels] of where each head's results lie among theirs (-1 for none)."""
        key_heads = pool.keys.shape[1]
        group, tensor = heads // key_heads, functools.partial(torch.as_tensor, device=pool.keys.device)
        folded_heads = np.arange(heads).reshape(key_heads, group).T
        sources = np.full((len(self._paths) * heads, self._blocks[-1].level + 1), -1)
        batches, done, left = list[Gathered | InPlace](), 0, self._blocks
        if window is not None:
            left = [b._replace(start=max(b.start, self._lengths[b.first : b.end].min() - window)) for b in left]
        if loops:
            own, left, done = left[: len(self._paths)], left[len(self._paths) :], len(sources)
            batches.append(InPlace([self._paths[b.first][b.start : b.stop] for b in own], loops))
            sources[:, 0] = np.arange(done)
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
            batches.append(Gathered(tensor(queries), tensor(slots), kernels.additive_mask(tensor(visible[:, None]))))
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
