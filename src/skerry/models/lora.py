"""LoRA adapters, through peft. It is imported only when needed, since that takes seconds."""

import copy
import functools
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import Conv1D, PreTrainedModel

from skerry import private_apis
from skerry.attention.interface import compute_dtype
from skerry.config import LoraConfig
from skerry.errors import UsageError, first_line, suggestion
from skerry.models import whole_model
from skerry.models.loading import ModelSpec
from skerry.models.routers import routers

if TYPE_CHECKING:
    from peft import PeftModel

ALL_LINEAR = "all-linear"  # peft's word for the default targets
ADAPTER_NAME = "default"  # peft's name for a model's only adapter


def attach(model: PreTrainedModel, spec: ModelSpec, names: whole_model.Names | None) -> "PeftModel":
    """Add the adapter to `model` in place, and freeze all else. Returns peft's wrapper of the model."""
    assert spec.lora is not None
    if spec.lora.adapter is None:
        adapter = _new_adapter(model, spec.lora, spec.seed)
    else:
        adapter = _load_adapter(model, spec.lora.adapter, names)

    for layer in model.modules():
        if private_apis.has_lora(layer):
            layer.forward = functools.partial(_adapted_forward, layer)
    return adapter.eval()


def attach_copy(model: PreTrainedModel, adapter: "PeftModel") -> None:
    """Add a copy of another model's adapter to `model`, in place."""
    import peft

    with warnings.catch_warnings(action="ignore"):
        wrapper = peft.get_peft_model(model, copy.deepcopy(adapter.peft_config[ADAPTER_NAME]))
    state = peft.get_peft_model_state_dict(adapter, save_embedding_layers=False)
    peft.set_peft_model_state_dict(wrapper, state)


def factors(linear: nn.Module) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """A layer's adapter as down [rank, in_features] and up [out_features, rank]. It adds `up @ down` to the weight."""
    if not private_apis.has_lora(linear):
        return None, None
    weights = private_apis.lora_weights(linear, ADAPTER_NAME)
    return weights.down, weights.up * weights.scaling


def is_transposed(layer: nn.Module) -> bool:
    """Whether an adapted layer's weight is [in_features, out_features], as in GPT-2."""
    return private_apis.lora_weights(layer, ADAPTER_NAME).is_base_transposed


def is_factor(parameter_name: str) -> bool:
    """Whether a parameter belongs to an adapter."""
    return ".lora_" in parameter_name


def name_without_adapter(parameter_name: str) -> str:
    """The name that a parameter of the base model had before an adapter wrapped its layer."""
    return parameter_name.replace(".base_layer", "")


def add_base_(
    change: Tensor,  # [tokens, out_features]
    x: Tensor,  # [tokens, in_features]
    weight: Tensor,  # [out_features, in_features]
    bias: Tensor | None,
) -> Tensor:
    """Add a linear layer's output to the `change` that its adapter makes, in place.

    A young adapter's change is smaller than a step of bf16, so adding it to rounded weights or to a rounded output
    erases it. In this order it enters the product's fp32 sum, before anything is rounded.
    """
    change.addmm_(x, weight.to(x.dtype).T)
    return change if bias is None else change.add_(bias)


def rank(config: LoraConfig) -> int:
    """The largest rank of any layer's adapter."""
    import peft

    if not config.adapter:
        return config.rank or 0
    stored = peft.LoraConfig.from_pretrained(config.adapter)
    return max([stored.r, *stored.rank_pattern.values()])


def save(adapter: "PeftModel", tensors: dict[str, Tensor], folder: Path) -> None:
    """Write a folder that peft loads. `tensors` are the adapter's factors, named as in the model that it wraps."""
    state = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    # Left to decide about the embeddings, peft would ask the hub.
    adapter.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # an empty form


