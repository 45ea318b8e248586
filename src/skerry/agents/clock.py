"""The clock for `agent.timeout`."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager


class OwnClock:
    """An episode's own time. Its waits for a worker, or for the engine, which may be paused, do not count."""

    def __init__(self) -> None:
        self.expired = False
        self._timeout: asyncio.Timeout | None = None
        self._waits = 0  # that are going on now
        self._seconds_left = 0.0  # when they began

    @asynccontextmanager
    async def deadline(self, seconds: float) -> AsyncIterator[None]:
        """As `asyncio.timeout`, in the episode's own time."""
        async with asyncio.timeout(seconds) as self._timeout:
            try:
                yield
            finally:
                self.expired = self._timeout.expired()
                self._timeout = None

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """Around a wait that does not count."""
        now = asyncio.get_running_loop().time
        if self._timeout and not self._timeout.expired() and (due := self._timeout.when()) is not None:
            self._seconds_left = due - now()
            self._timeout.reschedule(None)
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1
            if self._timeout and not self._timeout.expired() and not self._waits:
                self._timeout.reschedule(now() + self._seconds_left)
