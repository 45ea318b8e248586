"""Writes a safetensors file a tensor at a time. The library's own writer needs all of a file's tensors in memory."""

import json
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

PIECE_ELEMENTS = 2**22  # that are converted and copied from the device at a time
DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write(path: Path, layout: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write `tensors`, which may come in any order. `layout` has each one's shape, and the type to store it in."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offsets = {}
    end = 0
    for name in sorted(layout, key=lambda name: -layout[name].itemsize):  # so that each is aligned
        offsets[name] = end
        end += layout[name].nbytes
        like = layout[name]
        header[name] = {"dtype": DTYPE_NAMES[like.dtype], "shape": like.shape, "data_offsets": [offsets[name], end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        start = file.tell()
        for name, tensor in tensors:
            file.seek(start + offsets.pop(name))
            for piece in tensor.reshape(-1).split(PIECE_ELEMENTS):
                file.write(piece.to("cpu", layout[name].dtype).view(torch.uint8).numpy().data)
    if offsets:
        raise ValueError(f"{min(offsets)} was not written")
