"""The forward of a layer's experts: in the run's precision, on a base that may be quantized, with adapters kept apart.

transformers' own ignores autocast, and peft's adds an adapter to the weights, where bf16 rounds a young one away.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from skerry import private_apis
from skerry.attention.interface import compute_dtype
from skerry.kernels.quantized import Matrix, is_narrower

RANK_MULTIPLE = 8  # a grouped product needs rows of whole 16 bytes

ExpertsModule = Any  # a module that follows transformers' interface for experts
# An adapter's down [experts, rank, in_features] and up [experts, out_features, rank]
Factors = Callable[[], tuple[Tensor, Tensor]]


def is_experts(module: nn.Module) -> bool:
    """Whether the module holds a layer's experts as stacked matrices, in the way that transformers standardises."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def matrix_names(module: ExpertsModule) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


class Experts:
    """An experts module's `forward`. `adapters` are by the name of the matrix that they adapt."""

    def __init__(self, module: ExpertsModule, adapters: dict[str, Factors]) -> None:
        self._module = module
        self._adapters = adapters

    def __call__(
        self,
        hidden_states: Tensor,  # [tokens, hidden]
        top_k_index: Tensor,  # [tokens, k]: each token's experts
        top_k_weights: Tensor,  # [tokens, k]
    ) -> Tensor:
        module = self._module
        dtype = compute_dtype(hidden_states)
        chosen, order = top_k_index.flatten().sort(stable=True)
        experts = torch.arange(module.down_proj.shape[0], device=chosen.device)
        ends = torch.searchsorted(chosen, experts, right=True, out_int32=True)  # of each expert's rows

        up, down = matrix_names(module)
        with torch.autocast(hidden_states.device.type, enabled=False):
            x = hidden_states.to(dtype).index_select(0, order // top_k_index.shape[1])
            x = private_apis.activate_experts(module, self._project(up, x, chosen, ends))
            x = private_apis.norm_experts(module, self._project(down, x.to(dtype), chosen, ends), chosen)
            by_token = x.index_select(0, order.argsort()).unflatten(0, top_k_index.shape)
            return (by_token * top_k_weights[..., None].float()).sum(1).to(hidden_states.dtype)

    def _project(self, name: str, x: Tensor, chosen: Tensor, ends: Tensor) -> Tensor:
        module = self._module
        weight: Matrix = getattr(module, name)
        if is_narrower(weight, x.dtype):
            output = _WidenedProduct.apply(x, weight, module.is_transposed, ends)
        else:
            output = private_apis.grouped_product(x, _in_by_out(weight, x.dtype, module.is_transposed), ends)

        if name in self._adapters:
            down, up = (factor.to(x.dtype) for factor in self._adapters[name]())
            padding = -up.shape[-1] % RANK_MULTIPLE
            down, up = nn.functional.pad(down, (0, 0, 0, padding)), nn.functional.pad(up, (0, padding)).contiguous()
            change = private_apis.grouped_product(private_apis.grouped_product(x, down.mT, ends), up.mT, ends)
            output = output.float() + change  # in fp32, which holds a change that is below a step of bf16
        if module.has_bias:
            output = output + getattr(module, f"{name}_bias").index_select(0, chosen)
        return output


def _in_by_out(weight: Matrix, dtype: torch.dtype, is_transposed: bool) -> Tensor:
    """[experts, in_features, out_features]"""
    return weight.to(dtype) if is_transposed else weight.to(dtype).mT


class _WidenedProduct(torch.autograd.Function):
    """The product with frozen weights that are stored narrower. The backward pass widens them again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Matrix, is_transposed: bool, ends: Tensor) -> Tensor:
        ctx.arguments = weight, is_transposed, ends
        return private_apis.grouped_product(x, _in_by_out(weight, x.dtype, is_transposed), ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, is_transposed, ends = ctx.arguments
        out_by_in = _in_by_out(weight, grad.dtype, is_transposed).mT
        return private_apis.grouped_product(grad.contiguous(), out_by_in, ends), None, None, None
