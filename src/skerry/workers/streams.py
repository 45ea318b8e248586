"""Output that a closed terminal or pipe cannot break."""

import io
from typing import Any, TextIO


def forgiving(descriptor: int) -> TextIO:
    """An unbuffered text stream on `descriptor`, which drops what nobody is left to read."""
    raw = _ForgivingFile(descriptor, "w", closefd=False)
    return io.TextIOWrapper(raw, errors="backslashreplace", write_through=True)


class _ForgivingFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)
