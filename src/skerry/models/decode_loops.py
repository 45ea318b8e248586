"""Compiled CPU loops for decoding, whose time goes to reading the weights and the cache."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skerry.models.forest import Ints
from skerry.models.jit import exp, inlined, kernel, prefetch, wide

LINE = 64  # bytes in a cache line
KEYS_AHEAD = 8


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For few rows. Libraries read a weight from memory and then compute with it; this does both at once."""
    count, rows = weight.shape[0], x.numpy().reshape(-1, x.shape[-1])
    output, share = np.empty((len(rows), count), np.float32), 4 * -(-count // (12 * torch.get_num_threads()))
    _linear(-(-count // share), share, np.ascontiguousarray(rows), weight, output)
    product = torch.from_numpy(output.reshape(*x.shape[:-1], count))
    return product if bias is None else product.add_(bias)


@kernel
def _linear(job: int, share: int, x: Any, w: Any, y: Any) -> None:
    # A tile of 3 by 4 sums, with its inputs, fills the 16 vector registers of AVX2.
    tiles = (len(x) + 2) // 3
    lines = 4 * w.strides[0] // LINE // max(tiles, 1) + 1
    for first in range(job * share, min(len(w), (job + 1) * share), 4):
        a, b, c, d = first, min(first + 1, len(w) - 1), min(first + 2, len(w) - 1), min(first + 3, len(w) - 1)
        for tile in range(tiles):
            for line in range(tile * lines, (tile + 1) * lines):
                prefetch(w, (first + 4) * w.strides[0] + line * LINE)
            p, q, r = 3 * tile, min(3 * tile + 1, len(x) - 1), min(3 * tile + 2, len(x) - 1)
            pa = pb = pc = pd = qa = qb = qc = qd = ra = rb = rc = rd = np.float32(0)
            for k in range(x.shape[1]):
                pa, qa, ra = pa + x[p, k] * w[a, k], qa + x[q, k] * w[a, k], ra + x[r, k] * w[a, k]
                pb, qb, rb = pb + x[p, k] * w[b, k], qb + x[q, k] * w[b, k], rb + x[r, k] * w[b, k]
                pc, qc, rc = pc + x[p, k] * w[c, k], qc + x[q, k] * w[c, k], rc + x[r, k] * w[c, k]
                pd, qd, rd = pd + x[p, k] * w[d, k], qd + x[q, k] * w[d, k], rd + x[r, k] * w[d, k]
            y[r, a], y[r, b], y[r, c], y[r, d] = ra, rb, rc, rd
            y[q, a], y[q, b], y[q, c], y[q, d] = qa, qb, qc, qd
            y[p, a], y[p, b], y[p, c], y[p, d] = pa, pb, pc, pd


def attend(query: Tensor, keys: Tensor, values: Tensor, slots: Ints, starts: Ints) -> tuple[Tensor, Tensor]:
    """Output and log-sum-exp of scaled query i on `slots[starts[i]:starts[i + 1]]`. Tensors are [any, heads, dim]."""
    (rows, heads, dim), key_heads = query.shape, keys.shape[1]
    output, logsumexp = query.new_empty(query.shape), query.new_empty(rows, heads)
    _attend(heads // key_heads, dim)(
        rows * key_heads, query.contiguous(), keys, values, slots, starts, output, logsumexp
    )
    return output, logsumexp


@functools.cache
def _attend(group: int, dim: int) -> Callable[..., None]:
    """With these two as constants, the inner loops are unrolled."""

    @kernel
    def run(job: int, query: Any, keys: Any, values: Any, slots: Any, starts: Any, output: Any, logsumexp: Any) -> None:
        row, h = job // keys.shape[1], job % keys.shape[1]
        start, count = starts[row], starts[row + 1] - starts[row]
        scores, sums = np.empty((group, count + 3), np.float32), np.zeros((group, dim), np.float32)
        for j in range(0, count, 4):
            a, b, c, d = _four(keys, h, slots, start + j, start + count - 1)
            for g in range(group):
                sa = sb = sc = sd = np.float32(0)
                for k in range(dim):
                    x = query[row, h * group + g, k]
                    sa, sb = sa + x * wide(keys[a, h, k]), sb + x * wide(keys[b, h, k])
                    sc, sd = sc + x * wide(keys[c, h, k]), sd + x * wide(keys[d, h, k])
                scores[g, j], scores[g, j + 1], scores[g, j + 2], scores[g, j + 3] = sa, sb, sc, sd
        for g in range(group):
            peak, total = scores[g, 0], np.float32(0)
            for j in range(count):
                peak = scores[g, j] if scores[g, j] > peak else peak
            for j in range(count):
                scores[g, j] = exp(scores[g, j] - peak)
                total += scores[g, j]
            for j in range(count + 3):
                scores[g, j] = scores[g, j] / total if j < count else np.float32(0)
            logsumexp[row, h * group + g] = peak + np.log(total)
        for j in range(0, count, 4):
            a, b, c, d = _four(values, h, slots, start + j, start + count - 1)
            for g in range(group):
                sa, sb, sc, sd = scores[g, j], scores[g, j + 1], scores[g, j + 2], scores[g, j + 3]
                for k in range(dim):
                    x = sums[g, k] + sa * wide(values[a, h, k]) + sb * wide(values[b, h, k])
                    sums[g, k] = x + sc * wide(values[c, h, k]) + sd * wide(values[d, h, k])
        for g in range(group):
            for k in range(dim):
                output[row, h * group + g, k] = sums[g, k]

    return run


@inlined
def _four(cache: Any, head: int, slots: Any, at: int, last: int) -> Any:
    """The slots from `at` on, padded with the last. Later ones are prefetched, since no hardware could guess them."""
    for later in range(at + KEYS_AHEAD, at + KEYS_AHEAD + 4):
        for byte in range(head * cache.strides[1], (head + 1) * cache.strides[1], LINE):
            prefetch(cache, slots[min(later, last)] * cache.strides[0] + byte)
    return slots[at], slots[min(at + 1, last)], slots[min(at + 2, last)], slots[min(at + 3, last)]
