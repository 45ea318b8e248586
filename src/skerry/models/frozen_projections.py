"""Projections for decoding: without gradients, from weights that are laid out for a few rows at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from skerry.kernels import availability
from skerry.kernels.aligned_memory import recurring
from skerry.models import lora
from skerry.models.projections import Prepare, Projection

Piece = tuple[Any, Tensor | None]  # some rows of the weights, and their bias
STREAMED_ROWS = 192  # with more, reading the weights takes little of a product's time


def frozen(linears: Sequence[nn.Linear], piece_rows: int | None = None) -> "FusedProjection":
    """The fastest kind for the device and type of these weights."""
    weight = linears[0].weight
    is_fp32, has_onednn = weight.dtype == torch.float32, weight.is_cpu and torch.backends.mkldnn.is_available()
    if (
        is_fp32
        and torch.backends.cpu.get_cpu_capability() == "AVX2"
        and (loops := availability.loops("decode", weight))
    ):
        return StreamedProjection(linears, loops)
    can_pack = has_onednn and (is_fp32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if not is_fp32 and any(hasattr(linear, "lora_A") for linear in linears):
        return PackedAdaptedProjection(linears) if can_pack else AdaptedProjection(linears)
    return PackedProjection(linears, piece_rows) if can_pack else FusedProjection(linears)


class FusedProjection(Projection):
    """One matrix product for all the layers."""

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        super().__init__(linears)
        self._widths, self._dtype = [linear.out_features for linear in linears], linears[0].weight.dtype
        self._pieces: list[Piece] = []

    def forget(self) -> None:
        """Free what was derived from the parameters. It must be called when they change."""
        self._pieces = []

    def linear(self, x: Tensor) -> Tensor:
        """The layers' outputs, side by side."""
        self._pieces = self._pieces or self._lay_out()
        parts = self._products(x.to(self._dtype))
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def __call__(self, prepare: Prepare, *inputs: Tensor) -> Sequence[Tensor]:
        return self.linear(prepare(*inputs)).split_with_sizes(self._widths, -1)

    def _products(self, x: Tensor) -> list[Tensor]:
        return [nn.functional.linear(x, *piece) for piece in self._pieces]

    def _lay_out(self) -> list[Piece]:
        weight, bias = self._fused(weights := self._merged())
        for parameter, view in zip(weights, weight.split(self._widths), strict=True):
            parameter.data = view  # so that a GPU does not hold the matrix twice
        return [(weight, bias)]

    def _fused(self, weights: list[Tensor]) -> Piece:
        weight, shape = weights[0], (sum(self._widths), weights[0].shape[1])
        if len(weights) > 1:
            weight = torch.cat(weights, out=recurring(weight, shape))
        return weight, None if self.linears[0].bias is None else torch.cat([linear.bias for linear in self.linears])

    def _merged(self) -> list[Tensor]:
        """With its adapter added in, a layer decodes as fast as without one. Only fp32 can hold that sum."""
        weights: list[Tensor] = []
        for linear in self.linears:
            down, up = lora.factors(linear)
            weights.append(linear.weight)
            if down is not None and up is not None:
                base = linear.weight
                weights[-1] = torch.addmm(base, up, down, out=recurring(base, base.shape))
        return weights


class PackedProjection(FusedProjection):
    """A copy in oneDNN's blocked layout: with few rows it is up to twice as fast as a plain product."""

    def __init__(self, linears: Sequence[nn.Linear], piece_rows: int | None = None) -> None:
        super().__init__(linears)
        self._piece_rows = piece_rows or sum(self._widths)

    def _products(self, x: Tensor) -> list[Tensor]:
        return [torch.ops.mkldnn._linear_pointwise(x, *piece, "none", [], "") for piece in self._pieces]

    def _lay_out(self) -> list[Piece]:
        weight, bias = self._fused(self._merged())
        pieces = (slice(start, start + self._piece_rows) for start in range(0, len(weight), self._piece_rows))
        return [(_packed(weight[at].to(self._dtype)), None if bias is None else bias[at]) for at in pieces]


class AdaptedProjection(FusedProjection):
    """Layers in bf16, with their adapters kept apart: see `lora.add_base_`. The base is read where it lies."""

    def _products(self, x: Tensor) -> list[Tensor]:
        (down, _), (up, _), *bases = self._pieces
        return [self._add_bases(nn.functional.linear(nn.functional.linear(x, down), up), x, bases)]

    def _add_bases(self, change: Tensor, x: Tensor, bases: list[Piece]) -> Tensor:
        for columns, base in zip(change.split_with_sizes(self._widths, -1), bases, strict=True):
            lora.add_base_(columns, x, *base)
        return change

    def _lay_out(self) -> list[Piece]:
        """All the layers' adapters as one pair of factors, and then the base."""
        downs, ups = [], []
        for linear in self.linears:
            down, up = lora.factors(linear)
            downs.append(linear.weight[:0] if down is None else down)
            ups.append(linear.weight[:, :0] if up is None else up)
        factors = [torch.cat(downs), torch.block_diag(*ups)]
        return [*((factor.to(self._dtype), None) for factor in factors), *self._bases()]

    def _bases(self) -> list[Piece]:
        return [(linear.weight, linear.bias) for linear in self.linears]


class PackedAdaptedProjection(AdaptedProjection):
    """The same, with the base as in `PackedProjection`. oneDNN adds the change to its fp32 sums too."""

    def _add_bases(self, change: Tensor, x: Tensor, bases: list[Piece]) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.binary(x, change, *bases[0], "add")

    def _bases(self) -> list[Piece]:
        weight, bias = self._fused([linear.weight for linear in self.linears])
        return [(_packed(weight), bias)]


class StreamedProjection(FusedProjection):
    """Each layer is read where it lies, by a loop for AVX2. That takes two thirds of oneDNN's time, and no copy."""

    def __init__(self, linears: Sequence[nn.Linear], loops: Any) -> None:
        super().__init__(linears)
        self._loops = loops

    def __call__(self, prepare: Prepare, *inputs: Tensor) -> Sequence[Tensor]:
        self._pieces = self._pieces or self._lay_out()
        return self._products(prepare(*inputs))

    def _products(self, x: Tensor) -> list[Tensor]:
        if x.numel() <= STREAMED_ROWS * x.shape[-1]:
            return self._loops.linears(x, self._pieces)
        return [nn.functional.linear(x, torch.from_numpy(weight), bias) for weight, bias in self._pieces]

    def _lay_out(self) -> list[Piece]:
        return [(weight.numpy(), linear.bias) for weight, linear in zip(self._merged(), self.linears, strict=True)]


def _packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, 32)
