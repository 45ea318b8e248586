"""Writes a trained model as a folder that transformers or peft loads.

The weights are gathered and written part by part, so no rank ever holds all of them. With several ranks, all must call
these functions together, and the first one writes.
"""

import itertools
import json
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from skerry.models import lora, whole_model
from skerry.models.builder import TrainableModel, build_model
from skerry.models.loading import DTYPES, decoder_layers
from skerry.records import derive_seed
from skerry.training import originals
from skerry.training.chat_files import ChatFiles
from skerry.training.distributed.ranks import ALONE, Ranks, full_tensor

FILE_BYTES = 2**31
StateDict = dict[str, Tensor]


def export_model(
    trainable: TrainableModel, folder: Path, chat_files: ChatFiles | None, precision: str, ranks: Ranks = ALONE
) -> None:
    """Write a folder that plain transformers loads: the model with its adapter merged in, and its tokenizer.

    With `chat_files`, the folder is laid out as the original model's was, and has its files wherever they still hold.
    """
    model = trainable.model
    # A trainer in one process keeps a frozen base in the compute type, so the exact one is read again.
    if trainable.adapter and trainable.spec.precision != "fp32" and not ranks.mesh:
        model = build_model(replace(trainable.spec, device="cpu", lora=None)).model
        lora.attach_copy(model, trainable.adapter)

    save_model(model, folder, precision, ranks)
    if chat_files and ranks.index == 0:
        originals.restore(folder, chat_files.original, model, precision)
        chat_files.save(folder, trainable)


def save_checkpoint_model(trainable: TrainableModel, folder: Path, chat_files: ChatFiles | None, ranks: Ranks) -> None:
    """Write the model in fp32, as the trainer holds it."""
    save_model(trainable.model, folder, "fp32", ranks)
    if chat_files and ranks.index == 0:
        chat_files.save(folder, trainable)


def export_adapter(trainable: TrainableModel, folder: Path, chat_files: ChatFiles, ranks: Ranks = ALONE) -> None:
    """Write the model's adapter, with the tokenizer and the template that it was trained with."""
    save_adapter(trainable, folder, ranks)
    if ranks.index == 0:
        chat_files.save(folder, trainable)


def save_adapter(trainable: TrainableModel, folder: Path, ranks: Ranks = ALONE) -> None:
    """Write the model's adapter as a folder that peft loads."""
    assert trainable.adapter is not None
    # Frozen factors too: `trainer.freeze_router` also freezes the adapter of a router.
    weights = trainable.weights(frozen_too=True)
    factors = {name: full_tensor(tensor).cpu() for name, tensor in weights if lora.is_factor(name)}
    if ranks.index == 0:
        lora.save(trainable.adapter, factors, folder)
        if trainable.names:
            whole_model.rename_adapter_for_original(folder, trainable.names, trainable.spec.name)


