"""An object that lives off the event loop, on a thread or in a process, and is called by method name."""

import asyncio
import contextlib
import os
import pickle
import signal
import sys
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, Protocol

import cloudpickle

from skerry.runtime.worker import HEADER


class Host(Protocol):
    @property
    def in_process(self) -> bool: ...

    async def call(self, method: str, *args: Any) -> Any: ...

    async def close(self) -> None: ...


class ThreadHost:
    in_process = True

    def __init__(self, executor: Executor, guest: Any) -> None:
        self._executor, self._guest = executor, guest

    @classmethod
    async def start(cls, executor: Executor, factory: Callable[..., Any], *args: Any) -> "ThreadHost":
        return cls(executor, await asyncio.wrap_future(executor.submit(factory, *args)))

    async def call(self, method: str, *args: Any) -> Any:
        return await asyncio.wrap_future(self._executor.submit(getattr(self._guest, method), *args))

    async def close(self) -> None:
        self._guest = None


class WorkerError(Exception):
    """The guest raised. The message is its traceback."""


class WorkerDied(Exception):
    pass


class ProcessHost:
    """A child that can be killed alone, keeps state between calls, and ends when this process does.

    It is not multiprocessing's, which would run the user's script again and cannot take a notebook's functions.
    """

    in_process = False

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._process, self._requests, self._replies = process, process.stdin, process.stdout
        self._turn = asyncio.Lock()

    @classmethod
    async def start(cls, factory: Callable[..., Any], *args: Any) -> "ProcessHost":
        guest = cloudpickle.dumps((factory, args))
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            "-P",
            "-m",
            "skerry.runtime.worker",
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)},
            start_new_session=True,  # Ctrl-C is for the parent, which then ends its children
        )
        host = cls(process)
        try:
            await host._exchange(guest)
        except BaseException:
            await host.close()
            raise
        return host

    @property
    def pid(self) -> int:
        return self._process.pid

    async def call(self, method: str, *args: Any) -> Any:
        """A call that is cancelled kills the process, because nothing else can stop it."""
        return await self._exchange(pickle.dumps((method, args)))

    async def close(self) -> None:
        self._kill()
        await self._process.wait()

    async def _exchange(self, request: bytes) -> Any:
        async with self._turn:
            try:
                self._requests.writelines([HEADER.pack(len(request)), request])
                await self._requests.drain()
                (size,) = HEADER.unpack(await self._replies.readexactly(HEADER.size))
                result, error = pickle.loads(await self._replies.readexactly(size))
            except (asyncio.IncompleteReadError, ConnectionError):
                code = await self._process.wait()
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
                raise WorkerDied(f"its process {how}") from None
            except asyncio.CancelledError:
                self._kill()
                raise
        if error is not None:
            raise WorkerError(error) if isinstance(error, str) else error
        return result

    def _kill(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._requests.close()
