"""Tree attention as compiled CPU loops. A block of queries goes along its own paths, a chunk of keys at a time.

The query heads that share a key head count as more queries, here called lanes. Scores are [keys, lanes].
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from skerry.kernels import attention_sinks
from skerry.kernels.aligned_memory import aligned_like
from skerry.kernels.common import MASK_VALUE, Array, Ints
from skerry.kernels.jit import (
    TILE_COLUMNS,
    TILE_ROWS,
    as_array,
    as_tensor,
    exp,
    helper,
    inlined,
    kernel,
    multiply_tile,
    to_element,
    to_fp32,
)

# A block and a chunk of these sizes stay in the nearest caches.
LANES = 48
KEYS = 96
LEAST_SCORE = -60  # below the highest. Lower ones change no fp32 sum, and would turn into slow denormal numbers


class Layout(NamedTuple):
    """The attention mask: key j is seen by the queries `first[j]:end[j]`, if it is under `window` positions back."""

    first: Ints
    end: Ints
    after: Ints  # a later key. No query past `end[j]` sees any before that
    slots: Ints  # where each key and value lies
    key_positions: Ints
    positions: Ints  # of the queries
    window: int


def fits(query: Tensor, value: Tensor) -> bool:
    """Whether the loops take heads of these widths."""
    return query.shape[-1] == value.shape[-1] and query.shape[-1] % TILE_COLUMNS == 0


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, layout: Layout) -> tuple[Array, Array]:
    """Attention's output and log-sum-exp, of tensors [tokens, heads, head_dim].

    The log-sum-exp of a query that sees no key is `MASK_VALUE`.
    """
    queries, keys, values = as_array(query), as_array(key), as_array(value)
    output = aligned_like(queries)
    logsumexp = np.empty(queries.shape[:2], np.float32)
    blocks = -(-logsumexp.size // keys.shape[1] // LANES)
    _forward(blocks * keys.shape[1], queries, keys, values, output, logsumexp, np.float32(scale), layout)
    return output, logsumexp


class Attention(torch.autograd.Function):
    """`attend`, with a backward pass."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scale: float, layout: Layout
    ) -> Tensor:
        output, logsumexp = map(as_tensor, attend(query, key, value, scale, layout))
        output, logsumexp = attention_sinks.add(output, logsumexp, sinks)
        ctx.save_for_backward(sinks, query, key, value, output, logsumexp)
        ctx.scale = np.float32(scale)
        ctx.layout = layout
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sinks, *saved = ctx.saved_tensors
        query, key, *others = map(as_array, (*saved, grad))
        threads = torch.get_num_threads()
        # Jobs that share a key head each add up their own part of its gradient.
        parts = threads // math.gcd(threads, key.shape[1])
        grad_query = aligned_like(query)
        by_part = torch.zeros(parts, 2, *key.shape)  # the gradients of the keys, and of the values
        _backward(parts * key.shape[1], query, key, *others, grad_query, as_array(by_part), ctx.scale, ctx.layout)
        output, logsumexp = saved[-2:]
        grad_sinks = attention_sinks.gradient(grad, output, logsumexp, sinks)
        return as_tensor(grad_query), *by_part.sum(0), grad_sinks, None, None


@kernel
def _forward(
    job: int, query: Array, key: Array, value: Array, output: Array, logsumexp: Array, scale: np.float32, layout: Layout
) -> None:
    """One block of lanes of one key head h, by an online softmax."""
    _, key_heads, dim = key.shape
    block, h = job // key_heads, job % key_heads
    group = query.shape[1] // key_heads
    path, places = _path(block, group, layout)
    _, queries = _by_lane(query, block, h, group, scale)
    rows = _zeros(KEYS, dim)  # room for a chunk's keys or values
    room = _zeros(KEYS, LANES)  # for its scores
    sums = _zeros(LANES, dim)  # of the weighted values
    total = _zeros(1, LANES)[0]  # of the weights
    peak = _zeros(1, LANES)[0]  # the highest score before this chunk
    higher = _zeros(1, LANES)[0]  # and with it
    for lane in range(LANES):
        peak[lane] = higher[lane] = MASK_VALUE
    for start in range(0, len(path), KEYS):
        chunk, slots = path[start : start + KEYS], places[start : start + KEYS]
        scores = _multiply(room, _gather(key, slots, h, rows), queries)
        _hide(scores, chunk, block, group, layout)
        for j in range(len(scores)):
            for lane in range(LANES):
                higher[lane] = scores[j, lane] if scores[j, lane] > higher[lane] else higher[lane]
        for lane in range(LANES):
            if higher[lane] > peak[lane]:
                fade = _weight(peak[lane] - higher[lane])
                peak[lane] = higher[lane]
                total[lane] *= fade
                for k in range(dim):
                    sums[lane, k] *= fade
        for j in range(len(scores)):
            for lane in range(LANES):
                scores[j, lane] = _weight(scores[j, lane] - peak[lane])
                total[lane] += scores[j, lane]
        _multiply(sums, scores.T, _gather(value, slots, h, rows), True)
    for lane in range(min(LANES, len(query) * group - block * LANES)):
        token, head = _place(block, lane, h, group)
        divisor = max(total[lane], np.float32(1))  # the total is less only if the lane sees no key
        logsumexp[token, head] = peak[lane] + math.log(divisor)
        share = np.float32(1) / divisor
        for k in range(dim):
            output[token, head, k] = to_element(sums[lane, k] * share, output)


