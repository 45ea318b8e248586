"""A checkpoint's state.json: the run's state, and the size and checksum of every other file."""

import json
import secrets
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import xxhash
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from skerry.errors import UsageError
from skerry.storage.atomic import sync, write_atomically

FORMAT = 2
STATE_FILE = "state.json"
NOTES = ".checksums"  # the suffix of what `seal` leaves for `list_files`
THREADS = 8  # one reader cannot keep a fast disk busy

FileName = Annotated[str, Field(pattern=r"^[^/\x00]*[^/\x00.][^/\x00]*$")]  # of a file in the folder itself


class Damaged(Exception):
    """Something stored must not be used. The message says why."""


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class File(_Strict):
    size: NonNegativeInt
    checksum: str | None  # format 1 has none


class Manifest(_Strict):
    format: int
    files: dict[FileName, File]
    score: float | None
    state: dict[str, Any]


class _Format1State(_Strict):
    """With no checksum, only its types can show that it is damaged."""

    tape_offset: NonNegativeInt
    step: NonNegativeInt
    next_position: NonNegativeInt
    returned: list[Annotated[list[NonNegativeInt], Field(min_length=2, max_length=2)]]
    settled: list[dict[str, Any]]


def read(folder: Path) -> Manifest:
    """Checks state.json itself and the other files' sizes, which is cheap."""
    try:
        manifest = _parse(json.loads(regular_file(folder / STATE_FILE).read_bytes()), folder)
    except ValidationError as error:
        first = error.errors()[0]
        raise Damaged(f"{STATE_FILE} has a wrong {'.'.join(map(str, first['loc'])):.100}: {first['msg']}") from None
    except ValueError, RecursionError:
        raise Damaged(f"{STATE_FILE} is not JSON") from None
    for name, file in manifest.files.items():
        if (size := regular_file(folder / name).stat().st_size) != file.size:
            raise Damaged(f"{name} has {size} bytes instead of {file.size}")
    return manifest


def write(folder: Path, manifest: Manifest) -> None:
    stored = dict(manifest) | {"files": {name: dict(file) for name, file in manifest.files.items()}}
    write_atomically(folder / STATE_FILE, json.dumps(stored | {"checksum": _own_checksum(stored)}))


def verify_checksums(folder: Path, files: dict[str, File]) -> None:
    """Reads every file to its end."""
    with ThreadPoolExecutor(THREADS) as threads:
        for name, found in zip(files, threads.map(_checksum, [folder / name for name in files]), strict=True):
            if found != files[name].checksum:
                raise Damaged(f"{name} does not match its checksum")


def seal(folder: Path, paths: Iterable[Path]) -> None:
    """Sync and hash files of a checkpoint that is being written, so that `list_files` need not read them.

    Their writer calls this: it still has them in its page cache, and each rank then does its own share.
    """

    def sealed(path: Path) -> tuple[str, str]:
        checksum = _checksum(path)
        sync(path)
        return path.name, checksum

    with ThreadPoolExecutor(THREADS) as threads:
        checksums = dict(threads.map(sealed, paths))
    (folder / f"{secrets.token_hex(8)}{NOTES}").write_text(json.dumps(checksums))


def list_files(folder: Path) -> dict[str, File]:
    """The files of a checkpoint that has just been written."""
    sealed: dict[str, str] = {}
    for notes in list(folder.glob(f"*{NOTES}")):
        sealed |= json.loads(notes.read_bytes())
        notes.unlink()
    return {
        path.name: File(size=path.stat().st_size, checksum=sealed.get(path.name) or _checksum(path))
        for path in sorted(folder.iterdir())
        if path.is_file()
    }


def regular_file(path: Path) -> Path:
    """`path`, unless it is missing, or a pipe or a device, whose reading might never end."""
    if not path.is_file():
        raise Damaged(f"{path.name:.100} is missing")
    return path


def _parse(stored: Any, folder: Path) -> Manifest:
    if not isinstance(stored, dict) or type(stored.get("format")) is not int or stored["format"] < 1:
        raise Damaged(f"{STATE_FILE} names no format")
    if stored["format"] > FORMAT:
        raise UsageError(f"{folder} has checkpoint format {stored['format']}. It needs a newer Skerry.")
    if stored["format"] == 1:
        _Format1State.model_validate(stored.get("state"))
        if isinstance(sizes := stored.get("files"), dict):
            stored["files"] = {name: {"size": size, "checksum": None} for name, size in sizes.items()}
    elif stored.pop("checksum", None) != _own_checksum(stored):
        raise Damaged(f"{STATE_FILE} does not match its checksum")
    return Manifest.model_validate(stored)


def _own_checksum(stored: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(stored).encode())


def _checksum(path: Path) -> str:
    hashed = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while block := file.read(2**20):
            hashed.update(block)
    return hashed.hexdigest()
