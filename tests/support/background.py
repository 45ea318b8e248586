"""An event loop that outlives a test, for fixtures whose processes are slow to start."""

import asyncio
import contextlib
import threading


@contextlib.contextmanager
def background_loop():
    """Yields a function that runs a coroutine there, and a stack that is closed there."""
    loop, stack = asyncio.new_event_loop(), contextlib.AsyncExitStack()
    threading.Thread(target=loop.run_forever, daemon=True).start()

    def wait(work):
        return asyncio.run_coroutine_threadsafe(work, loop).result(240)

    try:
        yield wait, stack
    finally:
        wait(stack.aclose())
        loop.call_soon_threadsafe(loop.stop)
