"""The child's side of a `ProcessHost`: builds the guest, then answers calls until the parent goes.

Plain methods run on the main thread, where signals work. Asynchronous ones run together on an event loop's thread.
"""

import asyncio
import contextlib
import functools
import inspect
import io
import itertools
import os
import pickle
import queue
import signal
import struct
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, BinaryIO

from skerry.errors import SkerryError
from skerry.runtime import collector

HEADER = struct.Struct("!BQQ")  # kind, the call's key, size
CALL, REPLY, CANCEL = range(3)


def outcome(get: Callable[[], Any]) -> bytes:
    """A call's result or error, ready to send. Skerry's own errors travel whole, and others as their traceback."""
    try:
        return pickle.dumps((get(), None))
    except SkerryError as error:
        return pickle.dumps((None, error))
    except BaseException:
        return pickle.dumps((None, traceback.format_exc()))


class Worker:
    def __init__(self, incoming: BinaryIO, outgoing: BinaryIO) -> None:
        self._incoming, self._outgoing, self._sending = incoming, outgoing, threading.Lock()
        self._guest: Any = None
        self._jobs: queue.SimpleQueue[tuple[int, Callable[[], Any]]] = queue.SimpleQueue()
        self._running = self._cancelled = -1
        self._tasks: dict[int, asyncio.Task[bytes]] = {}
        self._asked: dict[int, Future[Any]] = {}
        self._keys = itertools.count()

    def serve(self) -> None:
        signal.signal(signal.SIGUSR1, lambda *_: self._stop_if_cancelled())
        threading.Thread(target=_or_exit, args=(self._listen,), daemon=True).start()
        while True:
            key, job = self._jobs.get()
            self._send(REPLY, key, outcome(functools.partial(self._run, key, job)))

    def _listen(self) -> None:
        while len(header := self._incoming.read(HEADER.size)) == HEADER.size:
            kind, key, size = HEADER.unpack(header)
            body = io.BytesIO(self._incoming.read(size))
            if kind == REPLY:
                self._answer(key, *pickle.load(body))
            elif kind == CANCEL:
                self._cancel(key)
            elif self._guest is None:
                self._jobs.put((key, functools.partial(self._build, body)))
            elif inspect.iscoroutinefunction(method := getattr(self._guest, pickle.load(body))):
                self._loop.call_soon_threadsafe(self._start, key, functools.partial(self._invoke, key, method, body))
            else:
                self._jobs.put((key, functools.partial(self._invoke, key, method, body)))

    def _build(self, body: BinaryIO) -> None:
        with collector.importing():
            pickle.load(body)  # installs the user's modules
            factory, args = pickle.load(body)
        self._guest = factory(*args)

    def _invoke(self, key: int, method: Callable[..., Any], body: BinaryIO) -> Any:
        args, has_callback = pickle.load(body)
        return method(*args, functools.partial(self._ask, key)) if has_callback else method(*args)

    def _run(self, key: int, job: Callable[[], Any]) -> Any:
        try:
            self._running = key
            self._stop_if_cancelled()
            return job()
        finally:
            self._running = -1

    def _stop_if_cancelled(self) -> None:
        if self._running == self._cancelled >= 0:
            self._cancelled = -1
            raise asyncio.CancelledError

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        threading.Thread(target=_or_exit, args=(loop.run_forever,), daemon=True).start()
        return loop

    def _start(self, key: int, job: Callable[[], Any]) -> None:
        async def work() -> Any:
            return await job()

        self._tasks[key] = asyncio.create_task(work())
        self._tasks[key].add_done_callback(lambda _: self._send(REPLY, key, outcome(self._tasks.pop(key).result)))

    def _cancel(self, key: int) -> None:
        self._cancelled = key
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)
        self._loop.call_soon_threadsafe(lambda: key in self._tasks and self._tasks[key].cancel())

    def _ask(self, job: int, *args: Any) -> "Future[Any]":
        """Call the callback that came with the call `job`."""
        key, request = next(self._keys), pickle.dumps((job, args))
        future = self._asked[key] = Future[Any]()
        future.add_done_callback(lambda _: self._send(CANCEL, key, b"") if future.cancelled() else None)
        self._send(CALL, key, request)
        return future

    def _answer(self, key: int, result: Any, error: Exception | str | None) -> None:
        future = self._asked.pop(key)
        with contextlib.suppress(InvalidStateError):
            if error is None:
                future.set_result(result)
            else:
                future.set_exception(RuntimeError(error) if isinstance(error, str) else error)

    def _send(self, kind: int, key: int, body: bytes) -> None:
        # An interruption must not cut a message in half.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        try:
            with self._sending:
                self._outgoing.writelines([HEADER.pack(kind, key, len(body)), body])
                self._outgoing.flush()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _or_exit(work: Callable[[], None]) -> None:
    """If the parent is gone, perhaps by `kill -9`, this ends a busy guest and its children too."""
    try:
        work()
    finally:
        os.killpg(0, signal.SIGKILL)


def main() -> None:
    # The pipes move aside, so that what the guest prints or reads cannot corrupt them.
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    # A cluster sends SIGTERM to every process of a job, and the parent still needs this one while it saves.
    signal.signal(signal.SIGTERM, lambda *_: None)
    collector.owns_process = True
    Worker(incoming, outgoing).serve()


if __name__ == "__main__":
    main()
