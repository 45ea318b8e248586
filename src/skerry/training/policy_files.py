"""Checks that loading the model or the adapter in a checkpoint reads nothing but safetensors, and runs no code.

Checksums cannot show that: whoever hands a folder on can compute them too. Skerry writes none of what this refuses.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from skerry.training.manifest import Damaged, regular_file

MODEL_INDEX = "model.safetensors.index.json"
# Settings by which transformers or peft would fetch a kernel, import a module, or read other files than those checked.
# `auto_map` is not among them: real models have it, and it is ignored without `trust_remote_code`.
HARMLESS_VALUES: dict[str, tuple[str | None, ...]] = {
    "attn_implementation": (None, "eager", "sdpa"),
    "experts_implementation": (None, "eager", "batched_mm", "grouped_mm"),
    "quantization_config": (None,),
    "transformers_weights": (None,),
    "configuration_files": (None,),
    "megatron_config": (None,),
    "peft_type": ("LORA",),
}


def verify(folder: Path) -> None:
    """The libraries fall back on pickled weights only where they find no safetensors, so those must be there."""
    is_adapter = (folder / "adapter_config.json").exists()
    if is_adapter and (folder / "config.json").exists():
        raise Damaged("it holds both a model and an adapter")
    config = folder / ("adapter_config.json" if is_adapter else "config.json")
    for key, value in _settings(_read_json(config)):
        setting = key.strip("_").removesuffix("_internal")
        if setting in HARMLESS_VALUES and value not in HARMLESS_VALUES[setting]:
            raise Damaged(f"{config.name} sets {setting}, which could run code")
    for name in ["adapter_model.safetensors"] if is_adapter else _model_files(folder):
        try:
            with safe_open(regular_file(folder / name), "numpy"):
                pass
        except SafetensorError:
            raise Damaged(f"{name} is no safetensors file") from None


def _model_files(folder: Path) -> list[str]:
    if (folder / "model.safetensors").is_file() or not (folder / MODEL_INDEX).exists():
        return ["model.safetensors"]
    places = _read_json(folder / MODEL_INDEX).get("weight_map")
    own = [path.name for path in folder.glob("model-*.safetensors")]
    if not isinstance(places, dict) or not places or any(name not in own for name in places.values()):
        raise Damaged(f"{MODEL_INDEX} names other files than the folder's safetensors")
    return sorted(set(places.values()))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(regular_file(path).read_bytes())
    except ValueError, RecursionError:
        content = None
    if not isinstance(content, dict):
        raise Damaged(f"{path.name} is not a JSON object")
    return content


def _settings(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """At every depth, since a model's parts have configs of their own."""
    waiting: list[Any] = [config]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            yield from value.items()
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value
