"""The embedded engine's asynchronous front. Its core is a `BatchScheduler`, on a thread or in a process of its own."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from skerry.engines.embedded.scheduler import BatchScheduler, EngineInfo
from skerry.engines.protocol import Request
from skerry.engines.weights import Weights
from skerry.errors import RunError
from skerry.records import Turn
from skerry.workers.rpc import RpcClient


class EmbeddedEngine:
    """The `Engine` that runs the model in Skerry itself. It steps its core for as long as requests are waiting.

    `on_failure` hears of a core that has failed even if no request is waiting for it.
    """

    def __init__(
        self, core: RpcClient[BatchScheduler], info: EngineInfo, on_failure: Callable[[RunError], None]
    ) -> None:
        self.capacity = info.capacity
        self.kernel_report = info.kernel_report
        self._core = core
        self._on_failure = on_failure
        self._failure: RunError | None = None

        self._request_ids = itertools.count()
        self._replies: dict[int, asyncio.Future[Turn]] = {}  # by request id
        self._added: dict[int, Request] = {}  # since the core's last step
        self._cancelled: list[int] = []  # likewise
        self._stepping: asyncio.Task[None] | None = None

        self._core_lock = asyncio.Lock()  # so that no forward pass sees half of an update
        self._is_paused = False
        self._trainer_is_in_process = True

    @property
    def colocated(self) -> bool:
        return self._core.in_process

    async def generate(self, request: Request) -> Turn:
        if self._failure is not None:
            raise self._failure
        if not 0 < len(request.context) <= self.capacity - request.sampling.max_new_tokens:
            raise ValueError(f"A request needs a context, and with its reply at most {self.capacity} tokens.")

        request_id = next(self._request_ids)
        self._added[request_id] = request
        self._replies[request_id] = asyncio.get_running_loop().create_future()
        self._start_stepping()
        try:
            return await self._replies[request_id]
        except asyncio.CancelledError:
            self._cancelled.append(request_id)
            raise
        finally:
            del self._replies[request_id]

    async def yield_device(self) -> None:
        if not self.colocated:
            return
        self._is_paused = True
        async with self._core_lock:
            with self._fatal_on_error():
                await self._core.call(BatchScheduler.free_memory, not self._trainer_is_in_process)

    async def load(self, weights: Weights | None, version: int) -> None:
        async with self._core_lock:
            self._is_paused = True  # and it stays so if this is cancelled, with half of the weights written
            if weights:
                await self._load_weights(weights)
            with self._fatal_on_error():
                await self._core.call(BatchScheduler.restart, version)
            self._is_paused = False
        self._start_stepping()

    def close(self) -> None:
        """Stop sampling and refuse new requests. Whoever started the core closes it."""
        self._failure = self._failure or RunError("The engine is closed.")
        if self._stepping is not None:
            self._stepping.cancel()

    async def _load_weights(self, weights: Weights) -> None:
        """Borrow the trainer's tensors if both are in this process, and otherwise read them from files."""
        self._trainer_is_in_process = weights.can_be_lent
        if not (self.colocated and weights.can_be_lent):
            await weights.in_parts(self._load_file)
            return

        tensors = await weights.lent()
        prefill = await weights.prefiller()
        with self._fatal_on_error():
            await self._core.call(BatchScheduler.load_weights, tensors, lent=True, prefill=prefill)

    async def _load_file(self, path: Path) -> None:
        with self._fatal_on_error():
            await self._core.call(BatchScheduler.load_weights_file, path)

    def _start_stepping(self) -> None:
        # A new task starts after all that are ready now, so requests that are made together enter together.
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_until_idle())

    async def _step_until_idle(self) -> None:
        while self._failure is None and (self._replies or self._cancelled):
            async with self._core_lock:
                if self._is_paused:
                    return
                try:
                    finished = await self._step()
                except RunError:  # every request has been told
                    return

            for request_id, turn in finished.items():
                reply = self._replies.get(request_id)
                if reply is not None and not reply.done():
                    reply.set_result(turn)

    async def _step(self) -> dict[int, Turn]:
        added, self._added = self._added, {}
        cancelled, self._cancelled = self._cancelled, []
        with self._fatal_on_error():
            return await self._core.call(BatchScheduler.step, added, cancelled)

    @contextlib.contextmanager
    def _fatal_on_error(self) -> Iterator[None]:
        """Around a call of the core: an error there ends the engine, and fails every request with its cause."""
        try:
            yield
        except Exception as error:
            self._failure = RunError(f"The engine failed: {error}")
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(self._failure)
            self._on_failure(self._failure)
            raise self._failure from error
