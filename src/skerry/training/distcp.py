"""Reads the `torch.distributed.checkpoint` in a checkpoint of format 1, and runs none of its code.

torch's own reader unpickles `.metadata`, which runs whatever that file names.
"""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

from pydantic import BaseModel, NonNegativeInt

from skerry.training.manifest import Damaged, FileName, regular_file

METADATA_FILE = ".metadata"


class Chunk(BaseModel):
    """Some rows of a tensor, and where their bytes lie. Those are a zip archive, as `torch.save` writes it."""

    key: str
    shape: tuple[NonNegativeInt, ...]  # of the whole tensor
    offsets: tuple[NonNegativeInt, ...]
    sizes: tuple[NonNegativeInt, ...]
    file: FileName
    start: NonNegativeInt
    length: NonNegativeInt

    def read(self, folder: Path) -> io.BytesIO:
        with regular_file(folder / self.file).open("rb") as file:
            file.seek(self.start)
            return io.BytesIO(file.read(self.length))


class _Inert:
    """Stands in for every class and function that a pickle names, and only keeps what it is given."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Inert


def chunks(folder: Path) -> list[Chunk]:
    with regular_file(folder / METADATA_FILE).open("rb") as file:
        try:
            metadata = _InertUnpickler(file).load().state
            return [_chunk(index.state, place.state, metadata) for index, place in metadata["storage_data"].items()]
        except Exception as error:  # a broken pickle can raise anything
            raise Damaged(f"{METADATA_FILE} is not the index of a checkpoint") from error


def verify(folder: Path) -> None:
    """By the CRCs in the archives."""
    for chunk in chunks(folder):
        try:
            with zipfile.ZipFile(chunk.read(folder)) as archive:
                is_sound = archive.testzip() is None
        except Exception:  # so can a broken archive
            is_sound = False
        if not is_sound:
            raise Damaged(f"{chunk.file:.100} does not match its checksums")


def _chunk(index: dict[str, Any], place: dict[str, Any], metadata: dict[str, Any]) -> Chunk:
    tensor = metadata["state_dict_metadata"][index["fqn"]].state
    sizes = {_size(chunk.state["offsets"]): _size(chunk.state["sizes"]) for chunk in tensor["chunks"]}
    offsets = _size(index["offset"])
    return Chunk(
        key=index["fqn"],
        shape=_size(tensor["size"]),
        offsets=offsets,
        sizes=sizes[offsets],
        file=place["relative_path"],
        start=place["offset"],
        length=place["length"],
    )


def _size(size: _Inert) -> tuple[int, ...]:
    """What was a `torch.Size`."""
    return tuple(size.args[0])
