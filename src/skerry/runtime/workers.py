"""Worker processes for users' code, which may block, loop for ever or crash."""

import asyncio
import functools
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from typing import Any, TypeVar

from skerry.config_agent import AgentConfig
from skerry.errors import RunError, UsageError
from skerry.runtime import ray_process
from skerry.runtime.hosts import Host, LocalProcess, Process, ProcessHost, ThreadHost, WorkerDied, WorkerError, pack

START_SECONDS = 600
TRIES_IF_LOST = 3
T = TypeVar("T")
Waiting = Callable[[], AbstractContextManager[None]]


class Workers:
    """Plain code gets one of `size` processes to itself. Asynchronous code runs together in one more.

    If that one dies or blocks, nobody knows whose fault it was, so all that ran in it are tried again alone.
    `local` is a guest in this process to use instead, for debugging.
    """

    def __init__(
        self, setting: str, guest: tuple[Any, ...], size: int, grace: float, config: AgentConfig, local: Any = None
    ) -> None:
        self._grace = grace
        self._local = local
        self._spawn: Callable[[], Awaitable[Process]] = LocalProcess.start
        if config.ray and local is None:
            ray_process.connect(config.ray)
            self._spawn = functools.partial(ray_process.RayProcess.start, config.ray, config.ray_options)
        self._free, self._starting = asyncio.Semaphore(size), asyncio.Semaphore(os.cpu_count() or 1)
        self._idle: list[ProcessHost] = []
        self._all: set[ProcessHost] = set()
        self._shared: ProcessHost | None = None
        self._sharing = asyncio.Lock()
        try:
            self._guest = pack(*guest) if local is None else b""
        except Exception as error:
            raise UsageError(
                f'{setting} cannot be sent to a worker process ({error}). Name it as "file.py:function", '
                "or set debug = true to run it in this process."
            ) from None

    async def warm_up(self, shared: bool) -> None:
        await self.run(shared, lambda _: asyncio.sleep(0))

    async def run(self, shared: bool, work: Callable[[Host], Awaitable[T]], waiting: Waiting = nullcontext) -> T:
        """`waiting` surrounds each wait for a process."""
        if self._local is not None:
            thread = ThreadPoolExecutor(1)
            try:
                return await work(ThreadHost(thread, self._local))
            finally:
                thread.shutdown(wait=False)
        if shared:
            with waiting():
                host = await self._share()
            try:
                result = await work(host)
                if host.alive:
                    return result
            except (WorkerDied, TimeoutError):
                if host.alive:
                    raise
        tries = TRIES_IF_LOST
        while True:
            async with self._alone(waiting) as host:
                tries -= 1
                try:
                    result = await work(host)
                    if not (host.was_lost and tries):
                        return result
                except WorkerDied:
                    if not (host.was_lost and tries):
                        raise

    async def call(self, shared: bool, seconds: float, method: str, *args: Any, waiting: Waiting = nullcontext) -> Any:
        """`seconds` bounds the call itself: not the wait for a process, nor its start."""

        async def work(host: Host) -> Any:
            async with asyncio.timeout(seconds):
                return await host.call(method, *args)

        return await self.run(shared, work, waiting)

    async def close(self) -> None:
        await asyncio.gather(*(host.close() for host in self._all))

    async def _share(self) -> ProcessHost:
        async with self._sharing:
            if self._shared is None or not self._shared.alive:
                self._shared = await self._start()
            return self._shared

    @asynccontextmanager
    async def _alone(self, waiting: Waiting) -> AsyncIterator[ProcessHost]:
        with waiting():
            await self._free.acquire()
        try:
            with waiting():
                host = self._take_idle() or await self._start_unless_idle()
            try:
                yield host
            finally:
                if host.was_interrupted:  # its state is unknown
                    await host.close()
                self._idle.append(host)
        finally:
            self._free.release()

    def _take_idle(self) -> ProcessHost | None:
        while self._idle:
            if (host := self._idle.pop()).alive:
                return host
        return None

    async def _start_unless_idle(self) -> ProcessHost:
        # Few start at once, so quick calls are served by the first processes and no more are needed.
        async with self._starting:
            return self._take_idle() or await self._start()

    async def _start(self) -> ProcessHost:
        try:
            async with asyncio.timeout(START_SECONDS):
                host = await ProcessHost.start_packed(self._guest, self._spawn)
        except (TimeoutError, WorkerDied, WorkerError, OSError) as error:
            cause = str(error) or f"no answer in {START_SECONDS} s"
            raise RunError(f"A worker process did not start: {cause}") from error
        host.grace = self._grace
        self._all = {host, *(other for other in self._all if other.alive)}
        return host
