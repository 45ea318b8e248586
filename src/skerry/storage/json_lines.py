"""Files of JSON lines that only grow: the event log and the episode stores.

From format 2 on, each line ends with a seal of two fields. `offset` is the byte at which the line was written, and
`crc` is a checksum of all that comes before it. So a reader can tell a damaged line, and a missing one. It can also
still find a line by its offset after damage has changed the length of an earlier one.
"""

import contextlib
import mmap
import os
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from skerry.errors import printable

OFFSET_KEY = b',"offset":'
CRC_KEY = b',"crc":"'
CRC_ENDING = CRC_KEY + b'%08x"}\n'
CRC_BYTES = len(CRC_ENDING % 0)
SEAL = re.compile(OFFSET_KEY + rb"(?P<offset>\d{1,18})" + CRC_KEY)


class Log:
    """The writer of such a file. A last line that a crash left torn is cut off."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._file = path.open("a+b", buffering=0)  # so that a failed write leaves nothing for `close` to flush
        with mapped(path) as content:
            self._whole_bytes = content.rfind(b"\n") + 1
        self._file.truncate(self._whole_bytes)
        self._is_torn = False
        self.size = end(path)  # the offset of the next line

    def append(self, record: bytes) -> int:
        """Add a JSON object, and return its offset. Once this returns, the line survives `kill -9`.

        If it raises, nothing was added.
        """
        offset = self.size
        line = _sealed(record, offset)
        with self._naming_the_file():
            self._write(line)
        self._whole_bytes += len(line)
        self.size += len(line)
        return offset

    def sync(self) -> None:
        """Make the lines survive a power cut too."""
        with self._naming_the_file():
            os.fsync(self._file.fileno())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _write(self, line: bytes) -> None:
        """Write the whole line, or else leave no part of it."""
        if self._is_torn:
            self._file.truncate(self._whole_bytes)
            self._is_torn = False

        try:
            rest = memoryview(line)
            while rest:  # on a disk that is nearly full, a write takes only a part
                rest = rest[self._file.write(rest) :]
        except BaseException:
            self._is_torn = True  # in case it cannot be cut off now
            with contextlib.suppress(OSError):
                self._file.truncate(self._whole_bytes)
            raise

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        """Add the file's path to an `OSError`, which lacks it if it comes from an open file."""
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from None


def _sealed(record: bytes, offset: int) -> bytes:
    """The line for a JSON object: the object with the seal's two fields added."""
    body = b"%s%s%d" % (record[:-1], OFFSET_KEY, offset)
    return body + CRC_ENDING % zlib.crc32(body)


def is_intact(line: bytes) -> bool:
    """Whether the line has a seal that fits it."""
    return line[-CRC_BYTES:] == CRC_ENDING % zlib.crc32(line[:-CRC_BYTES])


def sealed_offset(line: bytes) -> int:
    """The offset that an intact line was written at."""
    return int(line[line.rindex(OFFSET_KEY) + len(OFFSET_KEY) : -CRC_BYTES])


def end(path: Path) -> int:
    """The offset of the file's next line. That is its size, unless damage has changed a line's length.

    So it is counted on from the last intact line, which says where it was written.
    """
    with mapped(path) as content:
        size = content.rfind(b"\n") + 1
        seal = content.rfind(CRC_KEY, 0, size)
        while seal >= 0:
            start = content.rfind(b"\n", 0, seal) + 1
            line = content[start : content.find(b"\n", seal) + 1]
            if is_intact(line):
                return sealed_offset(line) + size - start
            seal = content.rfind(CRC_KEY, 0, start)
        return size


@contextlib.contextmanager
def mapped(path: Path) -> Iterator[mmap.mmap | bytes]:
    """The file's content, read only as far as it is used."""
    if not path.stat().st_size:  # an empty file cannot be mapped
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


def warn(text: str) -> None:
    """Tell the user what a reader has left out. Standard output is the report's."""
    with contextlib.suppress(OSError):
        print(f"skerry: {printable(text)}", file=sys.stderr)
