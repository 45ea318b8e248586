"""Every use of a private or undocumented name of torch, transformers and peft.

Any release may change these names, so pyproject.toml has a ceiling for each library, and tests/test_private_apis.py has
a test for each function here. Each also has a way out, which is one of:

- it falls back to a public path;
- a `has_...` function says whether it is there, so that the caller can take another path;
- it raises an error that names the version to install.
"""

import ctypes
import importlib.metadata
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from skerry.errors import UsageError

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor
    from transformers import PreTrainedModel

NEWEST_TESTED = {"torch": "2.16", "transformers": "5.27", "peft": "0.22"}


def _changed(library: str, what: str) -> UsageError:
    installed = importlib.metadata.version(library)
    return UsageError(
        f"{library} {installed} has changed {what}, which Skerry needs. "
        f'Install a version that Skerry was tested with: pip install "{library}=={NEWEST_TESTED[library]}.*"'
    )


def _has_operators(namespace: object, *names: str) -> bool:
    return all(hasattr(namespace, name) for name in names)


# The CPU


def cpu_has_native_bf16() -> bool:
    """Whether the CPU multiplies bf16 in hardware. If torch cannot say, the answer is no: fp32 is always right."""
    if hasattr(torch.cpu, "get_capabilities"):
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_tile"))
    try:
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    except AttributeError:
        return False


def openmp_parallel_address() -> int | None:
    """The address of `GOMP_parallel(function, data, threads, flags)` in torch's OpenMP library, if it has one."""
    if sys.platform != "linux":
        return None
    try:
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except AttributeError, OSError:
        return None
    return ctypes.cast(function, ctypes.c_void_p).value


# torch's fused attention on a CPU. The public `scaled_dot_product_attention` does not return the log-sum-exp.


def has_cpu_flash_attention() -> bool:
    """Whether `cpu_flash_attention` and its backward can be called."""
    forward = "_scaled_dot_product_flash_attention_for_cpu"
    return _has_operators(torch.ops.aten, forward, f"{forward}_backward")


def cpu_flash_attention(
    query: Tensor,  # [batch, heads, queries, head_dim]
    key: Tensor,  # [batch, key_heads, keys, head_dim]
    value: Tensor,  # [batch, key_heads, keys, head_dim]
    *,
    scale: float,
    mask: Tensor | None,  # added to the scores
    causal: bool,
) -> tuple[Tensor, Tensor]:
    """Attention's output [batch, heads, queries, head_dim], and its scores' log-sum-exp [batch, heads, queries]."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, is_causal=causal, attn_mask=mask, scale=scale
    )


def cpu_flash_attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    *,
    scale: float,
    mask: Tensor | None,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of query, key and value. Shapes are as in `cpu_flash_attention`."""
    dropout = 0.0
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, query, key, value, output, logsumexp, dropout, causal, attn_mask=mask, scale=scale
    )


# torch's FlashAttention on a GPU, for sequences of varying length. Its public form always saves its keys for the
# backward pass, and Skerry gathers those anew instead.


class VarlenLayout(NamedTuple):
    """Where the sequences lie in the packed queries and keys."""

    query_starts: Tensor  # [sequences + 1], int32
    key_starts: Tensor  # [sequences + 1], int32
    most_queries: int  # of one sequence
    most_keys: int


class VarlenState(NamedTuple):
    """What the backward pass needs of the forward, besides its inputs and its output."""

    logsumexp: Tensor  # [heads, queries]
    random_state: list[Tensor]


def has_varlen_flash_attention() -> bool:
    """Whether `varlen_flash_attention` and its backward can be called."""
    return _has_operators(torch.ops.aten, "_flash_attention_forward", "_flash_attention_backward")


def varlen_flash_attention(
    query: Tensor,  # [queries, heads, head_dim]
    key: Tensor,  # [keys, key_heads, head_dim]
    value: Tensor,  # [keys, key_heads, head_dim]
    layout: VarlenLayout,
    *,
    scale: float,
    window: int | None,
) -> tuple[Tensor, VarlenState]:
    """Causal attention's output [queries, heads, head_dim]. A sequence's queries are its last tokens."""
    dropout, causal, debug_mask = 0.0, True, False
    output, logsumexp, *random_state, _ = torch.ops.aten._flash_attention_forward(
        query, key, value, *layout, dropout, causal, debug_mask, scale=scale, **_window_arguments(window)
    )
    return output, VarlenState(logsumexp, random_state)


def varlen_flash_attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    state: VarlenState,
    layout: VarlenLayout,
    *,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of query, key and value. Shapes are as in `varlen_flash_attention`."""
    dropout, causal = 0.0, True
    tensors = (grad, query, key, value, output, state.logsumexp)
    return torch.ops.aten._flash_attention_backward(
        *tensors, *layout, dropout, causal, *state.random_state, scale=scale, **_window_arguments(window)
    )


def _window_arguments(window: int | None) -> dict[str, int]:
    if not window:
        return {}
    return {"window_size_left": window - 1, "window_size_right": 0}


# oneDNN's linear layers, whose weights are packed in a blocked layout


def has_packed_linear(dtype: torch.dtype) -> bool:
    """Whether `pack_linear_weight` and `packed_linear` work on this CPU in fp32 or bf16."""
    operators = ("_reorder_linear_weight", "_linear_pointwise", "_is_mkldnn_bf16_supported")
    if not torch.backends.mkldnn.is_available() or not _has_operators(torch.ops.mkldnn, *operators):
        return False
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def pack_linear_weight(weight: Tensor, expected_rows: int = 32) -> Tensor:
    """A copy of `weight` [out_features, in_features], laid out for inputs of about `expected_rows` rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, expected_rows)


