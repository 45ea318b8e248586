"""Several linear layers applied to one input, with a backward pass that is lean on memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from skerry.attention.interface import compute_dtype
from skerry.models import lora

Prepare = Callable[..., Tensor]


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
            if down is None:
                narrow.append(None)
                outputs.append(nn.functional.linear(x, weight, bias))
            else:
                narrow.append(nn.functional.linear(x, down))
                outputs.append(lora.add_base_(nn.functional.linear(narrow[-1], up), x, weight, bias))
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
