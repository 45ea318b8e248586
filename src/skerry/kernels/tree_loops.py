"""Tree attention as compiled CPU loops. A block of queries goes along its own paths, a chunk of keys at a time.

The query heads that share a key head count as more queries, here called lanes. Scores are [keys, lanes].
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from skerry.attention.dense_block import HIDDEN
from skerry.attention.prefix_tree import Ints
from skerry.kernels.aligned_memory import aligned_like
from skerry.kernels.jit import (
    TILE_COLUMNS,
    TILE_ROWS,
    array,
    exp,
    helper,
    inlined,
    kernel,
    multiply_tile,
    stored,
    tensor,
    wide,
)

LANES, KEYS = 48, 96  # in a block and a chunk, which so stay in the nearest caches
LEAST_SCORE = -60  # below the highest. Lower ones change no fp32 sum, and would turn into slow denormal numbers


class Layout(NamedTuple):
    """Key j is seen by queries `first[j]:end[j]`, as long as it is less than `window` positions back."""

    first: Ints
    end: Ints
    after: Ints  # a later key. No query past `end[j]` sees any before that
    slots: Ints  # where each key and value lies
    key_positions: Ints
    positions: Ints
    window: int


def fits(query: Tensor) -> bool:
    return query.shape[-1] % TILE_COLUMNS == 0


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, layout: Layout) -> tuple[Any, Any]:
    """Output and log-sum-exp, as arrays. Tensors are [tokens, heads, dim]. A query that sees no key gets `HIDDEN`."""
    queries, keys, values = array(query), array(key), array(value)
    output, logsumexp = aligned_like(queries), np.empty(queries.shape[:2], np.float32)
    blocks = -(-logsumexp.size // keys.shape[1] // LANES)
    _forward(blocks * keys.shape[1], queries, keys, values, output, logsumexp, np.float32(scale), layout)
    return output, logsumexp


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, layout: Layout) -> Tensor:
        output, logsumexp = map(tensor, attend(query, key, value, scale, layout))
        ctx.save_for_backward(query, key, value, output, logsumexp)
        ctx.scale, ctx.layout = np.float32(scale), layout
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, *others), threads = map(array, (*ctx.saved_tensors, grad)), torch.get_num_threads()
        # Jobs that share a key head each add up their own part of its gradient.
        parts = threads // math.gcd(threads, key.shape[1])
        grad_query, by_part = aligned_like(query), torch.zeros(parts, 2, *key.shape)
        _backward(parts * key.shape[1], query, key, *others, grad_query, array(by_part), ctx.scale, ctx.layout)
        return tensor(grad_query), *by_part.sum(0), None, None


@kernel
def _forward(job: int, query: Any, key: Any, value: Any, output: Any, logsumexp: Any, scale: Any, layout: Any) -> None:
    block, h, dim, group = job // key.shape[1], job % key.shape[1], key.shape[2], query.shape[1] // key.shape[1]
    (path, places), (_, queries) = _path(block, group, layout), _by_lane(query, block, h, group, scale)
    rows, room, sums = _zeros(KEYS, dim), _zeros(KEYS, LANES), _zeros(LANES, dim)
    peak, higher, total = _zeros(1, LANES)[0], _zeros(1, LANES)[0], _zeros(1, LANES)[0]
    for lane in range(LANES):
        peak[lane] = higher[lane] = HIDDEN
    for start in range(0, len(path), KEYS):
        chunk, slots = path[start : start + KEYS], places[start : start + KEYS]
        scores = _multiply(room, _gather(key, slots, h, rows), queries)
        _hide(scores, chunk, block, group, layout)
        for j in range(len(scores)):
            for lane in range(LANES):
                higher[lane] = scores[j, lane] if scores[j, lane] > higher[lane] else higher[lane]
        for lane in range(LANES):
            if higher[lane] > peak[lane]:
                fade, peak[lane] = _odds(peak[lane] - higher[lane]), higher[lane]
                total[lane] *= fade
                for k in range(dim):
                    sums[lane, k] *= fade
        for j in range(len(scores)):
            for lane in range(LANES):
                scores[j, lane] = _odds(scores[j, lane] - peak[lane])
                total[lane] += scores[j, lane]
        _multiply(sums, scores.T, _gather(value, slots, h, rows), True)
    for lane in range(min(LANES, len(query) * group - block * LANES)):
        (token, head), odds = _place(block, lane, h, group), max(total[lane], np.float32(1))  # less only with no key
        logsumexp[token, head], share = peak[lane] + math.log(odds), np.float32(1) / odds
        for k in range(dim):
            output[token, head, k] = stored(sums[lane, k] * share, output)


@kernel
def _backward(
    job: int,
    query: Any,
    key: Any,
    value: Any,
    output: Any,
    logsumexp: Any,
    grad: Any,
    grad_query: Any,
    by_part: Any,
    scale: Any,
    layout: Any,
) -> None:
    part, h, dim, group = job // key.shape[1], job % key.shape[1], key.shape[2], query.shape[1] // key.shape[1]
    rows, rooms = _zeros(KEYS, dim), (_zeros(KEYS, LANES), _zeros(KEYS, LANES))
    for block in range(part, -(-len(query) * group // LANES), len(by_part)):
        (path, places), count = _path(block, group, layout), min(LANES, len(query) * group - block * LANES)
        queries, queries_across = _by_lane(query, block, h, group, scale)
        grads, grads_across = _by_lane(grad, block, h, group, np.float32(1))
        sums, offsets = _zeros(LANES, dim), _zeros(2, LANES)
        for lane in range(count):
            (token, head), along = _place(block, lane, h, group), np.float32(0)
            for k in range(dim):
                along += grads[lane, k] * wide(output[token, head, k])
            offsets[0, lane], offsets[1, lane] = logsumexp[token, head], along
        for start in range(0, len(path), KEYS):
            chunk, slots = path[start : start + KEYS], places[start : start + KEYS]
            slopes = _multiply(rooms[0], _gather(value, slots, h, rows), grads_across)
            keys = _gather(key, slots, h, rows)
            weights = _multiply(rooms[1], keys, queries_across)
            _hide(weights, chunk, block, group, layout)
            for j in range(len(keys)):
                for lane in range(LANES):
                    weights[j, lane] = _odds(weights[j, lane] - offsets[0, lane])
                    slopes[j, lane] = (slopes[j, lane] - offsets[1, lane]) * weights[j, lane]
            _multiply(sums, slopes.T, keys, True)
            _scatter(_multiply(rows, slopes, queries), slots, h, by_part[part, 0])
            _scatter(_multiply(rows, weights, grads), slots, h, by_part[part, 1])
        for lane in range(count):
            token, head = _place(block, lane, h, group)
            for k in range(dim):
                grad_query[token, head, k] = stored(sums[lane, k] * scale, grad_query)


@helper
def _path(block: int, group: int, layout: Any) -> Any:
    """The keys that any of the block's lanes sees, and their slots."""
    first, end, after, slots, key_positions, positions, window = layout
    top, bottom = block * LANES // group, min(len(positions), -(-(block + 1) * LANES // group))
    lowest, found, size, j = positions[top], np.empty((2, len(first)), np.int64), 0, 0
    for token in range(top, bottom):
        lowest = min(lowest, positions[token])
    while j < len(first) and first[j] < bottom:
        found[0, size], found[1, size] = j, slots[j]
        size += (end[j] > top) & (lowest - key_positions[j] < window)
        j = j + 1 if end[j] > top else after[j]
    return found[0, :size], found[1, :size]


