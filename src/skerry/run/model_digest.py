"""A model or an adapter, known by the content of its weights."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from skerry.errors import UsageError, first_line
from skerry.islands.wire import file_digest

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin")


def model_digest(model: str, setting: str = "model") -> str:
    """A digest of the weights in a folder, or under a hub id. An error names `setting`."""
    try:
        paths = _weight_files(model)
    except (OSError, ValueError) as error:
        raise UsageError(f'{setting} = "{model}": its weights cannot be read. ({first_line(error)})') from None
    if not paths:
        raise UsageError(f'{setting} = "{model}": its weights were not found.')
    with ThreadPoolExecutor() as threads:  # a large model has several files, and hashing releases the GIL
        digests = "".join(threads.map(file_digest, paths))
    return "sha256:" + hashlib.sha256(digests.encode()).hexdigest()[:16]


def _weight_files(model: str) -> list[str]:
    for name in WEIGHT_FILES:
        if whole := _find(model, name):
            return [whole]
        if index := _find(model, f"{name}.index.json"):
            parts = sorted({*json.loads(Path(index).read_bytes())["weight_map"].values()})
            return [path for part in parts if (path := _find(model, part))]
    return []


def _find(model: str, name: str) -> str | None:
    if os.path.isdir(model):
        return path if os.path.isfile(path := os.path.join(model, name)) else None
    import huggingface_hub  # slow to import

    try:
        return huggingface_hub.hf_hub_download(model, name)
    except huggingface_hub.errors.EntryNotFoundError:
        return None
