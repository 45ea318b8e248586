"""Weight changes at 4.25 bits a number: a 4-bit code each, and a bf16 scale for each block of 64.

A code times its scale is exact in fp32. So every machine decodes the same bits, and copies that add the same changes in
the same order never drift apart.
"""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from skerry.islands import checked_file

BLOCK = 64
HALF = BLOCK // 2
LEVELS = 7  # on each side of zero
ZERO_CODE = 8
BLOCKS_AT_ONCE = {"cpu": 2**12, "cuda": 2**20}  # a CPU's stay in its cache
LEAST_SCALE = 1e-30  # hardware differs on smaller numbers
MOST_SCALE = 1e3  # no training makes larger ones


class Encoded(NamedTuple):
    """One tensor's change."""

    codes: Tensor  # [blocks, HALF]: a block's first half is in the low four bits, and its second in the high
    scales: Tensor  # [blocks]


def encode(change: Tensor) -> Encoded:
    flat = change.flatten()
    if len(flat) % BLOCK:
        flat = torch.nn.functional.pad(flat, (0, -len(flat) % BLOCK))
    blocks = flat.view(-1, BLOCK)
    codes = blocks.new_empty(len(blocks), HALF, dtype=torch.uint8)
    scales = blocks.new_empty(len(blocks), dtype=torch.bfloat16)
    for rows in _pieces(blocks):
        scale = blocks[rows].abs().amax(1).div_(LEVELS)
        scales[rows] = scale.masked_fill_(scale < LEAST_SCALE, 0)
        stored_scale = scales[rows, None].float().clamp_(min=LEAST_SCALE)
        levels = (blocks[rows] / stored_scale).round_().clamp_(-LEVELS, LEVELS)
        codes[rows] = levels[:, :HALF].add(levels[:, HALF:], alpha=16).add_(ZERO_CODE + 16 * ZERO_CODE)
    return Encoded(codes.cpu(), scales.cpu())


def add_(target: Tensor, change: Encoded, factor: float = 1.0) -> Tensor:
    """Add `factor` times the decoded change to a contiguous tensor."""
    flat = target.view(-1)
    codes, scales = (part.to(target.device) for part in change)
    for rows in _pieces(codes):
        levels = torch.cat([codes[rows] & 15, codes[rows] >> 4], 1).view(torch.int8).sub_(ZERO_CODE).float()
        decoded = levels.mul_(scales[rows, None].float()).view(-1)
        part = flat[rows.start * BLOCK : rows.stop * BLOCK]
        part.add_(decoded[: len(part)], alpha=factor)
    return target


def write(path: Path, changes: Mapping[str, Encoded]) -> None:
    tensors = {}
    for name, (codes, scales) in changes.items():
        tensors[f"{name}/codes"] = codes
        tensors[f"{name}/scales"] = scales
    checked_file.save(tensors, path)


def read(path: Path, name: str) -> Encoded:
    """One parameter's change. The file is open only for this, so that its pages do not stay in memory."""
    with safe_open(path, "pt") as file:
        return Encoded(file.get_tensor(f"{name}/codes"), file.get_tensor(f"{name}/scales"))


def most_bytes(sizes: Mapping[str, int]) -> int:
    """An upper bound on the size of a file with changes for tensors of these sizes."""
    data = sum(_block_count(size) * (HALF + 2) for size in sizes.values())
    header = sum(2 * len(name.encode()) + 256 for name in sizes) + 128
    return data + header


def problem(path: Path, sizes: Mapping[str, int]) -> str | None:
    """Why a file from elsewhere must not be used, if there is a reason."""
    expected = {f"{name}/codes": ("U8", [_block_count(size), HALF]) for name, size in sizes.items()}
    expected |= {f"{name}/scales": ("BF16", [_block_count(size)]) for name, size in sizes.items()}
    try:
        with safe_open(path, "pt") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            found = {key: (stored.get_dtype(), stored.get_shape()) for key, stored in slices.items()}
            for key in sorted(expected | found):
                if found.get(key) != expected.get(key):
                    mismatch = f"{found.get(key, 'missing')}, not {expected.get(key, 'expected')}"
                    return f"its tensor {key!r:.200} is {mismatch}"
            for name in sizes:
                if not (file.get_tensor(f"{name}/scales").abs() <= MOST_SCALE).all():
                    return f"its change to {name} is not finite, or absurdly large"
    except SafetensorError as error:
        return f"it is no safetensors file ({error})"
    return None if checked_file.is_sound(path) else "it does not match its checksum"


def digest(tensors: Iterable[Tensor]) -> str:
    """The SHA-256 of the tensors' bytes."""
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(tensor.cpu().contiguous().numpy().data)
    return hashed.hexdigest()


def _block_count(size: int) -> int:
    return -(-size // BLOCK)


def _pieces(blocks: Tensor) -> list[slice]:
    size = BLOCKS_AT_ONCE[blocks.device.type]
    return [slice(start, start + size) for start in range(0, len(blocks), size)]
