"""Process-wide memory settings for tensor work on a CPU."""

import ctypes
import os
import platform

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = 1, -1, -3


def tune_memory() -> None:
    # oneDNN keeps a kernel for each shape, twice over, and packed shapes seldom recur: 1,024 of them hold 0.6 GB.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "96")
    if platform.libc_ver()[0] == "glibc":
        # By default large blocks go back to the kernel at once, and the page faults take a sixth of a step.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**25)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        # The slivers that aligned blocks leave would sit in these bins, and keep their neighbours from merging.
        mallopt(M_MXFAST, 0)
