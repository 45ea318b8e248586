"""Two ways to apply several linear layers to one input: lean on memory for training, fast for decoding."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from skerry.models import compiled, lora
from skerry.models.attention import compute_dtype
from skerry.models.blocks import recurring

Prepare = Callable[..., Tensor]
STREAMED_ROWS = 192  # with more, reading the weights takes little of a product's time
STREAMED_ALONE = 512  # outputs. Fusing layers that have this many would cost a copy and gain nothing


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total` may have a wider type than the factors."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


class Projection:
    """Applies `linears` to `prepare(*inputs)`. That cheap element-wise result is recomputed in backward, not kept."""

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        self.linears = linears

    def __call__(self, prepare: Prepare, *inputs: Tensor) -> Sequence[Tensor]:
        parameters = [part for linear in self.linears for part in (linear.weight, linear.bias, *lora.factors(linear))]
        return _Project.apply(prepare, len(inputs), *inputs, *parameters)


def _by_layer(parts: Sequence[Any]) -> Iterator[Sequence[Any]]:
    """Each layer's weight, bias, and its adapter's two factors."""
    return (parts[index : index + 4] for index in range(0, len(parts), 4))


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, prepare: Prepare, count: int, *tensors: Any) -> tuple[Tensor, ...]:
        x = prepare(*tensors[:count])
        x = x.to(compute_dtype(x))
        outputs, narrow = [], list[Any]()
        for weight, bias, down, up in _by_layer(tensors[count:]):
            outputs.append(nn.functional.linear(x, weight, bias))
            narrow.append(None if down is None else nn.functional.linear(x, down))
            if down is not None:
                outputs[-1].addmm_(narrow[-1], up.T.to(x.dtype))
        ctx.save_for_backward(*tensors, *narrow)
        ctx.prepare, ctx.count = prepare, count
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors, count = ctx.saved_tensors, ctx.count
        inputs = [tensor.detach().requires_grad_() for tensor in tensors[:count]]
        with torch.enable_grad():
            prepared = ctx.prepare(*inputs).to(grads[0].dtype)
        x, needs = prepared.detach(), _by_layer(ctx.needs_input_grad[2 + count :])
        layers = zip(grads, _by_layer(tensors[count : -len(grads)]), tensors[-len(grads) :], needs, strict=True)
        grad_x, grad_parameters = None, []
        for grad, (weight, _, down, up), narrow, (trains, bias_trains, _, _) in layers:
            if trains and weight.is_leaf and weight.grad is not None:
                add_product_(weight.grad, grad.T, x)  # one pass fewer than if autograd added it up
                trains = False
            weight = weight.to(x.dtype)
            grad_x = grad @ weight if grad_x is None else grad_x.addmm_(grad, weight)
            grad_parameters += [grad.T @ x if trains else None, grad.sum(0) if bias_trains else None, None, None]
            if down is not None:
                grad_narrow = grad @ up.to(x.dtype)
                grad_x.addmm_(grad_narrow, down.to(x.dtype))
                grad_parameters[-2:] = grad_narrow.T @ x, grad.T @ narrow
        return None, None, *torch.autograd.grad(prepared, inputs, grad_x), *grad_parameters


class FusedProjection(Projection):
    """One matrix product for all the layers, without gradients."""

    def __init__(self, linears: Sequence[nn.Linear], piece_rows: int | None = None) -> None:
        super().__init__(linears)
        self._piece_rows = piece_rows
        self._widths = [linear.out_features for linear in linears]
        weight = linears[0].weight
        self._dtype = weight.dtype
        self.packs = weight.is_cpu and torch.backends.mkldnn.is_available()
        self.packs = self.packs and (weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
        # The loop is made for AVX2, where it takes two thirds of oneDNN's time and needs no packing.
        streams = self.packs and weight.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2"
        self._loops = compiled.loops("decode", weight) if streams else None
        self._stays_apart = bool(self._loops) and min(self._widths) >= STREAMED_ALONE
        self._fused: list[tuple[Tensor, Tensor | None]] = []  # weight and bias, in pieces

    def forget(self) -> None:
        """Free what was derived from the parameters. It must be called when they change."""
        self._fused = []

    def linear(self, x: Tensor) -> Tensor:
        parts = self._products(x)
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def __call__(self, prepare: Prepare, *inputs: Tensor) -> Sequence[Tensor]:
        x = prepare(*inputs)
        return self._products(x) if self._stays_apart else self.linear(x).split_with_sizes(self._widths, -1)

    def _products(self, x: Tensor) -> list[Tensor]:
        self._fused, x = self._fused or self._fuse(), x.to(self._dtype)
        if self._loops and x.shape[:-1].numel() <= STREAMED_ROWS:
            return [self._loops.linear(x, *piece) for piece in self._fused]
        if self._loops or not self.packs:
            return [nn.functional.linear(x, *piece) for piece in self._fused]
        return [torch.ops.mkldnn._linear_pointwise(x, *piece, "none", [], "") for piece in self._fused]

    def _fuse(self) -> list[tuple[Tensor, Tensor | None]]:
        weights = [self._merged(linear) for linear in self.linears]
        if self._stays_apart:
            return [(weight, linear.bias) for weight, linear in zip(weights, self.linears, strict=True)]
        weight, shape = weights[0], (sum(self._widths), weights[0].shape[1])
        if len(weights) > 1:
            weight = torch.cat(weights, out=recurring(weight, shape))
        bias = None if self.linears[0].bias is None else torch.cat([linear.bias for linear in self.linears])
        if self._loops:
            return [(weight, bias)]
        if self.packs:
            # oneDNN's blocked layout: with few rows it is up to twice as fast as a plain product.
            pack, rows = torch.ops.mkldnn._reorder_linear_weight, self._piece_rows or len(weight)
            pieces = (slice(start, start + rows) for start in range(0, len(weight), rows))
            return [(pack(weight[at].to(self._dtype), 32), None if bias is None else bias[at]) for at in pieces]
        for parameter, view in zip(weights, weight.split(self._widths), strict=True):
            parameter.data = view  # so that a GPU does not hold the matrix twice
        return [(weight, bias)]

    def _merged(self, linear: nn.Linear) -> Tensor:
        """With its adapter added in, a layer decodes as fast as without one."""
        down, up = lora.factors(linear)
        if down is None or up is None:
            return linear.weight
        with torch.autocast(down.device.type, enabled=False):
            base = linear.weight.float()
            return torch.addmm(base, up.float(), down.float(), out=recurring(base, base.shape)).to(self._dtype)
