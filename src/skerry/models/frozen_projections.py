"""Projections for decoding: without gradients, and from weights that are laid out for a few rows at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from skerry import private_apis
from skerry.kernels.aligned_memory import recurring
from skerry.kernels.choice import Kernels
from skerry.kernels.common import Array
from skerry.models import lora
from skerry.models.projections import Prepare, Projection

STREAMED_ROWS = 192  # with more, reading the weights takes little of a product's time


class Matrix(NamedTuple):
    """Some output features of the layers."""

    weight: Tensor  # [out_features, in_features]
    bias: Tensor | None


def frozen_projection(
    linears: Sequence[nn.Linear], kernels: Kernels, piece_rows: int | None = None
) -> "FusedProjection":
    """The kind of projection for these kernels. A packed one is held in pieces of `piece_rows` output features."""
    if kernels.decode_matmul == "loops":
        return StreamedProjection(linears)
    is_packed = kernels.decode_matmul == "onednn"
    if linears[0].weight.dtype != torch.float32 and any(map(private_apis.has_lora, linears)):
        return PackedAdaptedProjection(linears) if is_packed else AdaptedProjection(linears)
    return PackedProjection(linears, piece_rows) if is_packed else FusedProjection(linears)


class FusedProjection(Projection):
    """One matrix product for all the layers. Its matrix is made at the first call."""

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        super().__init__(linears)
        self._widths = [linear.out_features for linear in linears]
        self._dtype = linears[0].weight.dtype
        self._matrices: list[Matrix] = []

    def free(self) -> None:
        """Free what was derived from the parameters. It must be called when they change."""
        self._matrices = []

    def linear(self, x: Tensor) -> Tensor:
        """The layers' outputs, side by side."""
        self._matrices = self._matrices or self._lay_out()
        parts = self._products(x.to(self._dtype))
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def __call__(self, prepare: Prepare, *inputs: Tensor) -> Sequence[Tensor]:
        return self.linear(prepare(*inputs)).split_with_sizes(self._widths, -1)

    def _products(self, x: Tensor) -> list[Tensor]:
        return [nn.functional.linear(x, weight, bias) for weight, bias in self._matrices]

    def _lay_out(self) -> list[Matrix]:
        weights = self._merged_weights()
        matrix = self._stack(weights)
        for weight, view in zip(weights, matrix.weight.split(self._widths), strict=True):
            weight.data = view  # so that a GPU does not hold the matrix twice
        return [matrix]

    def _stack(self, weights: list[Tensor]) -> Matrix:
        """One matrix of the layers' weights, with their biases."""
        weight = weights[0]
        if len(weights) > 1:
            weight = torch.cat(weights, out=recurring(weight, (sum(self._widths), weight.shape[1])))
        has_bias = self.linears[0].bias is not None
        return Matrix(weight, torch.cat([linear.bias for linear in self.linears]) if has_bias else None)

    def _merged_weights(self) -> list[Tensor]:
        """Each layer's weight with its adapter added in, which decodes as fast as without. Only fp32 holds that sum."""
        weights: list[Tensor] = []
        for linear in self.linears:
            weight: Tensor = linear.weight
            down, up = lora.factors(linear)
            if down is not None and up is not None:
                weight = torch.addmm(weight, up, down, out=recurring(weight, weight.shape))
            weights.append(weight)
        return weights


class PackedProjection(FusedProjection):
    """A copy in oneDNN's blocked layout: with few rows it is up to twice as fast as a plain product."""

    def __init__(self, linears: Sequence[nn.Linear], piece_rows: int | None = None) -> None:
        super().__init__(linears)
        self._piece_rows = piece_rows or sum(self._widths)

    def _products(self, x: Tensor) -> list[Tensor]:
        return [private_apis.packed_linear(x, weight, bias) for weight, bias in self._matrices]

    def _lay_out(self) -> list[Matrix]:
        weight, bias = self._stack(self._merged_weights())
        matrices = []
        for start in range(0, len(weight), self._piece_rows):
            rows = slice(start, start + self._piece_rows)
            packed = private_apis.pack_linear_weight(weight[rows].to(self._dtype))
            matrices.append(Matrix(packed, None if bias is None else bias[rows]))
        return matrices


class AdaptedProjection(FusedProjection):
    """Layers in bf16, with their adapters kept apart: see `lora.add_base_`. The base is read where it lies."""

    def _products(self, x: Tensor) -> list[Tensor]:
        down, up, *bases = self._matrices
        change = nn.functional.linear(nn.functional.linear(x, down.weight), up.weight)
        return [self._add_bases(change, x, bases)]

    def _add_bases(self, change: Tensor, x: Tensor, bases: list[Matrix]) -> Tensor:
        for columns, base in zip(change.split_with_sizes(self._widths, -1), bases, strict=True):
            lora.add_base_(columns, x, base.weight, base.bias)
        return change

    def _lay_out(self) -> list[Matrix]:
        """All the layers' adapters as one pair of factors, and then the base."""
        downs = []
        ups = []
        for linear in self.linears:
            down, up = lora.factors(linear)
            downs.append(linear.weight[:0] if down is None else down)
            ups.append(linear.weight[:, :0] if up is None else up)
        factors = [torch.cat(downs), torch.block_diag(*ups)]
        return [*(Matrix(factor.to(self._dtype), None) for factor in factors), *self._bases()]

    def _bases(self) -> list[Matrix]:
        return [Matrix(linear.weight, linear.bias) for linear in self.linears]


class PackedAdaptedProjection(AdaptedProjection):
    """An `AdaptedProjection` whose base is packed for oneDNN, which also adds the change to its fp32 sums."""

    def _add_bases(self, change: Tensor, x: Tensor, bases: list[Matrix]) -> Tensor:
        (base,) = bases
        return private_apis.packed_linear_add(x, base.weight, base.bias, change)

    def _bases(self) -> list[Matrix]:
        weight, bias = self._stack([linear.weight for linear in self.linears])
        return [Matrix(private_apis.pack_linear_weight(weight), bias)]


class StreamedProjection(FusedProjection):
    """Each layer is read where it lies, by a loop for AVX2. That takes two thirds of oneDNN's time, and no copy."""

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        from skerry.kernels import decode_loops

        super().__init__(linears)
        self._stream = decode_loops.linears
        self._arrays: list[tuple[Array, Tensor | None]] = []  # the matrices, as the loop takes them

    def free(self) -> None:
        super().free()
        self._arrays = []

    def __call__(self, prepare: Prepare, *inputs: Tensor) -> Sequence[Tensor]:
        self._matrices = self._matrices or self._lay_out()
        return self._products(prepare(*inputs))

    def _products(self, x: Tensor) -> list[Tensor]:
        if x.numel() <= STREAMED_ROWS * x.shape[-1]:
            return self._stream(x, self._arrays)
        return super()._products(x)

    def _lay_out(self) -> list[Matrix]:
        weights = self._merged_weights()
        matrices = [Matrix(weight, linear.bias) for weight, linear in zip(weights, self.linears, strict=True)]
        self._arrays = [(weight.numpy(), bias) for weight, bias in matrices]
        return matrices
