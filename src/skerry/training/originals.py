"""Gives an exported model the original's config, names and untrained tensors, so that it loads where that loaded."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from skerry.models import lora, whole_model
from skerry.models.loading import DTYPES, find_file

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
UNTRAINED = "model-untrained-{:05d}.safetensors"
DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers 5's name, and that of earlier versions


def restore(folder: Path, original: str, model: PreTrainedModel, precision: str) -> None:
    """Complete the folder that `model` was saved in."""
    config_file = find_file(original, "config.json")
    if config_file is None:  # it was deleted during the run. The saved model is whole without it
        return
    config = json.loads(config_file.read_bytes())
    if "quantization_config" in config:  # that describes other tensors than were saved
        return

    names = whole_model.names(model, original)
    rename = names.to_original if names else str
    theirs = _weight_map(original)
    ours = _weight_map(str(folder))
    has_their_names = {*map(rename, ours)} <= theirs.keys()
    if names and not has_their_names:  # only the saved config fits the saved tensors
        return

    if has_their_names:
        # Of tied tensors, the model holds more names than were saved.
        held = {rename(lora.name_without_adapter(name)) for name in [*ours, *model.state_dict()]}
        untrained = {name: file for name, file in theirs.items() if name not in held}
        _complete_weights(folder, ours, rename, original, untrained)

    dtype = str(DTYPES[precision]).removeprefix("torch.")
    if config.keys().isdisjoint(DTYPE_KEYS):
        config |= dict.fromkeys(DTYPE_KEYS, dtype)
    (folder / "config.json").write_text(json.dumps(_with_dtype(config, dtype), indent=2))


def _weight_map(model: str) -> dict[str, str]:
    """The file of each of a model's tensors. It is empty if they are not safetensors."""
    if single := find_file(model, WEIGHTS):
        with safe_open(single, "pt") as file:
            return dict.fromkeys(file.keys(), WEIGHTS)
    index = find_file(model, INDEX)
    return json.loads(index.read_bytes())["weight_map"] if index else {}


def _complete_weights(
    folder: Path, ours: dict[str, str], rename: Callable[[str], str], original: str, untrained: dict[str, str]
) -> None:
    """Rename the saved tensors, and add those of the original that the trainer never loaded, such as a tower's."""
    for file in {file for name, file in ours.items() if rename(name) != name}:
        tensors = {rename(name): tensor.clone() for name, tensor in load_file(folder / file).items()}
        save_file(tensors, folder / file, metadata={"format": "pt"})
    weight_map = {rename(name): file for name, file in ours.items()}

    if untrained and WEIGHTS in weight_map.values():  # under this name it would be taken for all the weights
        first = (folder / WEIGHTS).rename(folder / "model-00001-of-00001.safetensors")
        weight_map = dict.fromkeys(weight_map, first.name)
    for number, file in enumerate(sorted(set(untrained.values())), 1):
        with safe_open(find_file(original, file) or file, "pt") as source:
            tensors = {name: source.get_tensor(name) for name, place in untrained.items() if place == file}
        save_file(tensors, folder / UNTRAINED.format(number), metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, UNTRAINED.format(number))

    if WEIGHTS not in weight_map.values():
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """The config with this type wherever it names one, in those of its parts too."""
    parts = {key: _with_dtype(value, dtype) for key, value in config.items() if isinstance(value, dict)}
    return config | parts | {key: dtype for key in DTYPE_KEYS if config.get(key)}
