"""Typed calls to an object, the target, that lives on another thread or in another process."""

import abc
import asyncio
import contextlib
import functools
import inspect
import itertools
import pickle
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Executor
from typing import Any, Concatenate, overload

import cloudpickle

from skerry.workers.local_process import LocalProcess, Process, WorkerDied
from skerry.workers.pinned import MODULES
from skerry.workers.worker import CALL, CANCEL, HEADER, PING, REPLY, outcome

Callback = Callable[..., Coroutine[Any, Any, Any]]
Reply = asyncio.Future[tuple[Any, Any]]  # a result and an error


class RpcClient[Target](abc.ABC):
    """The caller's handle on a target. A call names the method by its class, as in `client.call(Tracker.feed)`.

    So mypy checks each call's arguments and result, wherever the target lives.
    """

    in_process: bool
    alive: bool

    @overload
    async def call[**Arguments, Result](
        self,
        method: Callable[Concatenate[Target, Arguments], Coroutine[Any, Any, Result]],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result: ...

    @overload
    async def call[**Arguments, Result](
        self,
        method: Callable[Concatenate[Target, Arguments], Result],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result: ...

    async def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `method` on the target, and return its result."""
        return await self._invoke(method.__name__, args, kwargs, None)

    async def call_with_callback(self, method: Callable[..., Any], /, *args: Any, callback: Callback) -> Any:
        """Like `call`, with one more argument for the method: a function that runs `callback`, giving a `Future`."""
        return await self._invoke(method.__name__, args, {}, callback)

    @abc.abstractmethod
    async def close(self) -> None:
        """End the target."""

    @abc.abstractmethod
    async def _invoke(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], callback: Callback | None) -> Any:
        """Carry one call to the target."""


class ThreadClient[Target](RpcClient[Target]):
    """A target in this process. Its plain methods run on an executor, and its asynchronous ones on the event loop."""

    in_process = True
    alive = True

    def __init__(self, executor: Executor, target: Target) -> None:
        self._executor = executor
        self._target = target

    @staticmethod
    async def start[**Arguments](
        executor: Executor, factory: Callable[Arguments, Target], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> ThreadClient[Target]:
        """Build the target on the executor."""
        target = await asyncio.wrap_future(executor.submit(factory, *args, **kwargs))
        return ThreadClient(executor, target)

    async def close(self) -> None:
        vars(self).pop("_target", None)

    async def _invoke(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], callback: Callback | None) -> Any:
        function = getattr(self._target, name)
        loop = asyncio.get_running_loop()
        if callback is not None:
            args += (lambda *given: asyncio.run_coroutine_threadsafe(callback(*given), loop),)
        if inspect.iscoroutinefunction(function):
            return await function(*args, **kwargs)
        return await asyncio.wrap_future(self._executor.submit(function, *args, **kwargs))


class WorkerError(Exception):
    """The target raised. The message is its traceback."""


class ProcessClient[Target](RpcClient[Target]):
    """A target in a child process, which can be killed alone, keeps its state, and ends when this one does.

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

    @staticmethod
    async def start[**Arguments](
        factory: Callable[Arguments, Target], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> ProcessClient[Target]:
        """Start a local process, and build the target there."""
        return await ProcessClient.start_packed(pack(functools.partial(factory, **kwargs), *args), LocalProcess.start)

    @classmethod
    async def start_packed(cls, target: bytes, spawn: Callable[[], Awaitable[Process]]) -> ProcessClient[Target]:
        client = cls(await spawn())
        try:
            await client._exchange([target], None)
        except BaseException:
            await client.close()
            raise
        return client

    async def _invoke(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], callback: Callback | None) -> Any:
        return await self._exchange([pickle.dumps(name), pickle.dumps((args, kwargs, callback is not None))], callback)

    async def ping(self, patience: float) -> None:
        """Wait for the target's event loop to answer. After `patience` seconds the process is killed."""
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
    """A target's factory as its process receives it: first the user's modules, since the rest may refer to them."""
    return pickle.dumps(MODULES) + cloudpickle.dumps((factory, args))


def _unpickled(body: bytes) -> tuple[Any, Any]:
    try:
        return pickle.loads(body)
    except Exception as error:
        return None, f"its result cannot be sent between processes: {error!r}"
