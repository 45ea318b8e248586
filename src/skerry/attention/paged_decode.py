"""Decoding attention for a GPU: one Triton kernel reads each row's keys where they lie in the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from skerry.attention.dense_block import Scoring
from skerry.attention.gathered_decode import KVCache

PROGRAMS = 512  # enough to fill a large GPU. With few rows, each one's keys are split to get there
MOST_SPLITS = 16


class PagedAttention:
    """Row i reads the cache at `slots[starts[i]:stops[i]]`. No shape depends on a length, so a graph can replay it."""

    def __init__(self, slots: Tensor, starts: Tensor, stops: Tensor) -> None:
        self._paths = (slots, starts, stops)

    def __call__(self, query: Tensor, pool: KVCache, scoring: Scoring) -> Tensor:
        (rows, heads, dim), (_, key_heads, value_dim) = query.shape, pool.values.shape
        splits = min(MOST_SPLITS, triton.next_power_of_2(-(-PROGRAMS // (rows * key_heads))))
        outputs = query.new_empty(rows, heads, splits, value_dim, dtype=torch.float32)
        logsumexps = outputs.new_empty(rows, heads, splits)
        sizes = (heads // key_heads, dim, value_dim)
        padded = [max(16, triton.next_power_of_2(size)) for size in sizes]  # the least that tl.dot takes
        keys_at_once = 64 if max(padded) * query.element_size() <= 256 else 16
        with torch.cuda.device(query.device):
            _attend[rows, key_heads, splits](
                *(query.contiguous(), *pool, *self._paths, outputs, logsumexps),
                *(scoring.scale, scoring.softcap or 0.0, scoring.window or 2**30),
                *(*sizes, *padded, keys_at_once),
            )
        return (outputs * logsumexps.softmax(-1)[..., None]).sum(2).to(pool.values.dtype)


@triton.jit
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    stops: tl.tensor,
    outputs: tl.tensor,
    logsumexps: tl.tensor,
    scale: tl.float32,
    softcap: tl.float32,
    window: tl.int32,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    row, key_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    key_heads, splits = tl.num_programs(1), tl.num_programs(2)
    stop = tl.load(stops + row)
    start = tl.maximum(tl.load(starts + row), stop - window)
    share = tl.cdiv(stop - start, splits * KEYS) * KEYS
    start += split * share
    stop = tl.minimum(stop, start + share)
    members, dims, value_dims = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_DIM), tl.arange(0, PADDED_VALUE_DIM)
    heads, is_head = (row * key_heads + key_head) * GROUP + members, members < GROUP
    query = tl.load(queries + heads[:, None] * DIM + dims, is_head[:, None] & (dims < DIM), 0.0)
    # Finite, so that a split without keys gets no weight in the merge instead of NaN.
    peak = tl.full([PADDED_GROUP], -1e30, tl.float32)
    total = tl.zeros([PADDED_GROUP], tl.float32)
    output = tl.zeros([PADDED_GROUP, PADDED_VALUE_DIM], tl.float32)
    for first in range(start, stop, KEYS):
        is_key = first + tl.arange(0, KEYS) < stop
        at = (tl.load(slots + first + tl.arange(0, KEYS), is_key, 0) * key_heads + key_head)[:, None]
        key = tl.load(keys + at * DIM + dims, is_key[:, None] & (dims < DIM), 0.0)
        value = tl.load(values + at * VALUE_DIM + value_dims, is_key[:, None] & (value_dims < VALUE_DIM), 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if softcap > 0:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        scores = tl.where(is_key[None, :], scores, -1e30)
        higher = tl.maximum(peak, tl.max(scores, 1))
        odds, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        output = output * fade[:, None] + tl.dot(odds.to(value.dtype), value, input_precision="ieee")
        total = total * fade + tl.sum(odds, 1)
        peak = higher
    total, place = tl.maximum(total, 1e-30), heads * splits + split
    is_output = is_head[:, None] & (value_dims < VALUE_DIM)
    tl.store(outputs + place[:, None] * VALUE_DIM + value_dims, output / total[:, None], is_output)
    tl.store(logsumexps + place, peak + tl.log(total), is_head)
