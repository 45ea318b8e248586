"""The Triton kernel for decoding attention."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from skerry.kernels import attention_sinks

PROGRAMS = 512  # enough to fill a large GPU. With few rows, each one's keys are split to get there
MOST_SPLITS = 16
LEAST_TILE = 16  # that tl.dot takes
NO_WINDOW = 2**30


def attend(
    query: Tensor,  # [rows, heads, head_dim]
    keys: Tensor,  # [cache slots, key_heads, head_dim]
    values: Tensor,  # [cache slots, key_heads, value_dim]
    slots: Tensor,
    starts: Tensor,  # [rows]
    stops: Tensor,  # [rows]
    *,
    scale: float,
    softcap: float | None,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    """The attention [rows, heads, value_dim] of each row i on the keys at `slots[starts[i]:stops[i]]`."""
    rows, heads, head_dim = query.shape
    _, key_heads, value_dim = values.shape
    splits = min(MOST_SPLITS, triton.next_power_of_2(triton.cdiv(PROGRAMS, rows * key_heads)))
    outputs = query.new_empty(rows, heads, splits, value_dim, dtype=torch.float32)
    logsumexps = outputs.new_empty(rows, heads, splits)

    sizes = (heads // key_heads, head_dim, value_dim)
    padded_sizes = [max(LEAST_TILE, triton.next_power_of_2(size)) for size in sizes]
    keys_at_once = 64 if max(padded_sizes) * query.element_size() <= 256 else 16
    tensors = (query.contiguous(), keys, values, slots, starts, stops, outputs, logsumexps)
    with torch.cuda.device(query.device):
        _attend[rows, key_heads, splits](
            *tensors, scale, softcap or 0.0, window or NO_WINDOW, *sizes, *padded_sizes, keys_at_once
        )
    return (outputs * attention_sinks.softmax(logsumexps, sinks)[..., None]).sum(2).to(values.dtype)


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
    """One split of one row's keys, for the GROUP query heads that share a key head."""
    row, key_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    key_heads, splits = tl.num_programs(1), tl.num_programs(2)
    stop = tl.load(stops + row)
    start = tl.maximum(tl.load(starts + row), stop - window)
    share = tl.cdiv(stop - start, splits * KEYS) * KEYS
    start += split * share
    stop = tl.minimum(stop, start + share)
    members, dims, value_dims = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_DIM), tl.arange(0, PADDED_VALUE_DIM)
    heads = (row * key_heads + key_head) * GROUP + members
    is_head = members < GROUP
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
        weights = tl.exp(scores - higher[:, None])
        fade = tl.exp(peak - higher)
        output = output * fade[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        peak = higher
    total = tl.maximum(total, 1e-30)
    place = heads * splits + split
    is_output = is_head[:, None] & (value_dims < VALUE_DIM)
    tl.store(outputs + place[:, None] * VALUE_DIM + value_dims, output / total[:, None], is_output)
    tl.store(logsumexps + place, peak + tl.log(total), is_head)
