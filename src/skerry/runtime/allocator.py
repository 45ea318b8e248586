"""Tells glibc's allocator that freed memory will be wanted again.

By default it hands large blocks back to the kernel at once, and a step on a CPU spends a sixth of its time
on the page faults that follow.
"""

import ctypes
import platform

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = 1, -1, -3


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**25)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        # The slivers that aligned blocks leave would sit in these bins, and keep their neighbours from merging.
        mallopt(M_MXFAST, 0)
