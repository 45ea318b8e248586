"""A model's weights as a stream, and as a folder that is written from that stream. No rank holds all of them."""

import itertools
import json
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import GenerationConfig

from skerry.models import lora
from skerry.models.loading import DTYPES, decoder_layers
from skerry.models.policy import Policy
from skerry.records import derive_seed
from skerry.training.distributed.ranks import Ranks, full_tensor

FILE_BYTES = 2**31
Named = dict[str, Tensor]


@dataclass(frozen=True)
class Chat:
    """What makes a saved model render chats as the run did."""

    tokenizer: Any
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    def save(self, folder: Path, processor: Any) -> None:
        tokenizer, template = self.tokenizer, self.tokenizer.chat_template
        defaults = "".join(
            f"{{% set {name} = {name} | default({json.dumps(value, ensure_ascii=False)}) %}}"
            for name, value in self.template_kwargs.items()
        )
        try:
            if defaults and template:
                tokenizer.chat_template = defaults + tokenizer.get_chat_template()
            if processor is not None:
                processor.chat_template = tokenizer.chat_template
                processor.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
        finally:
            tokenizer.chat_template = template


def parts(model: Any, most_bytes: int, tied_twice: bool = False) -> list[Named]:
    """The model's own tensors, in parts that split no layer: a layer's may be converted together."""
    layers = tuple(f"{name}." for name in decoder_layers(model))
    state = model.state_dict(keep_vars=True)
    first_names = {id(tensor): name for name, tensor in reversed(state.items())}
    kept = ((name, tensor) for name, tensor in state.items() if tied_twice or first_names[id(tensor)] == name)
    own = ((name.replace(".base_layer", ""), tensor) for name, tensor in kept if ".lora_" not in name)
    found: list[Named] = [{}]
    for _, unit in itertools.groupby(own, lambda entry: next(filter(entry[0].startswith, layers), None)):
        tensors = dict(unit)
        if found[-1] and _size(found[-1].values()) + _size(tensors.values()) > most_bytes:
            found.append({})
        found[-1] |= tensors
    return found


def gathered(model: Any, part: Named, precision: str) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors, with an adapter added in. All ranks must ask together."""
    for name, tensor in part.items():
        module, value = model.get_submodule(name.rpartition(".")[0]), full_tensor(tensor)
        down, up = lora.factors(module) if name.endswith(".weight") else (None, None)
        if down is not None and up is not None:
            change = full_tensor(up) @ full_tensor(down)
            value = _merged(name, value, change.T if module.fan_in_fan_out else change, precision)
        yield name, value.to(DTYPES[precision]) if isinstance(tensor, torch.nn.Parameter) else value


def save_model(model: Any, folder: Path, precision: str, ranks: Ranks, tied_twice: bool = False) -> None:
    """A folder that plain transformers loads. `tied_twice` serves a reader that has untied its weights."""
    share = _size(model.parameters()) // ranks.count
    files = parts(model, FILE_BYTES if ranks.count == 1 else min(FILE_BYTES, share), tied_twice)
    places: dict[str, str] = {}
    for number, part in enumerate(files, 1):
        state = {name: tensor.cpu() for name, tensor in gathered(model, part, precision) if not ranks.index}
        if not ranks.index:
            if tied_twice:
                state |= {name: state[name].clone() for name in state.keys() & model.all_tied_weights_keys.keys()}
            # Apart, because transformers clears a folder of its other parts.
            _save_part(model, state, folder / "part")
            name = "model.safetensors" if len(files) == 1 else f"model-{number:05d}-of-{len(files):05d}.safetensors"
            with safe_open((folder / "part/model.safetensors").rename(folder / name), "pt") as file:
                places |= dict.fromkeys(file.keys(), name)
    if ranks.index:
        return
    if len(files) > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    config = json.loads((folder / "part/config.json").read_bytes()) | {"dtype": str(DTYPES[precision])[6:]}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    model.generation_config.to_json_file(folder / "generation_config.json")
    shutil.rmtree(folder / "part")


def save_adapter(policy: Policy, folder: Path, ranks: Ranks) -> None:
    # Frozen ones too: `trainer.freeze_router` also freezes the adapter of a router.
    factors = ((name, tensor) for name, tensor in policy.weights(frozen_too=True) if ".lora_" in name)
    tensors = {name: full_tensor(tensor).cpu() for name, tensor in factors}
    if not ranks.index:
        lora.save(policy.adapter, tensors, folder)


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
    return bits.bitwise_and_(-(2**16)).view(torch.float32).bfloat16()


def _save_part(model: Any, state: Named, folder: Path) -> None:
    # transformers refuses to save many a generation config that it loads without complaint.
    generation, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(folder, state_dict=state, max_shard_size=2**62)
    finally:
        model.generation_config = generation


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)
