"""Aligned memory on a CPU. It is aligned by hand, because glibc cannot put an aligned block back in its own hole."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

LINE = 64  # bytes in a cache line


def aligned(shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
    """As `np.empty`. Off a line's start, loads are slower, and a library may add up in another order."""
    block: Any = np.empty(math.prod(shape) * dtype.itemsize + LINE, np.uint8)
    return np.ndarray(shape, dtype, block, -ctypes.addressof(ctypes.c_char.from_buffer(block)) % LINE)


def aligned_like(values: Any) -> Any:
    return aligned(values.shape, values.dtype)


def recurring(like: Tensor, shape: Sequence[int]) -> Tensor:
    """As `like.new_empty`, for the engine's tensors, which are freed for the trainer and come back at the same size."""
    if not like.is_cpu:
        return like.new_empty(shape)
    return torch.from_numpy(aligned(shape, np.dtype(f"i{like.itemsize}"))).view(like.dtype)
