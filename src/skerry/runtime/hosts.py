"""An object that lives on a thread or in a process, and is called by method name."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import pickle
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Executor
from typing import Any, Protocol

import cloudpickle

from skerry.runtime.local_process import LocalProcess, Process, WorkerDied
from skerry.runtime.pinned import MODULES
from skerry.runtime.worker import CALL, CANCEL, HEADER, PING, REPLY, outcome

Callback = Callable[..., Coroutine[Any, Any, Any]]
Reply = asyncio.Future[tuple[Any, Any]]  # a result and an error


class Host(Protocol):
    @property
    def in_process(self) -> bool: ...

    @property
    def alive(self) -> bool: ...

    async def call(self, method: str, *args: Any, callback: Callback | None = None) -> Any:
        """With `callback`, the method gets one more argument: a function that calls it and returns a `Future`."""

    async def close(self) -> None: ...


class ThreadHost:
    """Plain methods run on the executor, and asynchronous ones on the caller's event loop."""

    in_process = alive = True

    def __init__(self, executor: Executor, guest: Any) -> None:
        self._executor, self._guest = executor, guest

    @classmethod
    async def start(cls, executor: Executor, factory: Callable[..., Any], *args: Any) -> "ThreadHost":
        return cls(executor, await asyncio.wrap_future(executor.submit(factory, *args)))

    async def call(self, method: str, *args: Any, callback: Callback | None = None) -> Any:
        function, loop = getattr(self._guest, method), asyncio.get_running_loop()
        if callback is not None:
            args += (lambda *given: asyncio.run_coroutine_threadsafe(callback(*given), loop),)
        if inspect.iscoroutinefunction(function):
            return await function(*args)
        return await asyncio.wrap_future(self._executor.submit(function, *args))

    async def close(self) -> None:
        self._guest = None


class WorkerError(Exception):
    """The guest raised. The message is its traceback."""


class ProcessHost:
    """A child that can be killed alone, keeps state between calls, and ends when this process does.

    It is not multiprocessing's, which would run the user's script again and cannot take a notebook's functions.
    A call that is cancelled is interrupted, and if it has not ended after `grace` seconds the process is killed.
    """

    in_process = False

    def __init__(self, process: Process) -> None:
        self._process = process
        self._keys = itertools.count()
        self._calls: dict[int, tuple[Reply, Callback | None]] = {}
        self._serving: dict[int, asyncio.Task[Any]] = {}
        self.grace = 0.0
        self.alive = True
        self.was_interrupted = False
        self.was_lost = False
        self._reader = asyncio.create_task(self._read(process.replies))

    @classmethod
    async def start(cls, factory: Callable[..., Any], *args: Any) -> "ProcessHost":
        """Start a local process whose guest is `factory(*args)`."""
        return await cls.start_packed(pack(factory, *args), LocalProcess.start)

    @classmethod
    async def start_packed(cls, guest: bytes, spawn: Callable[[], Awaitable[Process]]) -> "ProcessHost":
        host = cls(await spawn())
        try:
            await host._exchange([guest], None)
        except BaseException:
            await host.close()
            raise
        return host

    async def call(self, method: str, *args: Any, callback: Callback | None = None) -> Any:
        return await self._exchange([pickle.dumps(method), pickle.dumps((args, callback is not None))], callback)

    async def ping(self, patience: float) -> None:
        """Wait for the guest's event loop to answer. After `patience` seconds the process is killed."""
        if self.alive:
            _, reply = self._request(PING, [], None)
            self._kill_unless(reply, patience)
            await asyncio.shield(reply)

    async def close(self) -> None:
        """Kill the process and its descendants. It need not cooperate, so this is quick even if it is frozen."""
        self._kill()
        await asyncio.shield(self._reader)

    @property
    def is_closed(self) -> bool:
        return self._reader.done()

    async def wait_closed(self, seconds: float) -> None:
        """Wait for the process to end, but at most this long."""
        await asyncio.wait([self._reader], timeout=seconds)

    async def _exchange(self, request: list[bytes], callback: Callback | None) -> Any:
        if not self.alive:
            raise await asyncio.shield(self._reader)
        key, reply = self._request(CALL, request, callback)
        try:
            result, error = await asyncio.shield(reply)
        except asyncio.CancelledError:
            self.was_interrupted = True
            self._send(CANCEL, key)
            self._kill_unless(reply, self.grace)
            await asyncio.shield(reply)
            raise
        if error is not None:
            raise WorkerError(error) if isinstance(error, str) else error
        return result

    def _request(self, kind: int, body: list[bytes], callback: Callback | None) -> tuple[int, Reply]:
        key = next(self._keys)
        reply: Reply = asyncio.get_running_loop().create_future()
        self._calls[key] = reply, callback
        self._send(kind, key, *body)
        return key, reply

    def _kill_unless(self, reply: Reply, seconds: float) -> None:
        """Kill the process unless the reply comes in time."""
        last_resort = asyncio.get_running_loop().call_later(seconds, self._kill)
        reply.add_done_callback(lambda _: last_resort.cancel())

    async def _read(self, replies: asyncio.StreamReader) -> WorkerDied:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                kind, key, size = HEADER.unpack(await replies.readexactly(HEADER.size))
                body = await replies.readexactly(size)
                if kind == REPLY:
                    self._calls.pop(key)[0].set_result(_unpickled(body))
                elif kind == CALL:
                    self._serving[key] = asyncio.create_task(self._serve(body))
                    self._serving[key].add_done_callback(functools.partial(self._served, key))
                elif key in self._serving:
                    self._serving[key].cancel()
        self._kill()
        ending = await self._process.ending()
        self.was_lost = ending.was_lost
        for reply, _ in self._calls.values():
            reply.set_result((None, WorkerDied(str(ending))))
        for task in self._serving.values():
            task.cancel()
        return ending

    async def _serve(self, body: bytes) -> Any:
        call, args = pickle.loads(body)
        if call not in self._calls or (callback := self._calls[call][1]) is None:
            raise RuntimeError("The call that this belongs to has ended.")
        return await callback(*args)

    def _served(self, key: int, _: object) -> None:
        self._send(REPLY, key, outcome(self._serving.pop(key).result))

    def _send(self, kind: int, key: int, *body: bytes) -> None:
        if self.alive:
            self._process.send([HEADER.pack(kind, key, sum(map(len, body))), *body])

    def _kill(self) -> None:
        if self.alive:
            self.alive = False
            self._process.kill()


def pack(factory: Callable[..., Any], *args: Any) -> bytes:
    """A guest as its process receives it: first the user's modules, since the rest may refer to them."""
    return pickle.dumps(MODULES) + cloudpickle.dumps((factory, args))


def _unpickled(body: bytes) -> tuple[Any, Any]:
    try:
        return pickle.loads(body)
    except Exception as error:
        return None, f"its result cannot be sent between processes: {error!r}"
