"""Compiled CPU loops for decoding, whose time goes to reading the weights and the cache."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from skerry.kernels.aligned_memory import CACHE_LINE, aligned, aligned_like
from skerry.kernels.common import MASK_VALUE, Array, Ints
from skerry.kernels.jit import as_array, as_tensor, exp, inlined, kernel, prefetch, to_element, to_fp32

KEYS_AHEAD = 8
FEW_ROWS = 18  # up to this many, a product mostly waits for memory


def linears(x: Tensor, layers: Sequence[tuple[Array, Tensor | None]]) -> list[Tensor]:
    """The outputs of fp32 linear layers, each given as its weight and bias, for an `x` with few rows.

    Libraries read a weight from memory and then compute with it. This does both at once.
    """
    inputs = as_array(x)
    jobs = 2 * torch.get_num_threads()
    products = []
    rows = inputs.reshape(-1, inputs.shape[-1])
    for weight, bias in layers:
        output = aligned((len(rows), len(weight)), rows.dtype)
        outputs_per_job = 4 * -(-len(weight) // (4 * jobs))
        _linear(jobs, outputs_per_job, rows, weight, output)
        product = torch.from_numpy(output.reshape(*inputs.shape[:-1], len(weight)))
        products.append(product if bias is None else product.add_(bias))
    return products


@kernel
def _linear(job: int, share: int, x: Array, w: Array, y: Array) -> None:
    """`y = x @ w.T`, for this job's `share` of the output features.

    It computes a tile of three rows (p, q, r) by four features (a, b, c, d) at a time. Those sums and their inputs
    fill the 16 vector registers of AVX2.
    """
    tiles = (len(x) + 2) // 3
    last = len(w) - 1
    if len(x) <= FEW_ROWS:  # the hardware fetches four long streams twice as fast as it follows hints
        step, apart, lines = 1, share // 4, 0
    else:
        step, apart, lines = 4, 1, 4 * w.strides[0] // CACHE_LINE // tiles + 1
    for first in range(job * share, min(len(w), job * share + share // 4 * step), step):
        a, b, c, d = first, min(first + apart, last), min(first + 2 * apart, last), min(first + 3 * apart, last)
        for tile in range(tiles):
            for line in range(tile * lines, (tile + 1) * lines):
                prefetch(w, (first + 4) * w.strides[0] + line * CACHE_LINE)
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


def attend(
    query: Tensor,  # [rows, heads, head_dim]
    keys: Tensor,  # [cache slots, key_heads, head_dim]
    values: Tensor,
    scale: float,
    slots: Ints,
    starts: Ints,  # [rows + 1]
    so_far: tuple[Array, Array] | None,
) -> Tensor:
    """The attention of each row i on the keys at `slots[starts[i]:starts[i + 1]]`.

    `so_far` is the output and log-sum-exp on its other keys, if it has any.
    """
    queries = as_array(query)
    cache = as_array(keys), as_array(values)
    rows, heads, dim = queries.shape
    key_heads = keys.shape[1]
    output, logsumexp = so_far or (aligned_like(queries), np.full((rows, heads), MASK_VALUE, np.float32))
    run = _attend(heads // key_heads, dim)
    run(rows * key_heads, queries, *cache, np.float32(scale), slots, starts, output, logsumexp)
    return as_tensor(output)


@functools.cache
def _attend(group: int, dim: int) -> Callable[..., None]:
    """The loop for `group` query heads a key head, each `dim` wide. With those as constants, it is unrolled.

    A job is one row's key head h. It takes four keys (a, b, c, d) at a time.
    """

    @kernel
    def run(
        job: int,
        query: Array,
        keys: Array,
        values: Array,
        scale: np.float32,
        slots: Ints,
        starts: Ints,
        output: Array,
        logsumexp: Array,
    ) -> None:
        row, h = job // keys.shape[1], job % keys.shape[1]
        start = starts[row]
        count = starts[row + 1] - start
        scores = np.empty((group, count + 3), np.float32)
        sums = np.empty((group, dim), np.float32)
        queries = np.empty((group, dim), np.float32)
        for g in range(group):
            for k in range(dim):
                queries[g, k] = to_fp32(query[row, h * group + g, k]) * scale
        for j in range(0, count, 4):
            a, b, c, d = _four(keys, h, slots, start + j, start + count - 1)
            for g in range(group):
                sa = sb = sc = sd = np.float32(0)
                for k in range(dim):
                    x = queries[g, k]
                    sa, sb = sa + x * to_fp32(keys[a, h, k]), sb + x * to_fp32(keys[b, h, k])
                    sc, sd = sc + x * to_fp32(keys[c, h, k]), sd + x * to_fp32(keys[d, h, k])
                scores[g, j], scores[g, j + 1], scores[g, j + 2], scores[g, j + 3] = sa, sb, sc, sd
        for g in range(group):
            peak = earlier = logsumexp[row, h * group + g]
            for j in range(count):
                peak = scores[g, j] if scores[g, j] > peak else peak
            total = earlier = np.float32(np.exp(earlier - peak))
            for j in range(count):
                scores[g, j] = exp(scores[g, j] - peak)
                total += scores[g, j]
            for j in range(count + 3):
                scores[g, j] = scores[g, j] / total if j < count else np.float32(0)
            for k in range(dim):
                sums[g, k] = to_fp32(output[row, h * group + g, k]) * (earlier / total) if earlier else np.float32(0)
        for j in range(0, count, 4):
            a, b, c, d = _four(values, h, slots, start + j, start + count - 1)
            for g in range(group):
                sa, sb, sc, sd = scores[g, j], scores[g, j + 1], scores[g, j + 2], scores[g, j + 3]
                for k in range(dim):
                    x = sums[g, k] + sa * to_fp32(values[a, h, k]) + sb * to_fp32(values[b, h, k])
                    sums[g, k] = x + sc * to_fp32(values[c, h, k]) + sd * to_fp32(values[d, h, k])
        for g in range(group):
            for k in range(dim):
                output[row, h * group + g, k] = to_element(sums[g, k], output)

    return run


@inlined
def _four(cache: Array, head: int, slots: Ints, at: int, last: int) -> tuple[int, int, int, int]:
    """Four slots from `at` on, padded with the last. Later ones are prefetched: no hardware could guess them."""
    for later in range(at + KEYS_AHEAD, at + KEYS_AHEAD + 4):
        for byte in range(head * cache.strides[1], (head + 1) * cache.strides[1], CACHE_LINE):
            prefetch(cache, slots[min(later, last)] * cache.strides[0] + byte)
    return slots[at], slots[min(at + 1, last)], slots[min(at + 2, last)], slots[min(at + 3, last)]
