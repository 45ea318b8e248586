"""A language model that was loaded without the vision tower of its original class, as Qwen3.5 is for text.

Its layers then have shorter names than in the original. Files always have the original's, so that they load there.
"""

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from skerry.errors import UsageError
from skerry.models.loading import load_config

ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
IN_PEFT = "base_model.model."  # what peft puts before a layer's name


class Names(NamedTuple):
    """What the decoder and the output head are called, in the text model and in the original class."""

    original_class: str
    text: tuple[str, str]
    original: tuple[str, str]

    def to_original(self, name: str) -> str:
        """A name of the text model's in the original class. One that is the original's already stays."""
        return name if self.is_original(name) else _renamed(name, self.text, self.original)

    def to_text(self, name: str) -> str:
        return _renamed(name, self.original, self.text)

    def is_original(self, name: str) -> bool:
        """Whether this is the original class's name for something in the decoder."""
        return name.startswith(f"{self.original[0]}.")


def names(model: PreTrainedModel, original: str) -> Names | None:
    """How `model`'s names differ from those of the model called `original`. None if it is of that model's class."""
    config = load_config(original)
    has_tower = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not has_tower or type(config) is type(model.config):
        return None
    with torch.device("meta"):
        whole = transformers.AutoModelForImageTextToText.from_config(config)
    return Names(type(whole).__name__, _places(model), _places(whole))


def rename_adapter_for_original(folder: Path, found: Names, original: str) -> None:
    """Rewrite an adapter that was saved from the text model, so that it works on the original class."""
    # With this in place of a task, peft's AutoPeftModel loads the original class.
    mapping = {"base_model_class": found.original_class, "parent_library": "transformers"}
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    config |= {"task_type": None, "auto_mapping": mapping, "base_model_name_or_path": original}
    _write_adapter(folder, config, load_file(folder / ADAPTER_WEIGHTS), found.to_original)


@contextmanager
def adapter_with_text_names(adapter: str, found: Names | None) -> Iterator[str]:
    """The folder of an adapter with the text model's names, though it may have been made on the original class."""
    import peft

    weights = peft.load_peft_weights(adapter, device="cpu") if found else {}
    in_decoder = {key: tensor for key, tensor in weights.items() if found and found.is_original(_without_peft(key))}
    if not found or not in_decoder:
        yield adapter
        return

    for key in weights.keys() - in_decoder.keys():
        if ".lora_A." not in key and weights[key].any():  # the second factor stays 0 in a layer that never ran
            raise UsageError(
                f'lora.adapter = "{adapter}" also changes {_without_peft(key)}, outside the decoder. '
                "Merge it, and give the result as model."
            )

    config = peft.PeftConfig.from_pretrained(adapter).to_dict() | {"task_type": "CAUSAL_LM", "auto_mapping": None}
    with tempfile.TemporaryDirectory() as folder:
        _write_adapter(Path(folder), config, in_decoder, found.to_text)
        yield folder


def _write_adapter(
    folder: Path, config: dict[str, object], weights: dict[str, torch.Tensor], rename: Callable[[str], str]
) -> None:
    renamed = {IN_PEFT + rename(_without_peft(key)): tensor.clone() for key, tensor in weights.items()}
    save_file(renamed, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})

    layers = {re.sub(r"\.lora_.*", "", _without_peft(key)) for key in renamed}
    if parameters := config.get("target_parameters"):
        assert isinstance(parameters, list)
        parameters = [rename(name) for name in parameters]
        holders = tuple(name.rpartition(".")[0] for name in parameters)
        layers = {layer for layer in layers if not layer.replace(".base_layer", "").endswith(holders)}
        config = config | {"target_parameters": parameters}
    config = config | {"target_modules": sorted(layers), "exclude_modules": None}
    config |= {"layers_to_transform": None, "layers_pattern": None}
    for setting in ("rank_pattern", "alpha_pattern"):
        if isinstance(pattern := config.get(setting), dict):
            config[setting] = {rename(key) if "." in key else key: value for key, value in pattern.items()}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2, default=sorted))


def _without_peft(key: str) -> str:
    return key.removeprefix(IN_PEFT)


def _places(model: PreTrainedModel) -> tuple[str, str]:
    name_of = {module: name for name, module in model.named_modules()}
    return name_of[model.get_input_embeddings()].rpartition(".")[0], name_of[model.get_output_embeddings()]


def _renamed(name: str, old: tuple[str, ...], new: tuple[str, ...]) -> str:
    for old_place, new_place in zip(old, new, strict=True):
        if name.startswith(f"{old_place}."):
            return new_place + name.removeprefix(old_place)
    return name
