"""LoRA adapters, through peft. It is imported only when needed, since that takes seconds."""

import copy
import dataclasses
import functools
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from skerry.attention.interface import compute_dtype
from skerry.config import LoraConfig
from skerry.errors import UsageError, first_line, suggestion
from skerry.models.loading import ModelSpec, load_model
from skerry.models.routers import routers

NAME = "default"  # peft's name for a model's only adapter


def attach(model: Any, spec: ModelSpec) -> Any:
    """Add the adapter to `model` in place and freeze all else. Returns peft's handle on it."""
    handle = _wrap(model, spec)
    for layer in model.modules():
        if hasattr(layer, "lora_A"):
            layer.forward = functools.partial(_forward, layer)
    return handle


def add_base_(change: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Add a linear layer's output to the `change` that its adapter makes, in place. Both are [tokens, features].

    A young adapter's change is smaller than a step of bf16, so adding it to rounded weights or to a rounded output
    erases it. In this order it enters the product's fp32 sum, before anything is rounded.
    """
    change.addmm_(x, weight.to(x.dtype).T)
    return change if bias is None else change.add_(bias)


def _forward(layer: Any, x: Tensor) -> Tensor:
    """An adapted layer's forward. peft's own adds the change to the rounded output: see `add_base_`."""
    down, up = factors(layer)
    assert down is not None
    assert up is not None
    rows = x.reshape(-1, x.shape[-1]).to(compute_dtype(x))
    change = nn.functional.linear(nn.functional.linear(rows, down), up)
    weight = layer.weight.T if layer.fan_in_fan_out else layer.weight
    return add_base_(change, rows, weight, layer.bias).unflatten(0, x.shape[:-1])


def _wrap(model: Any, spec: ModelSpec) -> Any:
    import peft

    config = spec.lora
    assert config is not None
    if config.adapter is None:
        targets = _targets(model, config.targets)
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM", r=config.rank, lora_alpha=config.alpha, target_modules=targets
        )
        # The engine and the trainer each make the adapter, and must get the same.
        with torch.random.fork_rng(devices=()), warnings.catch_warnings(action="ignore"):  # that GPT-2 is transposed
            torch.default_generator.manual_seed(spec.seed)
            return peft.get_peft_model(model, settings).eval()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            handle = peft.PeftModel.from_pretrained(model, config.adapter, is_trainable=True, torch_device="cpu")
    except Exception as error:
        raise UsageError(
            f'lora.adapter = "{config.adapter}": it does not load as an adapter of this model. ({first_line(error)})'
        ) from error
    if problem := _unsupported(handle):
        raise UsageError(f'lora.adapter = "{config.adapter}" {problem}. Merge it, and give the result as model.')
    return handle.eval()


def rank(config: LoraConfig) -> int:
    import peft

    if not config.adapter:
        return config.rank or 0
    stored = peft.LoraConfig.from_pretrained(config.adapter)
    return max([stored.r, *stored.rank_pattern.values()])


def factors(linear: Any) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """A layer's adapter as (down, up), which add `up @ down` to its weight."""
    if not hasattr(linear, "lora_A"):
        return None, None
    return linear.lora_A[NAME].weight, linear.lora_B[NAME].weight * linear.scaling[NAME]


def save(handle: Any, tensors: dict[str, Tensor], folder: Path) -> None:
    """`tensors` are named as in the model that `handle` wraps."""
    state = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    # Left to decide about the embeddings, peft would ask the hub.
    handle.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # an empty form


def on_exact_base(handle: Any, spec: ModelSpec) -> Any:
    """A new model from the files, with this adapter. The base in memory may be rounded."""
    import peft

    with warnings.catch_warnings(action="ignore"):
        fresh = peft.get_peft_model(
            load_model(dataclasses.replace(spec, device="cpu")), copy.deepcopy(handle.peft_config[NAME])
        )
    peft.set_peft_model_state_dict(fresh, peft.get_peft_model_state_dict(handle, save_embedding_layers=False))
    return fresh.get_base_model()


def _targets(model: Any, wanted: list[str]) -> list[str]:
    """Whole names, so that a vision tower's layers of the same name are left alone. So is a router, unless named."""
    inside = {*model.get_decoder().modules()} - {model.get_output_embeddings()}
    routing = {module for router in routers(model) for module in router.modules()}
    linears = {
        name: module
        for name, module in model.named_modules()
        if module in inside and (type(module) is nn.Linear or type(module).__name__ == "Conv1D")
    }
    known = dict.fromkeys(name.rpartition(".")[2] for name in linears)
    for target in wanted:
        if not any(f".{name}".endswith(f".{target}") for name in linears):
            raise UsageError(
                f'lora.targets: no linear layer "{target}" (found: {", ".join(known)}).{suggestion(target, known)}'
            )
    endings = tuple(f".{target}" for target in wanted)
    return [
        name for name, module in linears.items() if (f".{name}".endswith(endings) if wanted else module not in routing)
    ]


def _unsupported(handle: Any) -> str | None:
    from peft.tuners.lora import Linear

    config, model = handle.peft_config[NAME], handle.get_base_model()
    if config.peft_type != "LORA" or any(getattr(module, "lora_variant", None) for module in model.modules()):
        return "is not plain LoRA"
    others = [
        n
        for n, p in model.named_parameters()
        if p.requires_grad and not n.endswith((f".lora_A.{NAME}.weight", f".lora_B.{NAME}.weight"))
    ]
    others += [
        name for name, layer in model.named_modules() if hasattr(layer, "lora_A") and not isinstance(layer, Linear)
    ]
    if others or hasattr(model.get_output_embeddings(), "lora_A"):
        return f"changes more than the decoder's linear layers, such as {next(iter(others), 'the head')}"
    return None
