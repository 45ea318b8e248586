"""A fused forward for decoder layers of the Llama kind. It uses the layer's own parameters, under their own names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from skerry.attention.interface import Attention, Scoring, run_attention, window_of
from skerry.kernels.choice import RowKernels
from skerry.models.projections import Projection

LLAMA_LIKE = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}

DecoderLayer = Any  # one of those classes, which have no common base
MakeProjection = Callable[[list[nn.Linear]], Projection]


def fuse_layers(model: nn.Module, rows: RowKernels, make_projection: MakeProjection) -> list[Projection]:
    """Give each Llama-like layer the fused forward. Returns the projections that those use."""
    projections = []
    for layer in _llama_like_layers(model):
        layer.forward = FusedLayer(layer, rows, make_projection)
        projections += layer.forward.projections
    return projections


def unfuse_layers(model: nn.Module) -> None:
    """Give each Llama-like layer its own forward back."""
    for layer in _llama_like_layers(model):
        if "forward" in vars(layer):
            del layer.forward


def _llama_like_layers(model: nn.Module) -> list[DecoderLayer]:
    layers: list[DecoderLayer] = [
        module for module in model.modules() if type(module).__name__.removeprefix("FSDP") in LLAMA_LIKE
    ]
    return [layer for layer in layers if layer.self_attn.config.hidden_act == "silu"]


class FusedLayer:
    """A decoder layer's `forward`, with fewer passes over memory and fewer tensors kept for the backward pass."""

    def __init__(self, layer: DecoderLayer, rows: RowKernels, make_projection: MakeProjection) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._layer = layer
        self._rows = rows
        self._is_last = attention.layer_idx == attention.config.num_hidden_layers - 1
        self._scoring = Scoring(attention.scaling, window_of(attention))
        self._epsilon = layer.input_layernorm.variance_epsilon
        self._qkv = make_projection([attention.q_proj, attention.k_proj, attention.v_proj])
        self._out = make_projection([attention.o_proj])
        self._gate_up = make_projection([mlp.gate_proj, mlp.up_proj])
        self._down = make_projection([mlp.down_proj])
        self.projections = [self._qkv, self._out, self._gate_up, self._down]

    def __call__(
        self,
        hidden_states: Tensor,  # [1, tokens, hidden]
        *,
        position_embeddings: tuple[Tensor, Tensor],
        skerry_attention: Attention,
        **_: object,
    ) -> Tensor:
        x = hidden_states.squeeze(0)
        query, key, value = self._heads(x, *position_embeddings)
        attended = run_attention(skerry_attention, query, key, value, self._scoring)
        rows = skerry_attention.read_rows
        if self._is_last and rows is not None:
            # No later layer attends to the other tokens, and the head does not read them.
            return x.index_copy(0, rows, self._after_attention(x[rows], attended[rows]))[None]
        return self._after_attention(x, attended)[None]

    def _heads(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [tokens, heads, head_dim]."""
        attention = self._layer.self_attn
        projected = self._qkv(self._norm, x, self._layer.input_layernorm.weight)
        query, key, value = (part.view(len(x), -1, attention.head_dim) for part in projected)
        if hasattr(attention, "q_norm"):
            query = self._norm(query, attention.q_norm.weight)
            key = self._norm(key, attention.k_norm.weight)
        if torch.is_grad_enabled():
            query, key = Rotate.apply(self._rows, cos, sin, query, key)
        else:
            query, key = self._rows.rotate(cos, sin, (query, key), direction=1)
        return query, key, value

    def _after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        (attention_output,) = self._out(lambda heads: heads.flatten(1), attended)
        x = _add_residual(x, attention_output)
        gate, up = self._gate_up(self._norm, x, self._layer.post_attention_layernorm.weight)
        (mlp_output,) = self._down(self._rows.swiglu, gate, up)
        return _add_residual(x, mlp_output)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._rows.rms_norm(x.float(), weight, self._epsilon)


def _add_residual(x: Tensor, change: Tensor) -> Tensor:
    return change.add_(x) if change.dtype == x.dtype else x + change


class Rotate(torch.autograd.Function):
    """Rotary position embedding. Its gradient is the rotation the other way."""

    @staticmethod
    def forward(ctx: Any, rows: RowKernels, cos: Tensor, sin: Tensor, *heads: Tensor) -> tuple[Tensor, ...]:
        ctx.rows = rows
        ctx.save_for_backward(cos, sin)
        return tuple(rows.rotate(cos, sin, heads, direction=1))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return None, None, None, *ctx.rows.rotate(cos, sin, grads, direction=-1)
