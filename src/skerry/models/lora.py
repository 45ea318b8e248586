"""LoRA adapters, through peft. It is imported only when needed, since that takes seconds."""

import importlib
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import Conv1D, PreTrainedModel

from skerry import private_apis
from skerry.config import LoraConfig
from skerry.errors import UsageError, first_line, suggestion
from skerry.kernels import quantized, torch_rows
from skerry.kernels.quantized import Matrix
from skerry.models import experts, recurrent, whole_model
from skerry.models.loading import ModelSpec, find_file
from skerry.models.routers import routers

if TYPE_CHECKING:
    from peft import PeftModel

ALL_LINEAR = "all-linear"  # peft's word for the default targets
ADAPTER_NAME = "default"  # peft's name for a model's only adapter
CHANGES_MORE = "changes more than linear layers and experts, such as {}"
ON_4_BITS = "trained_on_a_4bit_base.txt"  # the file by which an adapter says so
MAMBA_FAMILIES = ("nemotron_h", "falcon_h1")  # peft refuses to adapt the `out_proj` of their Mamba layers


def attach(model: PreTrainedModel, spec: ModelSpec, names: whole_model.Names | None) -> PeftModel:
    """Add the adapter to `model` in place, and freeze all else. Returns peft's wrapper of the model."""
    assert spec.lora is not None
    if spec.lora.adapter is None:
        return _new_adapter(model, spec, spec.lora).eval()
    return _load_adapter(model, spec.lora.adapter, names).eval()


def is_adapted_linear(module: nn.Module) -> bool:
    return private_apis.has_lora(module) and private_apis.is_lora_linear(module)


def factors(linear: nn.Module) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """A layer's adapter as down [rank, in_features] and up [out_features, rank]. It adds `up @ down` to the weight."""
    if not private_apis.has_lora(linear):
        return None, None
    weights = private_apis.lora_weights(linear, ADAPTER_NAME)
    return weights.down, weights.up * weights.scaling


def expert_factors(
    wrapper: nn.Module, whole: Callable[[Tensor], Tensor] = lambda tensor: tensor
) -> tuple[Tensor, Tensor]:
    """An adapter of stacked experts as down [experts, rank, in_features] and up [experts, out_features, rank]."""
    base, name = private_apis.adapted_parameter(wrapper)  # type: ignore[misc]
    count = getattr(base, name).shape[0]
    down, up, scaling, _ = private_apis.lora_weights(wrapper, ADAPTER_NAME)
    return whole(down).unflatten(0, (count, -1)), (whole(up) * scaling).unflatten(1, (-1, count)).permute(2, 0, 1)


def base_weight(linear: nn.Module) -> Matrix:
    """A linear layer's weight as [out_features, in_features]. GPT-2 holds it the other way."""
    weight: Any = linear.weight
    is_transposed = private_apis.has_lora(linear) and private_apis.lora_weights(linear, ADAPTER_NAME).is_base_transposed
    return weight.T if is_transposed else weight


def change_of(model: PreTrainedModel, name: str, whole: Callable[[Tensor], Tensor]) -> Tensor | None:
    """What the adapter adds to the base's parameter of this name. `whole` gathers a factor that is sharded."""
    place, _, attribute = name.rpartition(".")
    module = model.get_submodule(place)
    if is_adapted_linear(module) and attribute == "weight":
        down, up, scaling, is_base_transposed = private_apis.lora_weights(module, ADAPTER_NAME)
        change = (whole(up) * scaling) @ whole(down)
        return change.T.contiguous() if is_base_transposed else change

    for wrapper in module.modules():
        target = private_apis.adapted_parameter(wrapper)
        if target and target[1] == attribute and private_apis.has_lora(module):
            down, up = expert_factors(wrapper, whole)
            return down.mT @ up.mT if target[0].is_transposed else up @ down
    return None


def is_factor(parameter_name: str) -> bool:
    """Whether a parameter belongs to an adapter."""
    return ".lora_" in parameter_name


def name_without_adapter(parameter_name: str) -> str:
    """The name that a parameter of the base model had before an adapter wrapped its layer."""
    return parameter_name.replace(".base_layer", "")


def add_base_(
    change: Tensor,  # [tokens, out_features]
    x: Tensor,  # [tokens, in_features]
    weight: Matrix,  # [out_features, in_features]
    bias: Tensor | None,
) -> Tensor:
    """Add a linear layer's output to the `change` that its adapter makes, in place.

    A young adapter's change is smaller than a step of bf16, so adding it to rounded weights or to a rounded output
    erases it. In this order it enters the product's fp32 sum, before anything is rounded.
    """
    for rows, piece in quantized.pieces(weight, x.dtype):
        change[:, rows].addmm_(x, piece.T)
    return change if bias is None else change.add_(bias)


