"""Attention of each sequence's last token on its cached keys. A common prefix is read once for all who share it."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skerry.models import kernels
from skerry.models.forest import Forest
from skerry.models.kernels import Scoring

CALL_COST = 512  # a kernel call costs about as much as reading this many keys
WORTH_SHARING = 256  # key reads that a shared block must save
MOST_KEYS = 2**15  # in one gather


class Block(NamedTuple):
    """Positions `start:stop`, read by rows `first:end`. Blocks of one level have no row in common."""

    level: int
    first: int
    end: int
    start: int
    stop: int


class Batch(NamedTuple):
    """Blocks of one level, padded to one shape."""

    rows: Tensor  # [blocks, rows]
    slots: Tensor  # [blocks, keys]
    mask: Tensor  # [blocks, 1, rows * query heads a key head (or 1), keys]


class DecodeAttention:
    """`forest` holds the cache slots of distinct sequences. Row i is the last token of sequence i."""

    def __init__(self, forest: Forest) -> None:
        self._paths = forest.sequences
        self._lengths = np.array([len(path) for path in self._paths])
        self._blocks = sorted(self._cut(forest))
        self._plans: dict[tuple[int | None, int], tuple[list[Batch], Tensor]] = {}

    def __call__(self, query: Tensor, pool: Tensor, scoring: Scoring) -> Tensor:
        """`query` is [rows, heads, dim]; `pool` is [slots, key heads, key dim + value dim]."""
        count, heads, dim = query.shape
        key_heads = pool.shape[1]
        kind = (scoring.window, heads // key_heads)
        if kind not in self._plans:
            self._plans[kind] = self._plan(*kind, query)
        batches, sources = self._plans[kind]
        query = query.reshape(count, key_heads, -1, dim)
        outputs, logsumexps = [], []
        for rows, slots, mask in batches:
            cached = pool.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)
            folded = query[rows].transpose(1, 2).flatten(2, 3)
            output, logsumexp = kernels.attend(folded, cached[..., :dim], cached[..., dim:], scoring, mask)
            outputs.append(output.unflatten(2, (rows.shape[1], -1)).transpose(1, 2).reshape(rows.numel(), heads, -1))
            logsumexps.append(logsumexp.unflatten(2, (rows.shape[1], -1)).transpose(1, 2).reshape(rows.numel(), heads))
        if len(batches) == 1:
            return outputs[0][sources[0]].to(query.dtype)
        logsumexps.append(logsumexps[0].new_full((1, heads), -torch.inf))  # for rows with no block on a level
        weights = torch.cat(logsumexps)[sources].softmax(0)
        return (torch.cat(outputs)[sources] * weights[..., None]).sum(0).to(query.dtype)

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

    def _plan(self, window: int | None, group: int, like: Tensor) -> tuple[list[Batch], Tensor]:
        """The batches, and [levels, rows] of where each row's results lie among theirs (-1 for none)."""
        sources = np.full((self._blocks[-1].level + 1, len(self._paths)), -1)
        batches, done = [], 0
        for blocks in self._similar(window):
            level, first, end, start, stop = (np.array(column)[:, None] for column in zip(*blocks, strict=True))
            rows, positions = first + np.arange((end - first).max()), start + np.arange((stop - start).max())
            real = rows < end
            sources[level[0, 0], rows[real]] = done + np.flatnonzero(real)
            done += rows.size
            rows, visible = np.minimum(rows, end - 1), (positions < stop)[:, None]
            if window is not None:
                visible = (visible & (positions[:, None] >= self._lengths[rows, None] - window)).repeat(group, axis=1)
            # Padding repeats a real slot, since an unwritten one could hold NaN.
            slots = np.stack(
                [self._paths[b.first][at] for b, at in zip(blocks, np.minimum(positions, stop - 1), strict=True)]
            )
            mask = kernels.additive_mask(torch.as_tensor(visible[:, None], device=like.device), like.dtype)
            batches.append(
                Batch(torch.as_tensor(rows, device=like.device), torch.as_tensor(slots, device=like.device), mask)
            )
        return batches, torch.as_tensor(sources, device=like.device)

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