def _adapted_forward(layer: nn.Linear, x: Tensor) -> Tensor:
    """An adapted layer's forward. peft's own adds the change to the rounded output: see `add_base_`."""
    down, up, scaling, is_base_transposed = private_apis.lora_weights(layer, ADAPTER_NAME)
    up = up * scaling
    rows = x.reshape(-1, x.shape[-1]).to(compute_dtype(x))  # [tokens, in_features]
    change = nn.functional.linear(nn.functional.linear(rows, down), up)  # [tokens, out_features]

    weight = layer.weight.T if is_base_transposed else layer.weight
    return add_base_(change, rows, weight, layer.bias).unflatten(0, x.shape[:-1])


def _new_adapter(model: PreTrainedModel, config: LoraConfig, seed: int) -> "PeftModel":
    import peft

    targets = _target_layers(model, config.targets)
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=config.rank, lora_alpha=config.alpha, target_modules=targets)
    # peft warns that GPT-2's weights are transposed.
    with torch.random.fork_rng(devices=()), warnings.catch_warnings(action="ignore"):
        # The engine and the trainer each make the adapter, and must get the same.
        torch.default_generator.manual_seed(seed)
        return peft.get_peft_model(model, settings)


def _load_adapter(model: PreTrainedModel, folder: str, names: whole_model.Names | None) -> "PeftModel":
    import peft

    try:
        with warnings.catch_warnings(), whole_model.adapter_with_text_names(folder, names) as renamed:
            warnings.filterwarnings("error", "Found missing adapter keys")
            warnings.filterwarnings("ignore", ".* to a meta parameter")  # of a model that is built for its shapes
            adapter = peft.PeftModel.from_pretrained(model, renamed, is_trainable=True, torch_device="cpu")
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f'lora.adapter = "{folder}": it does not load as an adapter of this model. ({first_line(error)})'
        ) from error

    problem = _why_unsupported(adapter)
    if problem:
        raise UsageError(f'lora.adapter = "{folder}" {problem}. Merge it, and give the result as model.')
    return adapter


def _target_layers(model: PreTrainedModel, wanted: list[str]) -> list[str]:
    """The whole names of the layers to adapt: those whose names end as `wanted` says, or all but routers.

    Whole names, so that a vision tower's layers of the same name are left alone.
    """
    in_decoder = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    linears = {
        name: module
        for name, module in model.named_modules()
        if module in in_decoder and type(module) in (nn.Linear, Conv1D)
    }
    if not wanted or wanted == [ALL_LINEAR]:
        in_routers = {module for router in routers(model) for module in router.modules()}
        return [name for name, module in linears.items() if module not in in_routers]

    for target in wanted:
        if not any(_matches(name, target) for name in linears):
            known = dict.fromkeys(name.rpartition(".")[2] for name in linears)
            raise UsageError(
                f'lora.targets: no linear layer "{target}" (found: {", ".join(known)}).{suggestion(target, known)}'
            )
    return [name for name in linears if any(_matches(name, target) for target in wanted)]


def _matches(layer_name: str, target: str) -> bool:
    return layer_name == target or layer_name.endswith(f".{target}")


def _why_unsupported(adapter: "PeftModel") -> str | None:
    """What keeps Skerry from training a stored adapter, if anything does."""
    model = adapter.get_base_model()
    is_lora = adapter.peft_config[ADAPTER_NAME].peft_type == "LORA"
    if not is_lora or any(private_apis.has_lora_variant(module) for module in model.modules()):
        return "is not plain LoRA"

    factor_endings = (f".lora_A.{ADAPTER_NAME}.weight", f".lora_B.{ADAPTER_NAME}.weight")
    others = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not name.endswith(factor_endings):
            others.append(name)
    for name, layer in model.named_modules():
        if private_apis.has_lora(layer) and not private_apis.is_lora_linear(layer):
            others.append(name)
    if private_apis.has_lora(model.get_output_embeddings()):
        others.append("the head")

    if others:
        return f"changes more than the decoder's linear layers, such as {others[0]}"
    return None
