"""A faster forward for decoder layers of the Llama kind. It uses the layer's own parameters, under their own names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from skerry.attention.dense_block import Scoring
from skerry.attention.interface import Attention, run_attention, window_of
from skerry.kernels import availability
from skerry.models.projections import Projection

LLAMA_LIKE = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}


def llama_layers(model: nn.Module) -> list[Any]:
    layers: list[Any] = [
        module for module in model.modules() if type(module).__name__.removeprefix("FSDP") in LLAMA_LIKE
    ]
    return [layer for layer in layers if layer.self_attn.config.hidden_act == "silu"]


class FastLayer:
    """Stands in for a layer's `forward`."""

    def __init__(self, layer: Any, projection: Callable[..., Projection]) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._layer, self._is_last = layer, attention.layer_idx == attention.config.num_hidden_layers - 1
        self._scoring = Scoring(attention.scaling, window_of(attention))
        self._epsilon = layer.input_layernorm.variance_epsilon
        self._qkv = projection([attention.q_proj, attention.k_proj, attention.v_proj])
        self._out = projection([attention.o_proj])
        self._gate_up = projection([mlp.gate_proj, mlp.up_proj])
        self._down = projection([mlp.down_proj])
        self.projections = [self._qkv, self._out, self._gate_up, self._down]

    def __call__(
        self,
        hidden_states: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        skerry_attention: Attention,
        **_: Any,
    ) -> Tensor:
        layer, attention, x = self._layer, self._layer.self_attn, hidden_states.squeeze(0)
        query, key, value = (
            part.view(x.shape[0], -1, attention.head_dim)
            for part in self._qkv(self._norm, x, layer.input_layernorm.weight)
        )
        if hasattr(attention, "q_norm"):
            query, key = self._norm(query, attention.q_norm.weight), self._norm(key, attention.k_norm.weight)
        query, key = (_Rotate.apply if torch.is_grad_enabled() else _rotate)(*position_embeddings, query, key)
        mixed = run_attention(skerry_attention, query, key, value, self._scoring)
        if self._is_last and (rows := getattr(skerry_attention, "wanted", None)) is not None:
            # No later layer attends to the other tokens, and the head does not read them.
            return x.index_copy(0, rows, self._after_attention(x[rows], mixed[rows]))[None]
        return self._after_attention(x, mixed)[None]

    def _after_attention(self, x: Tensor, mixed: Tensor) -> Tensor:
        x = _added(x, self._out(lambda heads: heads.flatten(1), mixed)[0])
        gate, up = self._gate_up(self._norm, x, self._layer.post_attention_layernorm.weight)
        return _added(x, self._down(_gated, gate, up)[0])

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        if loops := availability.loops("row", x):
            return loops.norm(x.float(), weight, self._epsilon)
        return nn.functional.rms_norm(x.float(), weight.shape, weight, self._epsilon)


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    if loops := availability.loops("row", gate):
        return loops.gated(gate, up)
    return nn.functional.silu(gate) * up if torch.is_grad_enabled() else nn.functional.silu(gate).mul_(up)


def _added(x: Tensor, change: Tensor) -> Tensor:
    return change.add_(x) if change.dtype == x.dtype else x + change


def _rotate(cos: Tensor, sin: Tensor, *heads: Tensor, direction: int = 1) -> list[Tensor]:
    """`cos` and `sin` are [1, tokens, dim], and `heads` are [tokens, heads, dim]."""
    if loops := availability.loops("row", heads[0]):
        return loops.rotate(cos, sin, heads, direction)
    half = cos.shape[-1] // 2
    cos, sin = cos.transpose(0, 1), sin.transpose(0, 1)[..., :half]
    results = [x * cos for x in heads]
    for x, rotated in zip(heads, results, strict=True):
        rotated[..., :half].addcmul_(x[..., half:], sin, value=-direction)
        rotated[..., half:].addcmul_(x[..., :half], sin, value=direction)
    return results


class _Rotate(torch.autograd.Function):
    """Rotary position embedding. Its gradient is the rotation the other way."""

    @staticmethod
    def forward(ctx: Any, cos: Tensor, sin: Tensor, *heads: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        return (*_rotate(cos, sin, *heads),)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_rotate(*ctx.saved_tensors, *grads, direction=-1)
