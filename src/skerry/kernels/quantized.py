"""Matrices in 4 bits, and products with a matrix that is stored in less than the compute type. It uses bitsandbytes."""

import functools
import importlib
import importlib.util
import logging
import sys
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import Tensor

from skerry.errors import UsageError

BLOCK = 64  # weights that share a scale
PIECE_ELEMENTS = {"cpu": 2**20, "cuda": 2**26}  # that are widened at a time. A CPU's piece stays in its cache


def has_bitsandbytes() -> bool:
    return importlib.util.find_spec("bitsandbytes") is not None


def require_bitsandbytes(setting: str) -> None:
    if not has_bitsandbytes():
        raise UsageError(f"{setting} needs bitsandbytes: pip install '.[quantize]' in Skerry's folder.")


@functools.cache
def bitsandbytes() -> ModuleType:
    """Its module `functional`. On some CPUs its import fetches a kernel from the hub, through the package `kernels`."""
    hub_kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]  # an import of it then fails
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    logger.disabled = True  # it would advise installing that package
    try:
        return importlib.import_module("bitsandbytes.functional")
    finally:
        logger.disabled = False
        del sys.modules["kernels"]
        if hub_kernels:
            sys.modules["kernels"] = hub_kernels


class Quantized:
    """A frozen matrix in NF4 (Dettmers et al., 2023), or a stack of them. It stands where a layer had its weight."""

    requires_grad = False

    def __init__(self, weight: Tensor, dtype: torch.dtype, device: torch.device) -> None:
        self.shape = weight.shape
        self.dtype = dtype  # the run's compute type, for code that asks a layer's weight
        self.device = device
        width = weight.shape[-1]
        rows = weight.reshape(-1, width)
        self._codes = torch.empty(len(rows), width // 2, dtype=torch.uint8, device=device)
        self._scales = torch.empty(len(rows), width // BLOCK, device=device)
        for piece in _row_pieces(len(rows), width, device):
            codes, state = bitsandbytes().quantize_4bit(rows[piece].to(device), blocksize=BLOCK, quant_type="nf4")
            self._codes[piece] = codes.view(-1, width // 2)
            self._scales[piece] = state.absmax.view(-1, width // BLOCK)

    @staticmethod
    def takes(shape: torch.Size) -> bool:
        """Whether a matrix of this shape can be quantized. A block must not span rows."""
        return shape[-1] % BLOCK == 0

    @staticmethod
    def bytes_of(elements: int) -> int:
        return elements // 2 + 4 * elements // BLOCK

    def to(self, dtype: torch.dtype) -> Tensor:
        """The whole of it as a tensor."""
        return self.rows(slice(None), dtype).view(self.shape)

    def rows(self, rows: slice, dtype: torch.dtype) -> Tensor:
        codes = self._codes[rows]
        shape = torch.Size([len(codes), self.shape[-1]])
        state = bitsandbytes().QuantState(
            self._scales[rows].flatten(), shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype
        )
        return bitsandbytes().dequantize_4bit(codes.view(-1, 1), state).view(shape)


Matrix = Tensor | Quantized


def is_narrower(weight: Matrix, dtype: torch.dtype) -> bool:
    """Whether the weight would take more memory in this type."""
    return isinstance(weight, Quantized) or weight.itemsize < dtype.itemsize


def pieces(weight: Matrix, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """The rows of a matrix in `dtype`: all at once, or a few at a time if that type is wider."""
    if not is_narrower(weight, dtype):
        yield slice(None), weight.to(dtype)
        return
    for rows in _row_pieces(weight.shape[0], weight.shape[1], weight.device):
        yield rows, weight.rows(rows, dtype) if isinstance(weight, Quantized) else weight[rows].to(dtype)


def _row_pieces(count: int, width: int, device: torch.device) -> Iterator[slice]:
    size = max(1, PIECE_ELEMENTS[device.type] // width)
    return (slice(start, start + size) for start in range(0, count, size))
