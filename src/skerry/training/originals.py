"""Gives an exported model the original's config, names and untrained tensors, so that it loads where that loaded."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from transformers import PreTrainedModel

from skerry.models import lora, whole_model
from skerry.models.loading import DTYPES, find_file

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
UNTRAINED = "model-untrained-{:05d}.safetensors"
DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers 5's name, and that of earlier versions
SCALE_SUFFIX = "_scale_inv"  # of the tensor that goes with a weight in FP8


@dataclass(frozen=True)
class Original:
    """What an export takes from the model that training began with."""

    name: str  # a folder or a hub id
    config: dict[str, Any]
    rename: Callable[[str], str]  # a saved tensor's name in the original's files
    untrained: dict[str, str]  # the file of each tensor that the trainer never loaded, such as a tower's

    def complete(self, folder: Path, precision: str) -> None:
        """Add the config and the untrained tensors to a folder with the renamed weights."""
        if self.untrained:
            self._add_untrained(folder)
        dtype = str(DTYPES[precision]).removeprefix("torch.")
        config = self.config
        if config.keys().isdisjoint(DTYPE_KEYS):
            config = config | dict.fromkeys(DTYPE_KEYS, dtype)
        (folder / "config.json").write_text(json.dumps(_for_plain_tensors(config, dtype), indent=2))

    def _add_untrained(self, folder: Path) -> None:
        weight_map = _weight_map(str(folder))
        if WEIGHTS in weight_map.values():  # under this name it would be taken for all the weights
            first = (folder / WEIGHTS).rename(folder / "model-00001-of-00001.safetensors")
            weight_map = dict.fromkeys(weight_map, first.name)
        for number, file in enumerate(sorted(set(self.untrained.values())), 1):
            with safe_open(find_file(self.name, file) or file, "pt") as source:
                tensors = {name: source.get_tensor(name) for name, place in self.untrained.items() if place == file}
            save_file(tensors, folder / UNTRAINED.format(number), metadata={"format": "pt"})
            weight_map |= dict.fromkeys(tensors, UNTRAINED.format(number))
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def find(name: str, model: PreTrainedModel, saved: list[str]) -> Original | None:
    """The original of `model`, whose tensors are `saved` under these names. None if its config cannot be used."""
    config_file = find_file(name, "config.json")
    if config_file is None:  # it was deleted during the run
        return None

    names = whole_model.names(model, name)
    rename = names.to_original if names else str
    theirs = _weight_map(name)
    has_their_names = {*map(rename, saved)} <= theirs.keys()
    if names and not has_their_names:  # only the saved config fits the saved tensors
        return None

    untrained = {}
    if has_their_names:
        # Of tied tensors, the model holds more names than are saved.
        held = {rename(lora.name_without_adapter(each)) for each in [*saved, *model.state_dict()]}
        untrained = {each: file for each, file in theirs.items() if each.removesuffix(SCALE_SUFFIX) not in held}
    return Original(name, json.loads(config_file.read_bytes()), rename, untrained)


def _weight_map(model: str) -> dict[str, str]:
    """The file of each of a model's tensors. It is empty if they are not safetensors."""
    if single := find_file(model, WEIGHTS):
        with safe_open(single, "pt") as file:
            return dict.fromkeys(file.keys(), WEIGHTS)
    index = find_file(model, INDEX)
    return json.loads(index.read_bytes())["weight_map"] if index else {}


def _for_plain_tensors(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The config with this type wherever it names one and with no quantization, in those of its parts too."""
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    parts = {key: _for_plain_tensors(value, dtype) for key, value in config.items() if isinstance(value, dict)}
    return config | parts | {key: dtype for key in DTYPE_KEYS if config.get(key)}
