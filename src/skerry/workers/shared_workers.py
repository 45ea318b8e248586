"""The process in which asynchronous code runs together, and the search for the call that killed or blocked it.

Nobody knows whose fault that was. So the calls that were in the process are tried again in two halves, each in a
process of its own, and so on for the half that fails again. The innocent finish early, and few processes are needed.
"""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any

from skerry.workers.rpc import Callback, ProcessClient, RpcClient, WorkerDied

RETRY_PROCESSES = 4
FEW_CALLS = 3  # so few are tried alone, and not in halves
PING_SECONDS = 0.2
BLOCKED_SHARE = 0.1  # of a call's time: with more of it blocked, a timeout may be another call's fault
LEAST_PATIENCE_SECONDS = 1.0
Waiting = Callable[[], AbstractContextManager[None]]


class Suspected(Exception):
    """The work failed among a few others, and has to be tried alone."""


class SharedWorkers:
    """Runs work together in one process, and in a few more while it is tried again. `timeout` is agent.timeout."""

    def __init__(self, start: Callable[[], Awaitable[ProcessClient[Any]]], timeout: float) -> None:
        self._start = start
        self._timeout = timeout
        self._main = _Cohort()
        self._retry_slots = asyncio.Semaphore(RETRY_PROCESSES)
        self._patience = float("inf")  # how long a retry's process may be blocked
        self._watchers: set[asyncio.Task[None]] = set()

    async def run[T](self, work: Callable[[RpcClient[Any]], Awaitable[T]], waiting: Waiting) -> T:
        cohort = self._main
        while True:
            async with self._seat(cohort, waiting) as seat:
                try:
                    result = await work(seat)
                    if seat.is_undisturbed():
                        return result
                except WorkerDied, TimeoutError:
                    if seat.is_undisturbed():
                        raise
                if seat.has_timed_out:  # each further round of the search must not take as long
                    self._patience = max(LEAST_PATIENCE_SECONDS, BLOCKED_SHARE * seat.seconds)
                if cohort.most_members <= FEW_CALLS:
                    raise Suspected
                cohort = next(cohort.halves)

    async def close(self) -> None:
        """Wait for what watches the processes, after they were closed."""
        await asyncio.gather(*self._watchers)

    @contextlib.asynccontextmanager
    async def _seat(self, cohort: _Cohort, waiting: Waiting) -> AsyncIterator[_Seat]:
        cohort.members += 1
        cohort.most_members = max(cohort.most_members, cohort.members) if cohort.members > 1 else 1
        try:
            with waiting():
                async with cohort.starting:
                    if cohort.process is None or not cohort.process.client.alive:
                        cohort.process = await self._start_watched(is_retry=cohort is not self._main)
            yield _Seat(cohort.process, self._timeout)
        finally:
            cohort.members -= 1
            if cohort is not self._main and not cohort.members and cohort.process:
                await cohort.process.client.close()

    async def _start_watched(self, is_retry: bool) -> _WatchedProcess:
        async with contextlib.AsyncExitStack() as slot:
            if is_retry:
                await slot.enter_async_context(self._retry_slots)
            process = _WatchedProcess(await self._start())
            watcher = asyncio.create_task(self._watch(process, is_retry, slot.pop_all()))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return process

    async def _watch(self, process: _WatchedProcess, is_retry: bool, slot: contextlib.AsyncExitStack) -> None:
        """Ping a process for as long as it lives, and then give its slot back."""
        async with slot:
            while not process.client.is_closed:
                await process.ping(self._patience if is_retry else float("inf"))
                await process.client.wait_closed(PING_SECONDS)


class _Cohort:
    """The calls that share a process."""

    def __init__(self) -> None:
        self.process: _WatchedProcess | None = None
        self.starting = asyncio.Lock()
        self.members = 0
        self.most_members = 0  # since it was last empty

    @functools.cached_property
    def halves(self) -> itertools.cycle[_Cohort]:
        return itertools.cycle([_Cohort(), _Cohort()])


class _WatchedProcess:
    """A process, and for how long its event loop has been blocked in all."""

    def __init__(self, client: ProcessClient[Any]) -> None:
        self.client = client
        self._blocked_before = 0.0
        self._pinged_at: float | None = None

    @property
    def blocked_seconds(self) -> float:
        waited = 0.0 if self._pinged_at is None else time.monotonic() - self._pinged_at
        return self._blocked_before + (waited if waited > PING_SECONDS else 0.0)

    async def ping(self, patience: float) -> None:
        self._pinged_at = time.monotonic()
        try:
            await self.client.ping(patience)
        finally:
            self._blocked_before = self.blocked_seconds
            self._pinged_at = None


class _Seat(RpcClient[Any]):
    """One piece of work's use of a shared process: an `RpcClient` that notes whether a call was cut short."""

    in_process = False

    def __init__(self, process: _WatchedProcess, timeout: float) -> None:
        self._process = process
        self._timeout = timeout
        self._began = time.monotonic()
        self._blocked_at_start = process.blocked_seconds
        self.has_timed_out = False

    @property
    def alive(self) -> bool:  # type: ignore[override]
        return self._process.client.alive

    @property
    def seconds(self) -> float:
        """The time that the work has had. Past the timeout it has waited for the engine, which does not count."""
        return min(time.monotonic() - self._began, self._timeout)

    def is_undisturbed(self) -> bool:
        """Whether the work's outcome is its own doing."""
        was_blocked = self._process.blocked_seconds - self._blocked_at_start > BLOCKED_SHARE * self.seconds
        return self.alive and not (self.has_timed_out and was_blocked)

    async def _invoke(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], callback: Callback | None) -> Any:
        try:
            return await self._process.client._invoke(name, args, kwargs, callback)
        except asyncio.CancelledError:
            self.has_timed_out = True
            raise

    async def close(self) -> None:
        """The process is not this work's to close."""
