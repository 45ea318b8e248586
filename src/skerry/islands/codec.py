"""Weight changes at 4.25 bits a number: a 4-bit code each, and a bf16 scale for each block of 64.

A code times its scale is exact in fp32. So every machine decodes the same bits, and copies that add the same changes in
the same order never drift apart.
"""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from skerry.islands import checked_file

BLOCK, HALF, LEVELS = 64, 32, 7
BLOCKS_AT_ONCE = {"cpu": 2**12, "cuda": 2**20}  # a CPU's stay in its cache
LEAST_SCALE, MOST_SCALE = 1e-30, 1e3  # hardware differs on smaller numbers, and no training makes larger ones

Encoded = tuple[Tensor, Tensor]  # codes [blocks, HALF], two to a byte, and scales [blocks]


def encode(change: Tensor) -> Encoded:
    flat = change.flatten()
    blocks = (torch.nn.functional.pad(flat, (0, -len(flat) % BLOCK)) if len(flat) % BLOCK else flat).view(-1, BLOCK)
    codes, scales = (
        blocks.new_empty(len(blocks), HALF, dtype=torch.uint8),
        blocks.new_empty(len(blocks), dtype=torch.bfloat16),
    )
    for rows in _pieces(blocks):
        scale = blocks[rows].abs().amax(1).div_(LEVELS)
        scales[rows] = scale.masked_fill_(scale < LEAST_SCALE, 0)
        levels = (blocks[rows] / scales[rows, None].float().clamp_(min=LEAST_SCALE)).round_().clamp_(-LEVELS, LEVELS)
        codes[rows] = levels[:, :HALF].add(levels[:, HALF:], alpha=16).add_(8 * 17)
    return codes.cpu(), scales.cpu()


def add_(target: Tensor, change: Encoded, factor: float = 1.0) -> Tensor:
    """Add the decoded change to a contiguous tensor."""
    flat, (codes, scales) = target.view(-1), (part.to(target.device) for part in change)
    for rows in _pieces(codes):
        levels = torch.cat([codes[rows] & 15, codes[rows] >> 4], 1).view(torch.int8).sub_(8).float()
        part = flat[rows.start * BLOCK : rows.stop * BLOCK]
        part.add_(levels.mul_(scales[rows, None].float()).view(-1)[: len(part)], alpha=factor)
    return target


def write(path: Path, changes: Mapping[str, Encoded]) -> None:
    checked_file.save(
        {
            f"{name}/{kind}": part
            for name, change in changes.items()
            for kind, part in zip(("codes", "scales"), change, strict=True)
        },
        path,
    )


def read(path: Path, name: str) -> Encoded:
    """The file is open only for this, so that its pages do not stay in memory."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(f"{name}/codes"), file.get_tensor(f"{name}/scales")


def most_bytes(sizes: Mapping[str, int]) -> int:
    """Of a file with changes for tensors of these sizes."""
    return sum(-(-size // BLOCK) * (HALF + 2) + 2 * len(name.encode()) + 256 for name, size in sizes.items()) + 128


def problem(path: Path, sizes: Mapping[str, int]) -> str | None:
    """Why a file from elsewhere must not be used."""
    layout = {f"{name}/codes": ("U8", [-(-size // BLOCK), HALF]) for name, size in sizes.items()}
    layout |= {f"{name}/scales": ("BF16", [-(-size // BLOCK)]) for name, size in sizes.items()}
    try:
        with safe_open(path, "pt") as file:
            found = {key: (file.get_slice(key).get_dtype(), file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
            if wrong := next((key for key in sorted(layout | found) if layout.get(key) != found.get(key)), None):
                return (
                    f"its tensor {wrong!r:.200} is {found.get(wrong, 'missing')}, not {layout.get(wrong, 'expected')}"
                )
            for name in sizes:
                if not (file.get_tensor(f"{name}/scales").abs() <= MOST_SCALE).all():
                    return f"its change to {name} is not finite, or absurdly large"
    except SafetensorError as error:
        return f"it is no safetensors file ({error})"
    return None if checked_file.is_sound(path) else "it does not match its checksum"


def digest(tensors: Iterable[Tensor]) -> str:
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(tensor.cpu().contiguous().numpy().data)
    return hashed.hexdigest()


def _pieces(blocks: Tensor) -> list[slice]:
    size = BLOCKS_AT_ONCE[blocks.device.type]
    return [slice(start, start + size) for start in range(0, len(blocks), size)]
