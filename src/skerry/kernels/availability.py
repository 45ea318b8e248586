"""Whether Skerry's compiled CPU loops apply. They load on first use, since Numba takes time and memory."""

import ctypes
import functools
import importlib
import sys
from typing import Any, Literal

import torch
from torch import Tensor

LEAST_WIDTH = 256  # a narrower model would not earn the compiling back
# `GOMP_parallel(function, data, threads, flags)` of the OpenMP library that torch has loaded.
PARALLEL = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None) if sys.platform == "linux" else None


def loops(kind: Literal["row", "tree", "decode"], rows: Tensor) -> Any:
    """The module with that kind of loops, or None if they do not suit such rows."""
    if PARALLEL and rows.is_cpu and rows.numel() >= LEAST_WIDTH * (rows.shape[0] or 1):
        return _module(kind)
    return None


@functools.cache
def _module(kind: str) -> Any:
    return importlib.import_module(f"skerry.kernels.{kind}_loops")