@inlined
def _place(block: int, lane: int, h: int, group: int) -> tuple[int, int]:
    """A lane's token and head."""
    return (block * LANES + lane) // group, h * group + (block * LANES + lane) % group


@helper
def _by_lane(source: Any, block: int, h: int, group: int, scale: Any) -> Any:
    """[lanes, dim] and its transpose. Lanes past the last token are zero."""
    rows, across = _zeros(LANES, source.shape[2]), _zeros(source.shape[2], LANES)
    for lane in range(min(LANES, len(source) * group - block * LANES)):
        token, head = _place(block, lane, h, group)
        for k in range(source.shape[2]):
            rows[lane, k] = wide(source[token, head, k]) * scale
    for k in range(source.shape[2]):
        for lane in range(LANES):
            across[k, lane] = rows[lane, k]
    return rows, across


@helper
def _gather(source: Any, slots: Any, h: int, rows: Any) -> Any:
    """These rows of one head, with the last repeated to fill a tile."""
    size = len(slots) + -len(slots) % TILE_ROWS
    for j in range(size):
        slot = slots[min(j, len(slots) - 1)]
        for k in range(source.shape[2]):
            rows[j, k] = wide(source[slot, h, k])
    return rows[:size]


@helper
def _hide(scores: Any, chunk: Any, block: int, group: int, layout: Any) -> None:
    first, end, _, _, key_positions, positions, window = layout
    highest = 0
    for token in range(block * LANES // group, min(len(positions), -(-(block + 1) * LANES // group))):
        highest = max(highest, positions[token])
    for j in range(len(scores)):
        node = chunk[min(j, len(chunk) - 1)]
        start = np.int32(first[node] * group - block * LANES)
        stop = np.int32(end[node] * group - block * LANES if j < len(chunk) else 0)
        if start > 0 or stop < LANES:
            for lane in range(LANES):
                is_seen = (start <= np.int32(lane)) & (np.int32(lane) < stop)
                scores[j, lane] = scores[j, lane] if is_seen else np.float32(HIDDEN)
        if highest - key_positions[node] >= window:
            for lane in range(max(0, int(start)), min(LANES, int(stop))):
                if positions[(block * LANES + lane) // group] - key_positions[node] >= window:
                    scores[j, lane] = HIDDEN


@helper
def _scatter(rows: Any, slots: Any, h: int, totals: Any) -> None:
    for j in range(len(slots)):
        slot = slots[j]
        for k in range(rows.shape[1]):
            totals[slot, h, k] += rows[j, k]


@helper
def _multiply(total: Any, left: Any, right: Any, adds: bool = False) -> Any:
    for column in range(0, right.shape[1], TILE_COLUMNS):
        for row in range(0, len(left), TILE_ROWS):
            multiply_tile(total, left, right, row, column, adds)
    return total[: len(left)]


@helper
def _zeros(rows: int, columns: int) -> Any:
    return np.zeros((rows, columns), np.float32)


@helper
def _odds(score: Any) -> Any:
    odds = exp(score)
    return np.float32(0) if score < np.float32(LEAST_SCORE) else odds