def packed_linear(x: Tensor, packed_weight: Tensor, bias: Tensor | None) -> Tensor:
    """`nn.functional.linear` with a packed weight."""
    return torch.ops.mkldnn._linear_pointwise(x, packed_weight, bias, "none", [], "")


# Sharded tensors


def dtensor_like(shard: Tensor, parameter: DTensor) -> Tensor:
    """`shard` as this rank's part of a tensor that is sharded as `parameter` is. It stays on its device."""
    from torch.distributed.tensor import DTensor

    try:
        return DTensor(shard, parameter._spec, requires_grad=False)
    except AttributeError, TypeError:
        pass

    # The public way moves the shard to the mesh's device, so it cannot serve one that is offloaded.
    if shard.device.type != parameter.device_mesh.device_type:
        raise _changed("torch", "how a sharded tensor is made on the CPU for trainer.offload")
    return DTensor.from_local(
        shard, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
    )


# transformers


def can_set_attention(model: PreTrainedModel) -> bool:
    """Whether `set_attn_implementation` has an effect on this model.

    If transformers cannot say, the answer is yes: the start-up check then finds out by comparing logits.
    """
    ask = getattr(model, "_can_set_attn_implementation", None)
    return ask is None or ask()


def attention_implementation(model: PreTrainedModel) -> str:
    """The name of the model's current attention, as `set_attn_implementation` takes it."""
    try:
        return model.config._attn_implementation
    except AttributeError:
        raise _changed("transformers", "where a model names its attention") from None


def to_checkpoint_layout(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of the model's tensors, named and shaped as in its files. Loading renames some, and stacks experts."""
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:
        raise _changed("transformers", "how weights are converted for saving") from None
    return revert_weight_conversion(model, tensors)


def grouped_product(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each run of rows of `x` [rows, in], which ends at `ends[i]`, times `weights[i]` [in, out]. No autocast applies.

    transformers' function takes torch's kernel where the device has one, and a loop elsewhere.
    """
    try:
        from transformers.integrations.moe import _grouped_mm
    except ImportError:
        return nn.functional.grouped_mm(x, weights, offs=ends)
    return _grouped_mm(x, weights, offs=ends)


def activate_experts(module: Any, projected: Tensor) -> Tensor:
    """What an experts module does between its two matrices."""
    try:
        activate = module._apply_gate if module.has_gate else module.act_fn
    except AttributeError:
        raise _changed("transformers", "how experts apply their gate") from None
    return activate(projected)


def norm_experts(module: Any, output: Tensor, experts: Tensor) -> Tensor:
    """What it does after them. `experts` [rows] has each row's expert."""
    if not getattr(module, "has_post_expert_norm", False):
        return output
    try:
        norm = module._apply_post_expert_norm
    except AttributeError:
        raise _changed("transformers", "how experts norm their output") from None
    return norm(output, experts)


def device_map_that_skips(tensor_names: Iterable[str]) -> dict[str, str] | None:
    """A `device_map` with which `from_pretrained` leaves these tensors unread, and reads the others to the CPU.

    It does not name the others, whose default is the CPU: with two devices in the map, transformers would add hooks
    that run the model across both. Pass the loaded model to `check_skipped`.
    """
    return dict.fromkeys(tensor_names, "meta") or None


def check_skipped(model: PreTrainedModel, tensor_names: Iterable[str]) -> None:
    """Raise unless `device_map_that_skips(tensor_names)` had its effect on this model."""
    unread = {name for name, parameter in model.named_parameters() if parameter.is_meta}
    skipped = set(tensor_names) & {name for name, _ in model.named_parameters()}
    has_hooks = any(hasattr(module, "_hf_hook") for module in model.modules())
    if unread != skipped or has_hooks:
        raise _changed("transformers", "how a part of a model is loaded")


# peft


class LoraWeights(NamedTuple):
    """One linear layer's adapter. It adds `scaling * up @ down` to the layer's weight."""

    down: Tensor  # [rank, in_features]
    up: Tensor  # [out_features, rank]
    scaling: float
    is_base_transposed: bool  # the layer's weight is [in_features, out_features], as in GPT-2


def has_lora(module: nn.Module) -> bool:
    """Whether peft has put a LoRA adapter on this module."""
    return hasattr(module, "lora_A")


def lora_weights(layer: nn.Module, adapter: str) -> LoraWeights:
    """The adapter named `adapter` of a linear layer that `has_lora`."""
    try:
        down = layer.lora_A[adapter].weight  # type: ignore[index, union-attr]
        up = layer.lora_B[adapter].weight  # type: ignore[index, union-attr]
        return LoraWeights(down, up, layer.scaling[adapter], layer.fan_in_fan_out)  # type: ignore[index, arg-type]
    except AttributeError, KeyError:
        raise _changed("peft", "where a layer keeps its adapter") from None


def is_lora_linear(module: nn.Module) -> bool:
    """Whether this is peft's adapted linear layer, and not an adapted embedding or convolution."""
    try:
        from peft.tuners.lora import Linear
    except ImportError:
        raise _changed("peft", "its class of adapted linear layers") from None
    return isinstance(module, Linear)


def adapted_parameter(module: nn.Module) -> tuple[nn.Module, str] | None:
    """If this is peft's adapter of a bare parameter, the module that has that parameter, and its name there."""
    name = getattr(module, "parameter_name", None) if has_lora(module) else None
    return (module.get_base_layer(), name) if isinstance(name, str) else None  # type: ignore[operator]


def has_lora_variant(module: nn.Module) -> bool:
    """Whether the module's adapter is a variant of LoRA, such as DoRA."""
    if not has_lora(module):
        return False
    try:
        return bool(module.lora_variant)
    except AttributeError:
        raise _changed("peft", "how a layer names its variant of LoRA") from None
