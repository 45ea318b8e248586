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
    linears: Sequence[nn.Linear], kernels: Kernels, is_base: bool, piece_rows: int | None = None
) -> FusedProjection:
    """The kind of projection for these kernels. A packed one is held in pieces of `piece_rows` output features.

    `is_base` says that the layers are the frozen base of a model with an adapter, which must not be copied.
    """
    can_stream = kernels.decode_matmul == "loops" and all(torch.is_tensor(linear.weight) for linear in linears)
    if is_base:
        return AdaptedProjection(linears, StreamedProjection(linears) if can_stream else None)
    if can_stream:
        return StreamedProjection(linears)
    return PackedProjection(linears, piece_rows) if kernels.decode_matmul == "onednn" else FusedProjection(linears)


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
        matrix = self._stack()
        for linear, view in zip(self.linears, matrix.weight.split(self._widths), strict=True):
            linear.weight.data = view  # so that a GPU does not hold the matrix twice
        return [matrix]

    def _stack(self) -> Matrix:
        """One matrix of the layers' weights, with their biases."""
        weights: list[Tensor] = [linear.weight for linear in self.linears]
        weight = weights[0]
        if len(weights) > 1:
            weight = torch.cat(weights, out=recurring(weight, (sum(self._widths), weight.shape[1])))
        has_bias = self.linears[0].bias is not None
        return Matrix(weight, torch.cat([linear.bias for linear in self.linears]).to(self._dtype) if has_bias else None)


class PackedProjection(FusedProjection):
    """A copy in oneDNN's blocked layout: with few rows it is up to twice as fast as a plain product."""

    def __init__(self, linears: Sequence[nn.Linear], piece_rows: int | None = None) -> None:
        super().__init__(linears)
        self._piece_rows = piece_rows or sum(self._widths)

    def _products(self, x: Tensor) -> list[Tensor]:
        return [private_apis.packed_linear(x, weight, bias) for weight, bias in self._matrices]

    def _lay_out(self) -> list[Matrix]:
        weight, bias = self._stack()
        matrices = []
        for start in range(0, len(weight), self._piece_rows):
            rows = slice(start, start + self._piece_rows)
            packed = private_apis.pack_linear_weight(weight[rows].to(self._dtype))
            matrices.append(Matrix(packed, None if bias is None else bias[rows]))
        return matrices


class AdaptedProjection(FusedProjection):
    """Layers whose base is read where it lies, with their adapters kept apart: see `lora.add_base_`.

    `streamed` multiplies by the base, if the loops can.
    """

    def __init__(self, linears: Sequence[nn.Linear], streamed: StreamedProjection | None) -> None:
        super().__init__(linears)
        self._streamed = streamed

    def _products(self, x: Tensor) -> list[Tensor]:
        down, up = self._matrices
        if self._streamed and not len(down.weight):
            return [self._streamed.linear(x)]
        rows = x.flatten(0, -2)
        low_rank = nn.functional.linear(rows, down.weight)
        if self._streamed:
            output = self._streamed.linear(rows).addmm_(low_rank, up.weight.T)
        else:
            output = nn.functional.linear(low_rank, up.weight)
            for columns, linear in zip(output.split_with_sizes(self._widths, -1), self.linears, strict=True):
                lora.add_base_(columns, rows, linear.weight, linear.bias)
        return [output.unflatten(0, x.shape[:-1])]

    def _lay_out(self) -> list[Matrix]:
        """All the layers' adapters as one pair of factors."""
        downs = []
        ups = []
        for linear in self.linears:
            down, up = lora.factors(linear)
            nothing = torch.empty(0, device=linear.weight.device)
            downs.append(nothing.view(0, linear.in_features) if down is None else down)
            ups.append(nothing.view(linear.out_features, 0) if up is None else up)
        return [Matrix(factor.to(self._dtype), None) for factor in (torch.cat(downs), torch.block_diag(*ups))]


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
        matrices = [Matrix(linear.weight, linear.bias) for linear in self.linears]
        self._arrays = [(weight.numpy(), bias) for weight, bias in matrices]
        return matrices