def rank(config: LoraConfig) -> int:
    """The largest rank of any layer's adapter."""
    if not config.adapter:
        return config.rank or 0
    stored = _import_peft().LoraConfig.from_pretrained(config.adapter)
    return max([stored.r, *stored.rank_pattern.values()])


def with_its_base(config: LoraConfig) -> LoraConfig:
    """The settings with the base that a stored adapter was trained on, unless they name one."""
    was_on_4_bits = config.adapter and "base" not in config.model_fields_set and find_file(config.adapter, ON_4_BITS)
    return config.model_copy(update={"base": "4bit"}) if was_on_4_bits else config


def save(adapter: PeftModel, tensors: dict[str, Tensor], folder: Path) -> None:
    """Write a folder that peft loads. `tensors` are the adapter's factors, named as in the model that it wraps."""
    state = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    # Left to decide about the embeddings, peft would ask the hub.
    adapter.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # an empty form


def _import_peft() -> ModuleType:
    if quantized.has_bitsandbytes():
        quantized.bitsandbytes()  # before peft imports it, which would let it fetch a kernel
    return importlib.import_module("peft")


def _new_adapter(model: PreTrainedModel, spec: ModelSpec, config: LoraConfig) -> PeftModel:
    peft = _import_peft()
    targets = _target_layers(model, config.targets, spec.trains_vision)
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.rank,
        lora_alpha=config.alpha,
        target_modules=targets,
        target_parameters=_expert_matrices(model) if config.experts else None,
    )
    # peft warns that GPT-2's weights are transposed.
    with torch.random.fork_rng(devices=()), warnings.catch_warnings(action="ignore"):
        # The engine and the trainer each make the adapter, and must get the same.
        torch.default_generator.manual_seed(spec.seed)
        adapter = peft.get_peft_model(model, settings)
    # peft has shortened the names. Loading them, it would take a shared expert's "down_proj" for every expert's.
    settings.target_modules = set(targets)
    return adapter


def _load_adapter(model: PreTrainedModel, folder: str, names: whole_model.Names | None) -> PeftModel:
    def refusal(problem: str) -> UsageError:
        return UsageError(f'lora.adapter = "{folder}" {problem}. Merge it, and give the result as model.')

    peft = _import_peft()
    try:
        with warnings.catch_warnings(), whole_model.adapter_with_text_names(folder, names) as renamed:
            warnings.filterwarnings("error", "Found missing adapter keys")
            warnings.filterwarnings("ignore", ".* to a meta parameter")  # of a model that is built for its shapes
            # peft would write these into the base, which is not there yet.
            for key in peft.load_peft_weights(renamed, device="cpu"):
                if key.endswith(".weight") and not is_factor(key):
                    raise refusal(CHANGES_MORE.format(key.removeprefix(whole_model.IN_PEFT)))
            adapter = peft.PeftModel.from_pretrained(model, renamed, is_trainable=True, torch_device="cpu")
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f'lora.adapter = "{folder}": it does not load as an adapter of this model. ({first_line(error)})'
        ) from error

    problem = _why_unsupported(adapter)
    if problem:
        raise refusal(problem)
    return adapter


def _target_layers(model: PreTrainedModel, wanted: list[str], with_tower: bool) -> list[str]:
    """The whole names of the layers to adapt: those whose names end as `wanted` says, or all but routers.

    Whole names, so that a vision tower's layers of the same name are left alone, unless it is `with_tower`.
    """
    adaptable = set((model if with_tower else model.get_decoder()).modules()) - {model.get_output_embeddings()}
    if model.config.model_type in MAMBA_FAMILIES:
        mixers = recurrent.mixers(model.get_decoder(), torch_rows)
        adaptable -= {mixer.module.out_proj for mixer in mixers}
    linears = {
        name: module
        for name, module in model.named_modules()
        if module in adaptable and type(module) in (nn.Linear, Conv1D)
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


def _expert_matrices(model: PreTrainedModel) -> list[str]:
    names = [
        f"{name}.{matrix}"
        for name, module in model.named_modules()
        if experts.is_experts(module)
        for matrix in experts.matrix_names(module)
    ]
    if not names:
        raise UsageError("lora.experts = true, but the model has no experts that are stacked in one tensor.")
    return names


def _matches(layer_name: str, target: str) -> bool:
    return layer_name == target or layer_name.endswith(f".{target}")


def _why_unsupported(adapter: PeftModel) -> str | None:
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
        base, matrix = private_apis.adapted_parameter(layer) or (layer, "")
        is_of_experts = experts.is_experts(base) and matrix in experts.matrix_names(base)
        if private_apis.has_lora(layer) and not is_adapted_linear(layer) and not is_of_experts:
            others.append(name)
    if private_apis.has_lora(model.get_output_embeddings()):
        others.append("the head")

    if others:
        return CHANGES_MORE.format(others[0])
    return None
