"""A disk that is full."""

import contextlib
import resource


@contextlib.contextmanager
def files_of_at_most(size):
    """A longer write fails in the kernel, as on a full disk, whichever library makes it."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
