"""A worker process on a Ray cluster. An actor starts it and relays its pipes, so it behaves as a local one does."""

import asyncio
import contextlib
import functools
import logging
import os
from collections.abc import Iterable
from typing import Any

from skerry.errors import UsageError, first_line
from skerry.workers.local_process import LocalProcess, WorkerDied

CHUNK_BYTES = 2**20


@functools.cache
def _ray(address: str) -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise UsageError("agent.ray: Ray is not installed. It is Skerry's extra [ray].") from None
    try:
        if not ray.is_initialized():
            ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        raise UsageError(f'agent.ray = "{address}": cannot join the cluster. {first_line(error)}') from None
    return ray


def connect(address: str) -> None:
    """Join the cluster. Call it on the main thread, where Ray wants to be started."""
    _ray(address)


class _Relay:
    """The Ray actor."""

    async def start(self) -> None:
        self._process = await LocalProcess.start()

    async def send(self, content: bytes) -> None:
        self._process.send([content])

    async def receive(self) -> bytes:
        return await self._process.replies.read(CHUNK_BYTES)

    async def end(self) -> str:
        self._process.kill()
        return str(await self._process.ending())


class RayProcess:
    """A `Process` on a Ray cluster. `options` are its actor's."""

    def __init__(self, address: str, options: dict[str, Any]) -> None:
        self._ray = _ray(address)
        self.replies = asyncio.StreamReader()
        # Agents mostly wait. One that reserved a core could keep its own group from ever starting.
        options = {"num_cpus": 0, "scheduling_strategy": "SPREAD"} | options
        self._actor = self._ray.remote(_Relay).options(**options).remote()
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._loss: str | None = None
        self._relaying = asyncio.create_task(self._relay())

    @classmethod
    async def start(cls, address: str, options: dict[str, Any]) -> RayProcess:
        return cls(address, options)

    def send(self, pieces: Iterable[bytes]) -> None:
        self._outbox.put_nowait(b"".join(pieces))

    def kill(self) -> None:
        self._relaying.cancel()
        self.replies.feed_eof()

    async def ending(self) -> WorkerDied:
        try:
            if self._loss is None:
                with contextlib.suppress(self._ray.exceptions.RayError, TimeoutError):
                    return WorkerDied(await asyncio.wait_for(self._actor.end.remote(), 5))
            return WorkerDied(f"its Ray worker was lost ({self._loss})", was_lost=True)
        finally:
            self._ray.kill(self._actor)

    async def _relay(self) -> None:
        try:
            await self._actor.start.remote()
            async with asyncio.TaskGroup() as both:
                sending = both.create_task(self._send_in_order())
                while content := await self._actor.receive.remote():
                    self.replies.feed_data(content)
                sending.cancel()
        except* Exception as errors:
            self._loss = first_line(errors.exceptions[0])
        self.replies.feed_eof()

    async def _send_in_order(self) -> None:
        while True:
            waiting = [await self._outbox.get(), *(self._outbox.get_nowait() for _ in range(self._outbox.qsize()))]
            await self._actor.send.remote(b"".join(waiting))
