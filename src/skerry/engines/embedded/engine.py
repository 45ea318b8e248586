"""The embedded engine's asynchronous front. Its core is a `Batcher`, on the trainer's thread or in its own process."""

import asyncio
import functools
import itertools
from collections.abc import Callable
from typing import Any

from skerry.engines.protocol import Request
from skerry.engines.weights import Weights
from skerry.errors import RunError
from skerry.records import Turn
from skerry.workers.rpc import RpcClient


class EmbeddedEngine:
    """`on_failure` hears of a dead core even if no request is waiting for it."""

    def __init__(self, core: RpcClient[Any], capacity: int, on_failure: Callable[[RunError], None]) -> None:
        self._core, self.capacity, self._on_failure = core, capacity, on_failure
        self._keys = itertools.count()
        self._replies: dict[int, asyncio.Future[Turn]] = {}
        self._added: dict[int, Request] = {}
        self._cancelled: list[int] = []
        self._turnstile = asyncio.Lock()  # no forward sees half of an update
        self._yielded = self._trainer_is_apart = False
        self._failure: RunError | None = None
        self._pump: asyncio.Task[None] | None = None

    @property
    def colocated(self) -> bool:
        return self._core.in_process

    async def generate(self, request: Request) -> Turn:
        if self._failure is not None:
            raise self._failure
        if not 0 < len(request.context) <= self.capacity - request.sampling.max_new_tokens:
            raise ValueError(f"A request needs a context, and with its reply at most {self.capacity} tokens.")
        key = next(self._keys)
        self._added[key] = request
        self._replies[key] = asyncio.get_running_loop().create_future()
        self._wake()
        try:
            return await self._replies[key]
        except asyncio.CancelledError:
            self._cancelled.append(key)
            raise
        finally:
            del self._replies[key]

    async def yield_device(self) -> None:
        if self.colocated:
            self._yielded = True
            async with self._turnstile:
                await self._call("free", self._trainer_is_apart)

    async def load(self, weights: Weights | None, version: int) -> None:
        async with self._turnstile:
            self._yielded = True  # and it stays so if this is cancelled, with half of the weights written
            if weights:
                await self._write(weights)
            await self._call("restart", version)
            self._yielded = False
        self._wake()

    def close(self) -> None:
        self._failure = self._failure or RunError("The engine is closed.")
        if self._pump is not None:
            self._pump.cancel()

    async def _write(self, weights: Weights) -> None:
        self._trainer_is_apart = not weights.can_be_lent
        if self.colocated and weights.can_be_lent:
            await self._call("write", await weights.lent(), True, await weights.prefiller())
        else:
            await weights.in_parts(functools.partial(self._call, "read"))

    def _wake(self) -> None:
        # A new task starts after all that are ready now, so requests made together enter together.
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while self._failure is None and (self._replies or self._cancelled):
            async with self._turnstile:
                if self._yielded:
                    return
                added, cancelled, self._added, self._cancelled = self._added, self._cancelled, {}, []
                try:
                    finished = await self._call("step", added, cancelled)
                except RunError:
                    return
            for key, turn in finished.items():
                if key in self._replies and not self._replies[key].done():
                    self._replies[key].set_result(turn)

    async def _call(self, method: str, *args: Any) -> Any:
        try:
            return await self._core.call_by_name(method, *args)
        except Exception as error:
            self._failure = RunError(f"The engine failed: {error}")
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(self._failure)
            self._on_failure(self._failure)
            raise self._failure from error
