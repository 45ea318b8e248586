"""Worker processes for users' code, which may block, loop for ever or crash."""

import asyncio
from collections.abc import Callable
from typing import Any

from skerry.errors import RunError
from skerry.runtime.hosts import ProcessHost, WorkerDied, WorkerError

START_SECONDS = 600


class Pool:
    """Up to `size` processes, started when they are needed. One that overruns or dies is replaced."""

    def __init__(self, size: int, factory: Callable[..., Any], *args: Any) -> None:
        self._guest = (factory, *args)
        self._free = asyncio.Semaphore(size)
        self._idle: list[ProcessHost] = []

    async def warm_up(self) -> None:
        self._idle.append(await self._start())

    async def call(self, seconds: float, method: str, *args: Any) -> Any:
        """`seconds` bounds the call itself: not the wait for a process, nor its start."""
        async with self._free:
            host = self._idle.pop() if self._idle else await self._start()
            try:
                async with asyncio.timeout(seconds):
                    result = await host.call(method, *args)
            except (TimeoutError, WorkerDied, asyncio.CancelledError):
                await host.close()
                raise
            except Exception:
                self._idle.append(host)
                raise
            self._idle.append(host)
            return result

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().close()

    async def _start(self) -> ProcessHost:
        try:
            async with asyncio.timeout(START_SECONDS):
                return await ProcessHost.start(*self._guest)
        except (TimeoutError, WorkerDied, WorkerError) as error:
            raise RunError(f"A worker process did not start: {error or f'no answer in {START_SECONDS} s'}") from error