def save_model(model: PreTrainedModel, folder: Path, precision: str, ranks: Ranks, tied_twice: bool = False) -> None:
    """Write the model's weights and configs.

    `tied_twice` writes tied weights under each of their names, for a reader that has untied them.
    """
    file_bytes = FILE_BYTES
    if ranks.count > 1:
        file_bytes = min(file_bytes, _size(model.parameters()) // ranks.count)
    files = parts(model, file_bytes, tied_twice)

    # Each file is first written to a folder apart, because transformers clears a folder of its other files.
    scratch = folder / "part"
    weight_map: dict[str, str] = {}
    for number, part in enumerate(files, 1):
        state = {name: tensor.cpu() for name, tensor in gathered(model, part, precision) if ranks.index == 0}
        if ranks.index != 0:
            continue
        _save_pretrained(model, _untied(state), scratch)
        file = (scratch / "model.safetensors").rename(folder / _file_name(number, len(files)))
        with safe_open(file, "pt") as written:
            weight_map |= dict.fromkeys(written.keys(), file.name)
    if ranks.index != 0:
        return

    if len(files) > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config = json.loads((scratch / "config.json").read_bytes())
    config["dtype"] = str(DTYPES[precision]).removeprefix("torch.")
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    model.generation_config.to_json_file(folder / "generation_config.json")
    shutil.rmtree(scratch)


def parts(model: PreTrainedModel, most_bytes: int, tied_twice: bool = False) -> list[StateDict]:
    """The base model's tensors, in parts of about `most_bytes`.

    No part splits a layer, because transformers may convert a layer's tensors together.
    """
    layer_prefixes = [f"{name}." for name in decoder_layers(model)]

    def layer_of(name: str) -> str | None:
        return next((prefix for prefix in layer_prefixes if name.startswith(prefix)), None)

    state = _base_state(model, tied_twice)
    found: list[StateDict] = [{}]
    for _, names in itertools.groupby(state, key=layer_of):
        tensors = {name: state[name] for name in names}
        if found[-1] and _size(found[-1].values()) + _size(tensors.values()) > most_bytes:
            found.append({})
        found[-1] |= tensors
    return found


def gathered(model: PreTrainedModel, part: StateDict, precision: str) -> Iterator[tuple[str, Tensor]]:
    """The whole tensors of one of `parts`, in `precision` and with the adapter merged in."""
    for name, tensor in part.items():
        value = full_tensor(tensor)

        module = model.get_submodule(name.rpartition(".")[0])
        down, up = lora.factors(module) if name.endswith(".weight") else (None, None)
        if down is not None and up is not None:
            change = full_tensor(up) @ full_tensor(down)  # [out_features, in_features]
            if lora.is_transposed(module):
                change = change.T
            value = _merged(name, value, change, precision)

        if isinstance(tensor, nn.Parameter):  # buffers keep their types
            value = value.to(DTYPES[precision])
        yield name, value


def _base_state(model: PreTrainedModel, tied_twice: bool) -> StateDict:
    """The model's state dict as it would be without an adapter."""
    state: StateDict = {}
    seen: set[int] = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        is_repeat = id(tensor) in seen
        seen.add(id(tensor))
        if lora.is_factor(name) or (is_repeat and not tied_twice):
            continue
        state[lora.name_without_adapter(name)] = tensor
    return state


def _untied(state: StateDict) -> StateDict:
    """`state` with no memory shared, since transformers would write only one of two tensors that share it."""
    untied: StateDict = {}
    seen: set[int] = set()
    for name, tensor in state.items():
        untied[name] = tensor.clone() if tensor.data_ptr() in seen else tensor
        seen.add(tensor.data_ptr())
    return untied


def _merged(name: str, base: Tensor, change: Tensor, precision: str) -> Tensor:
    """A weight with its adapter's change added in.

    In bf16 the sum is rounded stochastically, so that it is right on average: rounding to the nearest value would
    give most of the base back. A weight's draws are the same each time, so it moves only as its change does.
    """
    if precision == "fp32":
        return base + change

    bits = (base.bfloat16() + change).view(torch.int32)
    generator = torch.Generator(bits.device).manual_seed(derive_seed(name))
    # bf16 is the upper half of fp32. A draw carries into it as often as the lower half is large.
    bits += torch.randint(2**16, bits.shape, generator=generator, dtype=torch.int32, device=bits.device)
    upper_half = bits.bitwise_and_(-(2**16))
    return upper_half.view(torch.float32).bfloat16()


def _save_pretrained(model: PreTrainedModel, state: StateDict, folder: Path) -> None:
    """Write `state` as one file, with the model's config."""
    # transformers refuses to save many a generation config that it loads without complaint.
    generation_config = model.generation_config
    model.generation_config = GenerationConfig()
    try:
        model.save_pretrained(folder, state_dict=state, max_shard_size=2**62)
    finally:
        model.generation_config = generation_config


def _file_name(number: int, count: int) -> str:
    if count == 1:
        return "model.safetensors"
    return f"model-{number:05d}-of-{count:05d}.safetensors"


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
