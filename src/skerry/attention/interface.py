"""Hands a transformers model's attention over to Skerry.

The caller passes `skerry_attention=` to the model's forward, and every layer's queries, keys and values come to it.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from skerry.kernels.torch_scan import Scan

NAME = "skerry"  # as an `attn_implementation`


class Scoring(NamedTuple):
    """How one layer turns queries and keys into scores."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads], in fp32: see kernels/attention_sinks.py


class Recurrence(Protocol):
    """The recurrent layers' work that depends on the order of tokens, for one forward pass. Tensors are fp32."""

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        """A causal convolution of each channel of `x` [tokens, channels], by `weight` [width, channels]."""

    def scan(self, inputs: Scan) -> Tensor:
        """Linear attention's output [tokens, heads, value_dim]."""


class Attention(Protocol):
    """The attention of one forward pass, in training or in the engine. Each layer calls it once, in order."""

    read_rows: Tensor | None  # the tokens whose final hidden states the caller reads, if not all

    @property
    def recurrence(self) -> Recurrence:
        """What a hybrid model's recurrent layers call in its place."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """The tensors and the result are [tokens, heads, head_dim]. Keys and values may have fewer heads."""


class KVCache(NamedTuple):
    """One layer's cached keys and values, each [slots, key_heads, head_dim]."""

    keys: Tensor
    values: Tensor


class DecodeAttention(Protocol):
    """The attention of each sequence's last token on its cached keys, for one forward pass."""

    def __call__(self, query: Tensor, cache: KVCache, scoring: Scoring) -> Tensor:
        """`query` and the result are [sequences, heads, head_dim]."""


def window_of(module: Any) -> int | None:
    """An attention module's sliding window. It comes from the config, because not every model passes it along."""
    layer_types = getattr(module.config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return None
    return getattr(module.config, "sliding_window", None) or None


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which matrix products with `tensor` run here."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def run_attention(attention: Attention, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """Call `attention` outside autocast, since the kernels choose their own precision."""
    if not torch.is_autocast_enabled(query.device.type):
        return attention(query, key, value, scoring)
    dtype = compute_dtype(value)
    with torch.autocast(query.device.type, enabled=False):
        return attention(query.to(dtype), key.to(dtype), value.to(dtype), scoring)


def _forward(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head_dim]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    skerry_attention: Attention,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # the sinks
    **others: object,
) -> tuple[Tensor, None]:
    """The attention function that transformers calls."""
    others["attention_mask"] = attention_mask
    for name, given in others.items():
        if torch.is_tensor(given) and name != "position_ids":
            raise NotImplementedError(f"its attention takes {name}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (tensor.squeeze(0).transpose(0, 1).contiguous() for tensor in (query, key, value))
    sinks = None if s_aux is None else s_aux.clone()  # a copy, since FSDP frees a layer's parameters after its forward
    output = run_attention(skerry_attention, query, key, value, Scoring(scale, window_of(module), softcap, sinks))
    return output[None], None


AttentionInterface.register(NAME, _forward)
