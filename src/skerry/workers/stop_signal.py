"""One place where any part of a run says that it must stop."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class StopSignal:
    """Holds the reason why the run must stop, once there is one."""

    def __init__(self) -> None:
        self.reason: BaseException | None = None
        self._guarded: set[asyncio.Task[Any]] = set()

    def set(self, reason: BaseException) -> None:
        """Stop the run. The first reason stands. Safe from any thread, and from a signal handler."""
        if self.reason is None:
            self.reason = reason
            for task in list(self._guarded):
                task.get_loop().call_soon_threadsafe(task.cancel)

    def check(self) -> None:
        """Raise the reason, if there is one."""
        if self.reason is not None:
            raise self.reason

    async def guard[T](self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work`, but cancel it and raise the reason as soon as there is one."""
        task = asyncio.create_task(work)
        self._guarded.add(task)
        if self.reason is not None:
            task.cancel()
        try:
            return await task
        except asyncio.CancelledError:
            self.check()
            raise
        finally:
            self._guarded.discard(task)
