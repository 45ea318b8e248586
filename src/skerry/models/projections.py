"""Several linear layers applied to one input, with a backward pass that is lean on memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from skerry import private_apis
from skerry.attention.interface import compute_dtype
from skerry.kernels import quantized
from skerry.kernels.quantized import Matrix, Quantized
from skerry.models import lora

Prepare = Callable[..., Tensor]  # makes the layers' input [tokens, in_features], cheaply: a norm, or a gate
TENSORS_PER_LAYER = 4  # its weight, its bias, and its adapter's two factors. All but the first may be None


def add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where `total` may have a wider type than the factors."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


class Projection:
    """Applies each of `linears` to `prepare(*inputs)`, which is computed again in the backward pass and not kept."""

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        self.linears = linears

    def __call__(self, prepare: Prepare, *inputs: Tensor) -> Sequence[Tensor]:
        """Each layer's output [tokens, out_features]."""
        layers = [(lora.base_weight(linear), linear.bias, *lora.factors(linear)) for linear in self.linears]
        return _Project.apply(prepare, len(inputs), *inputs, *(part for layer in layers for part in layer))


def linear_forward(linear: Any, x: Tensor) -> Tensor:
    """A frozen linear layer's `forward`. peft's own adds a change to the rounded output: see `lora.add_base_`."""
    (output,) = Projection([linear])(lambda rows: rows, x.reshape(-1, x.shape[-1]))
    return output.unflatten(0, x.shape[:-1])


def _by_layer(parts: Sequence[Any]) -> list[Sequence[Any]]:
    return [parts[start : start + TENSORS_PER_LAYER] for start in range(0, len(parts), TENSORS_PER_LAYER)]


class _Project(torch.autograd.Function):
    """`tensors` are the inputs of `prepare`, and then each layer's tensors."""

    @staticmethod
    def forward(ctx: Any, prepare: Prepare, input_count: int, *tensors: Matrix | None) -> tuple[Tensor, ...]:
        x = prepare(*tensors[:input_count])
        x = x.to(compute_dtype(x))
        outputs = []
        low_ranks: list[Tensor | None] = []  # each adapter's [tokens, rank]
        for weight, bias, down, up in _by_layer(tensors[input_count:]):
            low_rank = None
            if down is not None:
                low_rank = nn.functional.linear(x, down)
                output = lora.add_base_(nn.functional.linear(low_rank, up), x, weight, bias)
            elif quantized.is_narrower(weight, x.dtype):
                output = lora.add_base_(x.new_zeros(len(x), weight.shape[0]), x, weight, bias)
            else:
                output = nn.functional.linear(x, weight, bias)
            low_ranks.append(low_rank)
            outputs.append(output)
        ctx.quantized = {place: each for place, each in enumerate(tensors) if isinstance(each, Quantized)}
        ctx.save_for_backward(*(None if isinstance(each, Quantized) else each for each in tensors), *low_ranks)
        ctx.prepare = prepare
        ctx.input_count = input_count
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = [ctx.quantized.get(place, tensor) for place, tensor in enumerate(ctx.saved_tensors)]
        inputs = [tensor.detach().requires_grad_() for tensor in saved[: ctx.input_count]]
        layers = _by_layer(saved[ctx.input_count : -len(grads)])
        low_ranks = saved[-len(grads) :]
        needs_grads = _by_layer(ctx.needs_input_grad[2 + ctx.input_count :])
        if grads[0].is_cpu and not private_apis.cpu_has_native_bf16():  # emulated, these products take 20 times as long
            grads = tuple(grad.float() for grad in grads)
        with torch.enable_grad():
            prepared = ctx.prepare(*inputs).to(grads[0].dtype)
        x = prepared.detach()

        grad_x = None
        grad_parameters: list[Tensor | None] = []
        for grad, layer, low_rank, needs_grad in zip(grads, layers, low_ranks, needs_grads, strict=True):
            weight, _, down, up = layer
            weight_trains, bias_trains, _, _ = needs_grad
            grad_weight = grad_down = grad_up = None
            if weight_trains and weight.is_leaf and weight.grad is not None:
                add_product_(weight.grad, grad.T, x)  # one pass fewer than if autograd added it up
            elif weight_trains:
                grad_weight = grad.T @ x
            grad_bias = grad.sum(0) if bias_trains else None

            for rows, piece in quantized.pieces(weight, x.dtype):
                grad_x = grad[:, rows] @ piece if grad_x is None else grad_x.addmm_(grad[:, rows], piece)
            assert grad_x is not None
            if down is not None:
                grad_low_rank = grad @ up.to(x.dtype)
                grad_x.addmm_(grad_low_rank, down.to(x.dtype))
                grad_down = grad_low_rank.T @ x
                grad_up = grad.T @ low_rank.to(x.dtype)
            grad_parameters += [grad_weight, grad_bias, grad_down, grad_up]
        return None, None, *torch.autograd.grad(prepared, inputs, grad_x), *grad_parameters
