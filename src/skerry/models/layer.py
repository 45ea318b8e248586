"""A fused forward for dense decoder layers. It uses the layer's own parameters, under their own names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from skerry.attention.interface import Attention, Scoring, run_attention, window_of
from skerry.kernels.choice import RowKernels
from skerry.models.projections import Projection
from skerry.models.recurrent import GatedDeltaNet

LLAMA_LIKE = {
    "LlamaDecoderLayer",
    "MistralDecoderLayer",
    "Qwen2DecoderLayer",
    "Qwen3DecoderLayer",
    "Qwen3VLTextDecoderLayer",
}
# These have Gated DeltaNet or gated attention, rotate only a part of each head, and store a norm's weight less 1.
QWEN3_5_LIKE = {"Qwen3_5DecoderLayer"}

DecoderLayer = Any  # one of those classes, which have no common base
Norm = Any  # likewise
MakeProjection = Callable[[list[nn.Linear]], Projection]


def can_fuse(module: DecoderLayer) -> bool:
    return _kind(module) in LLAMA_LIKE | QWEN3_5_LIKE and module.mlp.config.hidden_act == "silu"


def fuse_layers(model: nn.Module, rows: RowKernels, make_projection: MakeProjection) -> list[Projection]:
    """Give each layer of a known kind the fused forward. Returns the projections that those use."""
    projections = []
    for layer, is_last in _known_layers(model):
        layer.forward = FusedLayer(layer, is_last, rows, make_projection)
        projections += layer.forward.projections
    return projections


def unfuse_layers(model: nn.Module) -> None:
    """Give each layer of a known kind its own forward back."""
    for layer, _ in _known_layers(model):
        if "forward" in vars(layer):
            del layer.forward


def _known_layers(model: nn.Module) -> list[tuple[DecoderLayer, bool]]:
    """Each with whether it is the model's last."""
    layers = list(filter(can_fuse, model.modules()))
    return [(layer, layer is layers[-1]) for layer in layers]


def _kind(module: nn.Module) -> str:
    return type(module).__name__.removeprefix("FSDP")


class FusedLayer:
    """A decoder layer's `forward`, with fewer passes over memory and fewer tensors kept for the backward pass."""

    def __init__(self, layer: DecoderLayer, is_last: bool, rows: RowKernels, make_projection: MakeProjection) -> None:
        self._layer = layer
        self._is_last = is_last
        self._rows = rows
        self._is_like_llama = _kind(layer) in LLAMA_LIKE
        norm = layer.input_layernorm
        self._epsilon = norm.variance_epsilon if self._is_like_llama else norm.eps

        self._mixer = GatedDeltaNet(layer.linear_attn, rows) if hasattr(layer, "linear_attn") else None
        if self._mixer:
            self._in = make_projection(self._mixer.input_linears)
            self._out = make_projection([layer.linear_attn.out_proj])
        else:
            attention = layer.self_attn
            self._scoring = Scoring(attention.scaling, window_of(attention))
            self._in = make_projection([attention.q_proj, attention.k_proj, attention.v_proj])
            self._out = make_projection([attention.o_proj])
        self._gate_up = make_projection([layer.mlp.gate_proj, layer.mlp.up_proj])
        self._down = make_projection([layer.mlp.down_proj])
        self.projections = [self._in, self._out, self._gate_up, self._down]

    def __call__(
        self,
        hidden_states: Tensor,  # [1, tokens, hidden]
        *,
        position_embeddings: tuple[Tensor, Tensor],
        skerry_attention: Attention,
        **_: object,
    ) -> Tensor:
        x = hidden_states.squeeze(0)
        projected = self._in(self._norm, x, self._weight_of(self._layer.input_layernorm))
        if self._mixer:
            mixed = self._mixer.mix(skerry_attention.recurrence, *projected)
        else:
            mixed = self._attend(skerry_attention, position_embeddings, *projected)

        rows = skerry_attention.read_rows
        if self._is_last and rows is not None:
            # No later layer attends to the other tokens, and the head does not read them.
            return hidden_states.index_copy(1, rows, self._after_attention(x[rows], mixed[rows]))
        return self._after_attention(x, mixed)

    def _attend(self, attention: Attention, angles: tuple[Tensor, Tensor], *projected: Tensor) -> Tensor:
        """Attention's output [tokens, heads, head_dim]."""
        module = self._layer.self_attn
        query, key, value = (part.view(len(part), -1, module.head_dim) for part in projected)
        gate = None
        if not self._is_like_llama:
            query, gate = query.unflatten(1, (-1, 2)).unbind(2)
        if hasattr(module, "q_norm"):
            query = self._norm(query, self._weight_of(module.q_norm))
            key = self._norm(key, self._weight_of(module.k_norm))
        attended = run_attention(attention, *self._rotated(*angles, query, key), value, self._scoring)
        return attended if gate is None else attended * gate.sigmoid()

    def _rotated(self, cos: Tensor, sin: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        width = cos.shape[-1]
        if width < query.shape[-1]:
            query_part, key_part = self._rotated(cos, sin, query[..., :width], key[..., :width])
            return torch.cat([query_part, query[..., width:]], -1), torch.cat([key_part, key[..., width:]], -1)
        if torch.is_grad_enabled():
            return Rotate.apply(self._rows, cos, sin, query, key)
        query, key = self._rows.rotate(cos, sin, (query, key), direction=1)
        return query, key

    def _after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        """The layer's output [1, tokens, hidden]. It is no view of another tensor, which FSDP would warn of."""
        (attention_output,) = self._out(lambda heads: heads.flatten(1), attended)
        x = attention_output.add_(x) if attention_output.dtype == x.dtype else x + attention_output
        gate, up = self._gate_up(self._norm, x, self._weight_of(self._layer.post_attention_layernorm))
        (mlp_output,) = self._down(self._rows.swiglu, gate, up)
        return x[None] + mlp_output

    def _weight_of(self, norm: Norm) -> Tensor:
        return norm.weight if self._is_like_llama else 1 + norm.weight

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._rows.rms_norm(x.float(), weight, self._epsilon)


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
