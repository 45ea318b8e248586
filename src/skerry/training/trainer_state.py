"""The trainer's tensors in a checkpoint: each rank writes its own rows, and any number of ranks reads them back."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from skerry.errors import SkerryError, UsageError, first_line, is_out_of_memory
from skerry.training import distcp, manifest
from skerry.training.distributed.ranks import Ranks, is_sharded, local

FILE_BYTES = 2**28  # a GPU's tensors pass through main memory, a file at a time


@dataclass(frozen=True)
class Encoded:
    """A tensor that the trainer holds in a form of its own. A checkpoint has its values."""

    like: Tensor  # it has the same shape, type and sharding
    read: Callable[[], Tensor]  # this rank's rows
    write: Callable[[Tensor], None]


Entry = Tensor | Encoded


@dataclass(frozen=True)
class _Shard:
    """Consecutive rows of a stored tensor. A scalar counts as one row."""

    key: str
    shape: tuple[int, ...]  # of the whole tensor
    rows: range
    read: Callable[[], Tensor]


def save(state: Mapping[str, Entry], folder: Path, ranks: Ranks) -> None:
    """Write this rank's rows. It waits for no other rank."""

    def written(number: int, keys: list[str]) -> Path:
        path = folder / f"trainer-{ranks.index:05d}-{number:05d}.safetensors"
        places = {
            key: {"shape": _like(state[key]).shape, "first_row": _own_rows(state[key], ranks).start} for key in keys
        }
        save_file({key: _values(state[key]).cpu().contiguous() for key in keys}, path, {"places": json.dumps(places)})
        return path

    # A generator, so that each file goes to the disk while the next is written.
    manifest.seal(folder, (written(number, keys) for number, keys in enumerate(_files(state, ranks))))


def load(state: Mapping[str, Entry], folder: Path, ranks: Ranks) -> set[str]:
    """Fill this rank's rows of each tensor that is stored. Returns the keys of all that are stored."""
    filled: Counter[str] = Counter()
    try:
        for shard in _shards(folder):
            filled[shard.key] += _fill(state[shard.key], shard, ranks) if shard.key in state else 0
        for key in state.keys() & filled.keys():
            if filled[key] != len(_own_rows(state[key], ranks)):
                raise ValueError(f"some rows of {key} are missing")
    except Exception as error:
        if isinstance(error, SkerryError) or is_out_of_memory(error):
            raise
        raise UsageError(
            f"{folder} does not fit this run: {first_line(error):.300}. Resume with the models that it had."
        ) from error
    return set(filled)


def _files(state: Mapping[str, Entry], ranks: Ranks) -> list[list[str]]:
    """The keys in each of this rank's files. What every rank holds whole is written by the first."""
    files: list[list[str]] = []
    room = 0
    for key, entry in state.items():
        tensor = _like(entry)
        if is_sharded(tensor) or ranks.is_first:
            size = local(tensor).nbytes
            if size > room or not files:
                files.append([])
                room = FILE_BYTES
            files[-1].append(key)
            room -= size
    return files


def _shards(folder: Path) -> Iterator[_Shard]:
    """Each can be read only until the next is asked for."""
    paths = sorted(folder.glob("trainer-*.safetensors"))
    for path in paths:
        with safe_open(path, "pt") as file:
            for key, place in json.loads(file.metadata()["places"]).items():
                rows = _rows(place["first_row"], file.get_slice(key).get_shape())
                yield _Shard(key, tuple(place["shape"]), rows, partial(file.get_tensor, key))
    for chunk in [] if paths else distcp.chunks(folder):
        rows = _rows(chunk.offsets[0] if chunk.offsets else 0, list(chunk.sizes))
        yield _Shard(chunk.key, chunk.shape, rows, partial(_read_chunk, chunk, folder))


def _read_chunk(chunk: distcp.Chunk, folder: Path) -> Tensor:
    return torch.load(chunk.read(folder), map_location="cpu", weights_only=True)


def _fill(target: Entry, shard: _Shard, ranks: Ranks) -> int:
    """Copy the rows that this rank and the shard have in common. Returns their number."""
    shape = tuple(_like(target).shape)
    if shard.shape != shape:
        raise ValueError(f"its {shard.key} has the shape {shard.shape}, not {shape}")
    own = _own_rows(target, ranks)
    start = max(own.start, shard.rows.start)
    count = min(own.stop, shard.rows.stop) - start
    if count <= 0:
        return 0
    source = torch.atleast_1d(shard.read()).narrow(0, start - shard.rows.start, count)
    values = _values(target)
    torch.atleast_1d(values).narrow(0, start - own.start, count).copy_(source)
    if isinstance(target, Encoded):
        target.write(values)
    return count


def _like(entry: Entry) -> Tensor:
    return entry.like if isinstance(entry, Encoded) else entry


def _values(entry: Entry) -> Tensor:
    """This rank's rows."""
    return entry.read() if isinstance(entry, Encoded) else local(entry)


def _own_rows(entry: Entry, ranks: Ranks) -> range:
    tensor = _like(entry)
    first = ranks.rows(len(tensor)).start if is_sharded(tensor) else 0
    return _rows(first, list(local(tensor).shape))


def _rows(first: int, shape: list[int]) -> range:
    return range(first, first + (shape[0] if shape else 1))
