"""Keeps Python's cycle collector from long searches that find nothing."""

import atexit
import contextlib
import gc
from collections.abc import Iterator

owns_process = False  # true in the command and its workers, and false in a user's program


@contextlib.contextmanager
def paused() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Around heavy imports. Their objects last as long as the process, and searching them takes a fifth of a start."""
    with paused():
        yield
        if owns_process:  # a user's own objects might never be freed
            gc.freeze()
            atexit.register(gc.unfreeze)  # or Triton would list its objects as leaks when the process ends
