"""Chooses the kernels that a model runs on. Nothing else looks at the hardware to decide that."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor
from transformers import PretrainedConfig

from skerry import private_apis
from skerry.kernels import torch_rows, torch_scan

LEAST_WIDTH = 256  # a narrower model would not earn back the time that compiling the loops takes
LOOP_HEAD_MULTIPLE = 16  # the loops multiply tiles of this width
FLASH_HEAD_MULTIPLE = 8
FLASH_WIDEST_HEAD = 256

NAMES = {
    "loops": "compiled CPU loops",
    "flash": "torch's FlashAttention",
    "triton": "a Triton kernel, in a CUDA graph",
    "fla": "flash-linear-attention",
    "onednn": "oneDNN, with packed weights",
    "torch": "plain torch",
}


class RowKernels(Protocol):
    """Operations on each row of a tensor. torch_rows.py defines them, and row_loops.py has them compiled."""

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor: ...

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor: ...

    def rotate(self, cos: Tensor, sin: Tensor, heads: Sequence[Tensor], direction: int) -> list[Tensor]: ...

    def exp_logits_(self, logits: Tensor, peak: Tensor, floor: float) -> tuple[Tensor, Tensor, Tensor]: ...


class StepKernels(Protocol):
    """One decoding step of a recurrent layer. torch_scan.py defines them, and step_loops.py has them compiled."""

    def scan_step(self, inputs: torch_scan.Scan, states: Tensor, indices: Tensor) -> Tensor: ...

    def convolve_step(self, x: Tensor, weight: Tensor, tails: Tensor, indices: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Kernels:
    """The kernel for each part of a model. The defaults are plain torch."""

    fuses_layers: bool = False  # whether dense layers run on models/layer.py, and not on their own forward
    rows: Literal["loops", "torch"] = "torch"
    attention: Literal["loops", "flash", "torch"] = "torch"  # in training and in prefill
    decode_attention: Literal["loops", "triton", "torch"] = "torch"
    decode_matmul: Literal["loops", "onednn", "torch"] = "torch"
    scan: Literal["fla", "torch"] = "torch"  # of linear attention, in training and in prefill

    @property
    def step_kernels(self) -> StepKernels:
        if self.rows == "torch":
            return torch_scan
        from skerry.kernels import step_loops

        return step_loops

    @property
    def row_kernels(self) -> RowKernels:
        if self.rows == "torch":
            return torch_rows
        from skerry.kernels import row_loops  # only now, since Numba takes time and memory

        return row_loops


PLAIN_TORCH = Kernels()


def choose_kernels(
    setting: Literal["auto", "torch"], device: torch.device, dtype: torch.dtype, config: PretrainedConfig
) -> Kernels:
    """The fastest kernels for a language model with this `config`. They have yet to pass the start-up check."""
    if setting == "torch":
        return PLAIN_TORCH
    if device.type == "cuda":
        return _for_gpu(dtype, config)
    return _for_cpu(dtype, config)


def _for_gpu(dtype: torch.dtype, config: PretrainedConfig) -> Kernels:
    head_dim = _head_dim(config)
    suits_flash = head_dim % FLASH_HEAD_MULTIPLE == 0 and head_dim <= FLASH_WIDEST_HEAD and dtype == torch.bfloat16
    has_flash = suits_flash and _has_plain_attention(config) and private_apis.has_varlen_flash_attention()
    return Kernels(
        fuses_layers=True,
        attention="flash" if has_flash else "torch",
        decode_attention="triton" if importlib.util.find_spec("triton") else "torch",
        scan="fla" if dtype == torch.bfloat16 and importlib.util.find_spec("fla") else "torch",
    )


def _for_cpu(dtype: torch.dtype, config: PretrainedConfig) -> Kernels:
    has_loops = config.hidden_size >= LEAST_WIDTH and private_apis.openmp_parallel_address() is not None
    has_attention_loops = has_loops and _has_plain_attention(config)
    decode_matmul: Literal["loops", "onednn", "torch"] = "torch"
    if has_loops and dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2":
        decode_matmul = "loops"
    elif private_apis.has_packed_linear(dtype):
        decode_matmul = "onednn"
    return Kernels(
        fuses_layers=True,
        rows="loops" if has_loops else "torch",
        attention="loops" if has_attention_loops and _head_dim(config) % LOOP_HEAD_MULTIPLE == 0 else "torch",
        decode_attention="loops" if has_attention_loops else "torch",
        decode_matmul=decode_matmul,
    )


def _head_dim(config: PretrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // getattr(config, "num_attention_heads", 1)


def _has_plain_attention(config: PretrainedConfig) -> bool:
    """Whether attention's scores have no soft cap, and its values are as wide as its keys."""
    has_softcap = bool(getattr(config, "attn_logit_softcapping", None))
    return not has_softcap and getattr(config, "v_head_dim", None) in (None, getattr(config, "qk_head_dim", None))
