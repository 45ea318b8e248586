"""Attention of each sequence's last token on its cached keys. A common prefix is read once for all who share it."""

import functools
import warnings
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
        self.queries = queries  # [blocks, rows * query heads a key head, key heads], of indices into rows * heads
        self._slots = slots  # [blocks, keys]
        self._mask = mask  # [blocks, 1, as `queries` (or 1), keys]

    def attend(self, query: Tensor, pool: Pool, scoring: Scoring, merged: bool) -> tuple[Tensor, Tensor | None]:
        """An output for each of `queries`, and if it is to be `merged`, its log-sum-exp."""
        key, value = (
            torch.embedding(part.flatten(1), self._slots).unflatten(2, part.shape[1:]).transpose(1, 2) for part in pool
        )
        output, logsumexp = kernels.attend(query.transpose(1, 2), key, value, scoring, self._mask)
        return output.transpose(1, 2).flatten(0, 2), logsumexp.transpose(1, 2).flatten()


class InPlace(Gathered):
    """For blocks of one row on a CPU: sparse products read the cache where it lies, in half the time of a gather."""

    def __init__(self, queries: Tensor, slots: Tensor, mask: Tensor, pool: Pool) -> None:
        self.queries, self._width = queries, slots.shape[1]
        shape, key_heads = (*queries.shape, self._width), queries.shape[2]
        self._reads = (slots[:, None, None] * key_heads + torch.arange(key_heads)[:, None]).expand(shape).flatten()
        self._starts = torch.arange(queries.numel() + 1) * self._width
        biases, size = mask.transpose(1, 2).expand(shape).flatten(), (queries.numel(), len(pool.keys) * key_heads)
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            self._pattern = torch.sparse_csr_tensor(self._starts, self._reads, biases, size, check_invariants=False)

    def attend(self, query: Tensor, pool: Pool, scoring: Scoring, merged: bool) -> tuple[Tensor, Tensor | None]:
        keys, values = (part.flatten(0, 1) for part in pool)
        scores = torch.sparse.sampled_addmm(self._pattern, query.flatten(0, 2), keys.T, alpha=scoring.scale)
        scores = scores.values().view(-1, self._width)
        weights = scores.softmax(-1).to(values.dtype).flatten()
        output = torch.embedding_bag(values, self._reads, self._starts[:-1], per_sample_weights=weights)[0]
        return output, scores.logsumexp(-1) if merged else None


class DecodeAttention:
    """`forest` holds the cache slots of distinct sequences. Row i is the last token of sequence i."""

    def __init__(self, forest: Forest) -> None:
        self._paths = forest.sequences
        self._lengths = np.array([len(path) for path in self._paths])
        self._blocks = sorted(self._cut(forest))
        self._plans: dict[tuple[object, ...], tuple[list[Gathered], Tensor]] = {}

    def __call__(self, query: Tensor, pool: Pool, scoring: Scoring) -> Tensor:
        """`query` is [rows, heads, dim]."""
        (count, heads, dim), in_place = query.shape, kernels.is_fused(query, pool.values, scoring)
        kind = (scoring.window, heads, pool.keys.shape, in_place)
        if kind not in self._plans:
            self._plans[kind] = self._plan(scoring.window, heads, pool, in_place)
        batches, sources = self._plans[kind]
        query, merged = query.reshape(-1, dim).float(), sources.shape[1] > 1
        parts = [batch.attend(torch.embedding(query, batch.queries), pool, scoring, merged) for batch in batches]
        outputs = parts[0][0] if len(parts) == 1 else torch.cat([output for output, _ in parts])
        if merged:
            # The last entry stands for a level on which a row has no block.
            logsumexps = [*(part for _, part in parts if part is not None), query.new_full((1,), -torch.inf)]
            weights = torch.cat(logsumexps).take(sources).softmax(-1)
            outputs = embedding_bag(sources.clamp(min=0), outputs.float(), per_sample_weights=weights, mode="sum")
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

    def _plan(self, window: int | None, heads: int, pool: Pool, in_place: bool) -> tuple[list[Gathered], Tensor]:
        """The batches, and [rows * heads, levels] of where each head's results lie among theirs (-1 for none)."""
        key_heads = pool.keys.shape[1]
        group, tensor = heads // key_heads, functools.partial(torch.as_tensor, device=pool.keys.device)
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
            layout = (tensor(queries), tensor(slots), kernels.additive_mask(tensor(visible[:, None])))
            batches.append(InPlace(*layout, pool) if in_place and not level[0, 0] else Gathered(*layout))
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
