"""Process-wide memory settings for tensor work on a CPU."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

# The parameters of glibc's mallopt
M_MXFAST = 1
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def tune_memory() -> None:
    """Set the allocators up for training."""
    # oneDNN keeps a kernel for each shape, twice over, and packed shapes seldom recur: 1,024 of them hold 0.6 GB.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "96")
    # By default large blocks go back to the kernel at once, and the page faults take a sixth of a step.
    _glibc("mallopt", M_MMAP_THRESHOLD, 2**25)
    _glibc("mallopt", M_TRIM_THRESHOLD, 2**31 - 1)
    # The slivers that aligned blocks leave would sit in these bins, and keep their neighbours from merging.
    _glibc("mallopt", M_MXFAST, 0)


def trim() -> None:
    """Give freed memory back, before a block that is too large for its holes comes on top of it."""
    _glibc("malloc_trim", 0)


@contextlib.contextmanager
def outside_the_heap() -> Iterator[None]:
    """Keep large blocks out of the heap while a model loads. Its passing copies would leave holes there."""
    trim()
    _glibc("mallopt", M_MMAP_THRESHOLD, 2**17)
    try:
        yield
    finally:
        _glibc("mallopt", M_MMAP_THRESHOLD, 2**25)


def _glibc(function: str, *arguments: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        getattr(ctypes.CDLL(None), function)(*arguments)
