"""Hands a transformers model's attention over to Skerry.

The caller passes `skerry_attention=` to the model's forward, and every layer's queries, keys and values come to it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from skerry.attention.dense_block import Scoring

NAME = "skerry"
Attention = Callable[[Tensor, Tensor, Tensor, Scoring], Tensor]


def window_of(module: Any) -> int | None:
    """A layer's sliding window. It comes from the config, because not every model passes it along."""
    layer_types = getattr(module.config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return None
    return getattr(module.config, "sliding_window", None) or None


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which matrix products with `tensor` run here."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def run_attention(attention: Attention, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """The kernels choose their own precision, so autocast ends here."""
    if not torch.is_autocast_enabled(query.device.type):
        return attention(query, key, value, scoring)
    dtype = compute_dtype(value)
    with torch.autocast(query.device.type, enabled=False):
        return attention(query.to(dtype), key.to(dtype), value.to(dtype), scoring)


def _forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    skerry_attention: Attention,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    others["attention_mask"] = attention_mask
    if extra := [name for name, given in others.items() if torch.is_tensor(given) and name != "position_ids"]:
        raise NotImplementedError(f"its attention takes {extra[0]}")
    scoring = Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, window_of(module), softcap)
    query, key, value = (tensor.squeeze(0).transpose(0, 1).contiguous() for tensor in (query, key, value))
    return run_attention(skerry_attention, query, key, value, scoring)[None], None


AttentionInterface.register(NAME, _forward)
