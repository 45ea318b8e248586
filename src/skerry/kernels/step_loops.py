"""The decoding steps of torch_scan.py as compiled CPU loops, which read and write each state once, where it lies."""

import numpy as np
from torch import Tensor

from skerry.kernels.aligned_memory import aligned_like
from skerry.kernels.common import Array, Ints
from skerry.kernels.jit import as_array, as_tensor, kernel
from skerry.kernels.torch_scan import Scan


def scan_step(inputs: Scan, states: Tensor, indices: Tensor) -> Tensor:
    query, key, value, log_decay = map(as_array, inputs[:4])
    beta = log_decay[:0] if inputs.beta is None else as_array(inputs.beta)
    output = aligned_like(value)
    _scan(log_decay.size, query, key, value, log_decay, beta, states.numpy(), indices.numpy(), output)
    return as_tensor(output)


@kernel
def _scan(
    job: int,
    query: Array,
    key: Array,
    value: Array,
    log_decay: Array,
    beta: Array,  # empty for Mamba2
    states: Array,
    indices: Ints,
    output: Array,
) -> None:
    """One head of one row."""
    _, heads, value_dim = value.shape
    row, head = job // heads, job % heads
    key_head = head // (heads // key.shape[1])
    state = states[indices[row], head]
    decay = np.exp(log_decay[row, head])

    new = value[row, head].copy()
    if len(beta):
        for i in range(len(state)):
            weight = decay * key[row, key_head, i]
            for j in range(value_dim):
                new[j] -= weight * state[i, j]
        for j in range(value_dim):
            new[j] *= beta[row, head]

    total = np.zeros(value_dim, np.float32)
    for i in range(len(state)):
        key_i, query_i = key[row, key_head, i], query[row, key_head, i]
        for j in range(value_dim):
            updated = decay * state[i, j] + key_i * new[j]
            state[i, j] = updated
            total[j] += query_i * updated
    for j in range(value_dim):
        output[row, head, j] = total[j]


def convolve_step(x: Tensor, weight: Tensor, tails: Tensor, indices: Tensor) -> Tensor:
    inputs = as_array(x)
    output = aligned_like(inputs)
    _convolve(len(inputs), inputs, as_array(weight), tails.numpy(), indices.numpy(), output)
    return as_tensor(output)


@kernel
def _convolve(row: int, x: Array, weight: Array, tails: Array, indices: Ints, output: Array) -> None:
    tail = tails[indices[row]]
    channels = x.shape[1]
    for channel in range(channels):
        output[row, channel] = x[row, channel] * weight[len(tail), channel]
    for place in range(len(tail)):
        following = tail[place + 1] if place + 1 < len(tail) else x[row]
        for channel in range(channels):
            output[row, channel] += tail[place, channel] * weight[place, channel]
        for channel in range(channels):
            tail[place, channel] = following[channel]
