"""Attention of each sequence's last token on its cached keys. A common prefix is read once for all who share it."""

import functools
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from skerry.models import kernels
from skerry.models.forest import Forest
from skerry.models.kernels import Scoring

CALL_COST = 512  # a kernel call costs about as much as reading this many keys
WORTH_SHARING = 256  # key reads that a shared block must save
SHORTEST_SHARED = 40  # a shorter block is cheaper to read again than a level of its own
MOST_KEYS = 2**15  # in one gather


class Block(NamedTuple):
    """Positions `start:stop`, read by rows `first:end`. Blocks of one level have no row in common."""

    level: int
    first: int
    end: int
    start: int
    stop: int


class Batch(NamedTuple):
    """Blocks of one level, padded to one shape. The query heads that share a key head count as more queries."""

    queries: Tensor  # [blocks, rows * query heads a key head, key heads], of indices into rows * heads
    slots: Tensor  # [blocks, keys]
    mask: Tensor  # [blocks, 1, as `queries` (or 1), keys]


class DecodeAttention:
    """`forest` holds the cache slots of distinct sequences. Row i is the last token of sequence i."""

    def __init__(self, forest: Forest) -> None:
        self._paths = forest.sequences
        self._lengths = np.array([len(path) for path in self._paths])
        self._blocks = sorted(self._cut(forest))
        self._plans: dict[tuple[int | None, int, int], tuple[list[Batch], Tensor]] = {}

    def __call__(self, query: Tensor, pool: Tensor, scoring: Scoring) -> Tensor:
        """`query` is [rows, heads, dim]; `pool` is [slots, key heads, key dim + value dim]."""
        (count, heads, dim), key_heads = query.shape, pool.shape[1]
        kind = (scoring.window, heads, key_heads)
        if kind not in self._plans:
            self._plans[kind] = self._plan(*kind, query.device)
        batches, sources = self._plans[kind]
        query, table = query.reshape(-1, dim).float(), pool.flatten(1)
        outputs, logsumexps = [], []
        for queries, slots, mask in batches:
            cached = torch.embedding(table, slots).float().view(*slots.shape, key_heads, -1).transpose(1, 2)
            folded = torch.embedding(query, queries).transpose(1, 2)
            output, logsumexp = kernels.attend(folded, cached[..., :dim], cached[..., dim:], scoring, mask)
            outputs.append(output.transpose(1, 2).flatten(0, 2))
            logsumexps.append(logsumexp.transpose(1, 2).flatten())
        # The last entry stands for a level on which a row has no block.
        weights = torch.cat([*logsumexps, query.new_full((1,), -torch.inf)]).take(sources).softmax(-1)
        merged = embedding_bag(sources.clamp(min=0), torch.cat(outputs), per_sample_weights=weights, mode="sum")
        return merged.view(count, heads, -1).to(pool.dtype)

    def _cut(self, forest: Forest) -> Iterator[Block]:
        covered, levels = np.zeros_like(self._lengths), np.ones_like(self._lengths)
        for first, end, _, stop in forest.segments():
            stop = min(stop, self._lengths[first] - 1)  # every row keeps a block of its own
            length = stop - covered[first]
            if length >= SHORTEST_SHARED and (end - first - 1) * length >= WORTH_SHARING:
                yield Block(levels[first], first, end, covered[first], stop)
                covered[first:end] = stop
                levels[first:end] += 1
        for row, length in enumerate(self._lengths):
            yield Block(0, row, row + 1, covered[row], length)

    def _plan(self, window: int | None, heads: int, key_heads: int, device: torch.device) -> tuple[list[Batch], Tensor]:
        """The batches, and [rows * heads, levels] of where each head's results lie among theirs (-1 for none)."""
        group, tensor = heads // key_heads, functools.partial(torch.as_tensor, device=device)
        folded_heads = np.arange(heads).reshape(key_heads, group).T
        sources = np.full((len(self._paths) * heads, self._blocks[-1].level + 1), -1)
        batches, done = [], 0
        for blocks in self._similar(window):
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
            batches.append(Batch(tensor(queries), tensor(slots), kernels.additive_mask(tensor(visible[:, None]))))
        return batches, tensor(sources)

    def _similar(self, window: int | None) -> Iterator[list[Block]]:
        """Batches in which padding costs less than a call."""
        blocks = self._blocks
        if window is not None:
            blocks = [b._replace(start=max(b.start, self._lengths[b.first : b.end].min() - window)) for b in blocks]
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