@kernel
def _backward(
    job: int,
    query: Array,
    key: Array,
    value: Array,
    output: Array,
    logsumexp: Array,
    grad: Array,
    grad_query: Array,
    by_part: Array,
    scale: np.float32,
    layout: Layout,
) -> None:
    """One part of the blocks of one key head h. The weights are computed again from the log-sum-exp."""
    _, key_heads, dim = key.shape
    part, h = job // key_heads, job % key_heads
    group = query.shape[1] // key_heads
    rows = _zeros(KEYS, dim)
    rooms = _zeros(KEYS, LANES), _zeros(KEYS, LANES)
    for block in range(part, -(-len(query) * group // LANES), len(by_part)):
        path, places = _path(block, group, layout)
        count = min(LANES, len(query) * group - block * LANES)
        queries, queries_across = _by_lane(query, block, h, group, scale)
        grads, grads_across = _by_lane(grad, block, h, group, np.float32(1))
        sums = _zeros(LANES, dim)
        offsets = _zeros(2, LANES)  # each lane's log-sum-exp, and its gradient along its output
        for lane in range(count):
            token, head = _place(block, lane, h, group)
            along = np.float32(0)
            for k in range(dim):
                along += grads[lane, k] * to_fp32(output[token, head, k])
            offsets[0, lane], offsets[1, lane] = logsumexp[token, head], along
        for start in range(0, len(path), KEYS):
            chunk, slots = path[start : start + KEYS], places[start : start + KEYS]
            slopes = _multiply(rooms[0], _gather(value, slots, h, rows), grads_across)
            keys = _gather(key, slots, h, rows)
            weights = _multiply(rooms[1], keys, queries_across)
            _hide(weights, chunk, block, group, layout)
            for j in range(len(keys)):
                for lane in range(LANES):
                    weights[j, lane] = _weight(weights[j, lane] - offsets[0, lane])
                    slopes[j, lane] = (slopes[j, lane] - offsets[1, lane]) * weights[j, lane]
            _multiply(sums, slopes.T, keys, True)
            _scatter(_multiply(rows, slopes, queries), slots, h, by_part[part, 0])
            _scatter(_multiply(rows, weights, grads), slots, h, by_part[part, 1])
        for lane in range(count):
            token, head = _place(block, lane, h, group)
            for k in range(dim):
                grad_query[token, head, k] = to_element(sums[lane, k] * scale, grad_query)


@helper
def _path(block: int, group: int, layout: Layout) -> tuple[Ints, Ints]:
    """The keys that any of the block's lanes sees, and their slots."""
    first, end, after, slots, key_positions, positions, window = layout
    top, bottom = block * LANES // group, min(len(positions), -(-(block + 1) * LANES // group))
    found = np.empty((2, len(first)), np.int64)
    size = j = 0
    lowest = positions[top]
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
def _by_lane(source: Array, block: int, h: int, group: int, scale: np.float32) -> tuple[Array, Array]:
    """[lanes, dim] and its transpose. Lanes past the last token are zero."""
    rows, across = _zeros(LANES, source.shape[2]), _zeros(source.shape[2], LANES)
    for lane in range(min(LANES, len(source) * group - block * LANES)):
        token, head = _place(block, lane, h, group)
        for k in range(source.shape[2]):
            rows[lane, k] = to_fp32(source[token, head, k]) * scale
    for k in range(source.shape[2]):
        for lane in range(LANES):
            across[k, lane] = rows[lane, k]
    return rows, across


@helper
def _gather(source: Array, slots: Array, h: int, rows: Array) -> Array:
    """These rows of one head, with the last repeated to fill a tile."""
    size = len(slots) + -len(slots) % TILE_ROWS
    for j in range(size):
        slot = slots[min(j, len(slots) - 1)]
        for k in range(source.shape[2]):
            rows[j, k] = to_fp32(source[slot, h, k])
    return rows[:size]


@helper
def _hide(scores: Array, chunk: Array, block: int, group: int, layout: Layout) -> None:
    """Mask the scores of the keys that a lane does not see."""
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
                scores[j, lane] = scores[j, lane] if is_seen else np.float32(MASK_VALUE)
        if highest - key_positions[node] >= window:
            for lane in range(max(0, int(start)), min(LANES, int(stop))):
                if positions[(block * LANES + lane) // group] - key_positions[node] >= window:
                    scores[j, lane] = MASK_VALUE


@helper
def _scatter(rows: Array, slots: Array, h: int, totals: Array) -> None:
    """Add rows to one head of `totals`, at these slots."""
    for j in range(len(slots)):
        slot = slots[j]
        for k in range(rows.shape[1]):
            totals[slot, h, k] += rows[j, k]


@helper
def _multiply(total: Array, left: Array, right: Array, adds: bool = False) -> Array:
    """Write `left @ right` into the first rows of `total`, or add it to them."""
    for column in range(0, right.shape[1], TILE_COLUMNS):
        for row in range(0, len(left), TILE_ROWS):
            multiply_tile(total, left, right, row, column, adds)
    return total[: len(left)]


@helper
def _zeros(rows: int, columns: int) -> Array:
    return np.zeros((rows, columns), np.float32)


@helper
def _weight(score: np.float32) -> np.float32:
    weight = exp(score)
    return np.float32(0) if score < np.float32(LEAST_SCORE) else weight
