"""An episode's own time. Its waits for the engine, which may be paused for training, or for a worker do not count."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager


class OwnClock:
    def __init__(self) -> None:
        self._timeout: asyncio.Timeout | None = None
        self._waiting, self._seconds_left, self.expired = 0, 0.0, False

    @asynccontextmanager
    async def deadline(self, seconds: float) -> AsyncIterator[None]:
        async with asyncio.timeout(seconds) as self._timeout:
            try:
                yield
            finally:
                self.expired, self._timeout = self._timeout.expired(), None

    @contextmanager
    def stopped(self) -> Iterator[None]:
        now = asyncio.get_running_loop().time
        if self._timeout and not self._timeout.expired() and (due := self._timeout.when()) is not None:
            self._seconds_left = due - now()
            self._timeout.reschedule(None)
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1
            if self._timeout and not self._timeout.expired() and not self._waiting:
                self._timeout.reschedule(now() + self._seconds_left)
