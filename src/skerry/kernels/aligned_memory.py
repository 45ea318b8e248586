"""Aligned memory on a CPU. It is aligned by hand, because glibc cannot put an aligned block back in its own hole."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skerry.kernels.common import Array

CACHE_LINE = 64  # bytes


def aligned(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """An empty array that starts at a cache line. Elsewhere, loads are slower, and sums may round otherwise."""
    block = np.empty(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(block.data))
    return np.ndarray(shape, dtype, block.data, offset=-address % CACHE_LINE)


def aligned_like(values: Array) -> Array:
    return aligned(values.shape, values.dtype)


def recurring(like: Tensor, shape: Sequence[int]) -> Tensor:
    """An empty tensor for the engine, which frees it for the trainer and then needs one of the same size again."""
    if not like.is_cpu:
        return like.new_empty(shape)
    return torch.from_numpy(aligned(shape, np.dtype(f"i{like.itemsize}"))).view(like.dtype)


def grown(tensor: Tensor, rows: int) -> Tensor:
    """A `recurring` tensor with this many rows, which begins with `tensor`."""
    larger = recurring(tensor, (rows, *tensor.shape[1:]))
    larger[: len(tensor)] = tensor
    return larger
