"""Worker processes for users' code, which may block, loop for ever or crash."""

import asyncio
import functools
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any, TypeVar

from skerry.config import AgentConfig
from skerry.errors import RunError, UsageError
from skerry.workers import open_files, ray_process
from skerry.workers.functions import pin_code_of
from skerry.workers.local_process import LocalProcess, Process
from skerry.workers.rpc import ProcessClient, RpcClient, ThreadClient, WorkerDied, WorkerError, pack
from skerry.workers.shared_workers import SharedWorkers, Suspected, Waiting

START_SECONDS = 600
FILES_SECONDS = 60  # for which a start in mid-run waits for some files to be closed
FILES_POLL_SECONDS = 0.1
TRIES_IF_LOST = 3
T = TypeVar("T")


class WorkerPool:
    """The processes for one setting's code. `guest` is a factory and its arguments, and each process builds its own.

    Plain code gets one of `size` processes to itself. Asynchronous code runs together in one more.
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
        self._free = asyncio.Semaphore(size)
        self._starting = asyncio.Semaphore(os.cpu_count() or 1)
        self._idle: list[ProcessClient[Any]] = []
        self._busy = 0  # processes that one call has to itself, or that start for it
        self._has_returned = asyncio.Event()
        self._all: set[ProcessClient[Any]] = set()
        self._has_started = False
        self._is_closed = False
        self._shared = SharedWorkers(self._start, config.timeout)
        # Each call may hold sockets, here and in its process.
        self._seats = asyncio.Semaphore(max(1, open_files.raise_limit() // 4))
        pin_code_of(guest)  # agent.args may hold more of it
        try:
            self._guest = pack(*guest) if local is None else b""
        except Exception as error:
            raise UsageError(
                f'{setting} cannot be sent to a worker process ({error}). Name it as "file.py:function", '
                "or set debug = true to run it in this process."
            ) from None

    async def warm_up(self, shared: bool) -> None:
        await self.run(shared, lambda _: asyncio.sleep(0))

    async def run(
        self, shared: bool, work: Callable[[RpcClient[Any]], Awaitable[T]], waiting: Waiting = nullcontext
    ) -> T:
        """Do `work` with a process, and again if it failed through no fault of its own.

        `waiting` surrounds each wait for a process.
        """
        if self._local is not None:
            thread = ThreadPoolExecutor(1)
            try:
                return await work(ThreadClient(thread, self._local))
            finally:
                thread.shutdown(wait=False)
        if shared:
            with suppress(Suspected):
                async with _holding(self._seats, waiting):
                    return await self._shared.run(work, waiting)
        tries = TRIES_IF_LOST
        while True:
            async with _holding(self._free, waiting), self._alone(waiting) as host:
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

        async def work(host: RpcClient[Any]) -> Any:
            async with asyncio.timeout(seconds):
                return await host.call_by_name(method, *args)

        return await self.run(shared, work, waiting)

    async def close(self) -> None:
        self._is_closed = True
        await asyncio.gather(*(host.close() for host in self._all))
        await self._shared.close()

    @asynccontextmanager
    async def _alone(self, waiting: Waiting) -> AsyncIterator[ProcessClient[Any]]:
        with waiting():
            host = self._take_idle() or await self._start_unless_idle()
        try:
            yield host
        finally:
            try:
                if host.was_interrupted:  # its state is unknown
                    await host.close()
                self._idle.append(host)
            finally:
                self._note_return()

    def _take_idle(self) -> ProcessClient[Any] | None:
        while self._idle:
            if (host := self._idle.pop()).alive:
                self._busy += 1
                return host
        return None

    def _note_return(self) -> None:
        self._busy -= 1
        self._has_returned.set()

    async def _start_unless_idle(self) -> ProcessClient[Any]:
        # Few start at once, so quick calls are served by the first processes and no more are needed.
        async with self._starting:
            while not (host := self._take_idle()) and self._busy and not open_files.has_spare():
                self._has_returned.clear()
                await self._has_returned.wait()
            if host:
                return host
            self._busy += 1
            try:
                return await self._start()
            except BaseException:
                self._note_return()
                raise

    async def _start(self) -> ProcessClient[Any]:
        try:
            async with asyncio.timeout(START_SECONDS):
                host: ProcessClient[Any] = await ProcessClient.start_packed(self._guest, self._spawn_when_possible)
        except (WorkerDied, WorkerError, OSError) as error:
            cause = open_files.advice() if open_files.ran_out(error) else str(error)
            raise RunError(f"A worker process did not start: {cause or f'no answer in {START_SECONDS} s'}") from error
        if self._is_closed:
            await host.close()
            raise RunError("The run has ended.")
        host.grace = self._grace
        self._has_started = True
        self._all = {host, *(other for other in self._all if not other.is_closed)}
        return host

    async def _spawn_when_possible(self) -> Process:
        deadline = time.monotonic() + (FILES_SECONDS if self._has_started else 0)
        while True:
            try:
                return await self._spawn()
            except OSError as error:
                if not open_files.ran_out(error) or time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(FILES_POLL_SECONDS)


@asynccontextmanager
async def _holding(semaphore: asyncio.Semaphore, waiting: Waiting) -> AsyncIterator[None]:
    with waiting():
        await semaphore.acquire()
    try:
        yield
    finally:
        semaphore.release()
