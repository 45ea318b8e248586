"""Worker processes for users' code, which may block, loop for ever or crash."""

import asyncio
import functools
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext, suppress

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


class WorkerPool[Target]:
    """The processes for one setting's code. Each builds its own target, as `factory(section)`.

    Plain code gets one of `size` processes to itself. Asynchronous code runs together in one more. A call that is
    interrupted has `grace` seconds to end. `local` is a target in this process to use instead, for debugging.
    """

    def __init__(
        self,
        setting: str,
        factory: Callable[[AgentConfig], Target],
        section: AgentConfig,
        config: AgentConfig,
        *,
        size: int,
        grace: float,
        local: Target | None = None,
    ) -> None:
        self._grace = grace
        self._local = local
        self._spawn: Callable[[], Awaitable[Process]] = LocalProcess.start
        if config.ray and local is None:
            ray_process.connect(config.ray)
            self._spawn = functools.partial(ray_process.RayProcess.start, config.ray, config.ray_options)
        self._free = asyncio.Semaphore(size)
        self._starting = asyncio.Semaphore(os.cpu_count() or 1)
        self._idle: list[ProcessClient[Target]] = []
        self._busy = 0  # processes that one call has to itself, or that start for it
        self._has_returned = asyncio.Event()
        self._all: set[ProcessClient[Target]] = set()
        self._has_started = False
        self._is_closed = False
        self._shared = SharedWorkers(self._start, config.timeout)
        # Each call may hold sockets, here and in its process.
        self._seats = asyncio.Semaphore(max(1, open_files.raise_limit() // 4))
        pin_code_of((factory, section))  # agent.args may hold more of it
        try:
            self._packed = pack(factory, section) if local is None else b""
        except Exception as error:
            raise UsageError(
                f'{setting} cannot be sent to a worker process ({error}). Name it as "file.py:function", '
                "or set debug = true to run it in this process."
            ) from None

    async def warm_up(self, shared: bool) -> None:
        """Start a process now, so that an error in the user's code shows before the run begins."""
        await self.run(shared, lambda _: asyncio.sleep(0))

    async def run[T](
        self, shared: bool, work: Callable[[RpcClient[Target]], Awaitable[T]], waiting: Waiting = nullcontext
    ) -> T:
        """Do `work` with a process, and again if it failed through no fault of its own.

        With `shared`, it is the process for asynchronous code. `waiting` surrounds each wait for a process.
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
            async with _holding(self._free, waiting), self._alone(waiting) as client:
                tries -= 1
                try:
                    result = await work(client)
                    if not (client.was_lost and tries):
                        return result
                except WorkerDied:
                    if not (client.was_lost and tries):
                        raise

    async def close(self) -> None:
        self._is_closed = True
        await asyncio.gather(*(client.close() for client in self._all))
        await self._shared.close()

    @asynccontextmanager
    async def _alone(self, waiting: Waiting) -> AsyncIterator[ProcessClient[Target]]:
        with waiting():
            client = self._take_idle() or await self._start_unless_idle()
        try:
            yield client
        finally:
            try:
                if client.was_interrupted:  # its state is unknown
                    await client.close()
                self._idle.append(client)
            finally:
                self._note_return()

    def _take_idle(self) -> ProcessClient[Target] | None:
        while self._idle:
            if (client := self._idle.pop()).alive:
                self._busy += 1
                return client
        return None

    def _note_return(self) -> None:
        self._busy -= 1
        self._has_returned.set()

    async def _start_unless_idle(self) -> ProcessClient[Target]:
        # Few start at once, so quick calls are served by the first processes and no more are needed.
        async with self._starting:
            while not (client := self._take_idle()) and self._busy and not open_files.has_spare():
                self._has_returned.clear()
                await self._has_returned.wait()
            if client:
                return client
            self._busy += 1
            try:
                return await self._start()
            except BaseException:
                self._note_return()
                raise

    async def _start(self) -> ProcessClient[Target]:
        try:
            async with asyncio.timeout(START_SECONDS):
                client: ProcessClient[Target] = await ProcessClient.start_packed(
                    self._packed, self._spawn_when_possible
                )
        except (WorkerDied, WorkerError, OSError) as error:
            cause = open_files.advice() if open_files.ran_out(error) else str(error)
            raise RunError(f"A worker process did not start: {cause or f'no answer in {START_SECONDS} s'}") from error
        if self._is_closed:
            await client.close()
            raise RunError("The run has ended.")
        client.grace = self._grace
        self._has_started = True
        self._all = {client, *(other for other in self._all if not other.is_closed)}
        return client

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
