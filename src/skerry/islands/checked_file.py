"""safetensors files that carry the checksum of their own tensors, for what islands and syncers store and send."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor


def save(tensors: Mapping[str, Tensor], path: Path) -> None:
    checksum = _checksum((name, tensors[name]) for name in sorted(tensors))
    save_file(dict(tensors), path, {"checksum": checksum})


def read(path: Path, name: str) -> Tensor:
    """The file is open only for this, so that its pages do not stay in memory."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def shapes(path: Path) -> dict[str, tuple[int, ...]]:
    with safe_open(path, "pt") as file:
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def is_sound(path: Path) -> bool:
    """A file of format 1 has no checksum, and passes if it has the form of one."""
    if not path.is_file():
        return False
    try:
        with safe_open(path, "pt") as file:
            expected = (file.metadata() or {}).get("checksum")
            names = sorted(file.keys())
        return expected is None or expected == _checksum((name, read(path, name)) for name in names)
    except SafetensorError, OSError:
        return False


def _checksum(tensors: Iterable[tuple[str, Tensor]]) -> str:
    hashed = xxhash.xxh3_128()
    for name, tensor in tensors:
        hashed.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        hashed.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()
