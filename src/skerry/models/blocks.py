"""Memory for the engine's tensors, which are freed for the trainer and come back at the same size."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

LINE = 64


def recurring(like: Tensor, shape: Sequence[int]) -> Tensor:
    """As `like.new_empty`. glibc cannot put an aligned block back in its own hole, so on a CPU this aligns by hand."""
    if not like.is_cpu:
        return like.new_empty(shape)
    block = np.empty(math.prod(shape) * like.itemsize + LINE, np.uint8)
    return torch.from_numpy(block[-block.ctypes.data % LINE :][: len(block) - LINE]).view(like.dtype).view(shape)
