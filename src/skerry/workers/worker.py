"""The child's side of a `ProcessClient`: builds the target, then answers calls until the parent goes.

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
from skerry.workers import garbage_collection
from skerry.workers.descendants import SURVIVED_SIGNALS, kill_marked, take_mark

HEADER = struct.Struct("!BQQ")  # kind, the call's key, size
CALL, REPLY, CANCEL, PING = range(4)


def outcome(get: Callable[[], Any]) -> bytes:
    """A call's result or error, ready to send. Skerry's own errors travel whole, and others as their traceback."""
    try:
        return pickle.dumps((get(), None))
    except SkerryError as error:
        return pickle.dumps((None, error))
    except BaseException:
        return pickle.dumps((None, traceback.format_exc()))


class Worker:
    """Answers the calls that come in. `mark` is the one that this process's descendants have."""

    def __init__(self, incoming: BinaryIO, outgoing: BinaryIO, mark: int) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._mark = mark
        self._sending = threading.Lock()
        self._target: Any = None
        self._jobs: queue.SimpleQueue[tuple[int, Callable[[], Any]]] = queue.SimpleQueue()
        self._running = self._cancelled = -1
        self._tasks: dict[int, asyncio.Task[bytes]] = {}
        self._asked: dict[int, Future[Any]] = {}
        self._keys = itertools.count()

    def serve(self) -> None:
        signal.signal(signal.SIGUSR1, lambda *_: self._stop_if_cancelled())
        threading.Thread(target=self._or_exit, args=(self._listen,), daemon=True).start()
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
            elif kind == PING:
                self._loop.call_soon_threadsafe(self._send, REPLY, key, pickle.dumps((None, None)))
            elif self._target is None:
                self._jobs.put((key, functools.partial(self._build, body)))
            elif inspect.iscoroutinefunction(method := getattr(self._target, pickle.load(body))):
                self._loop.call_soon_threadsafe(self._start, key, functools.partial(self._invoke, key, method, body))
            else:
                self._jobs.put((key, functools.partial(self._invoke, key, method, body)))

    def _build(self, body: BinaryIO) -> None:
        with garbage_collection.importing():
            pickle.load(body)  # installs the user's modules
            factory, args = pickle.load(body)
        self._target = factory(*args)

    def _invoke(self, key: int, method: Callable[..., Any], body: BinaryIO) -> Any:
        args, kwargs, has_callback = pickle.load(body)
        if has_callback:
            args += (functools.partial(self._ask, key),)
        return method(*args, **kwargs)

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
        threading.Thread(target=self._or_exit, args=(loop.run_forever,), daemon=True).start()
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

    def _ask(self, job: int, *args: Any) -> Future[Any]:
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

    def _or_exit(self, work: Callable[[], None]) -> None:
        """If the parent is gone, perhaps by `kill -9`, this ends a busy target and its descendants too."""
        try:
            work()
        finally:
            with contextlib.suppress(OSError):
                kill_marked(range(self._mark, self._mark + 1))
            os.killpg(0, signal.SIGKILL)


def _survive(*_: object) -> None:
    """A signal handler that does nothing. Unlike SIG_IGN, it does not pass to the programs that the target runs."""


def _keep_forks_ordinary(pipes: list[int], nowhere: int) -> None:
    """A forked child must not hold the pipes open, and must die of SIGTERM, as `Pool.terminate` expects."""

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SURVIVED_SIGNALS)

    def in_child() -> None:
        while pipes:
            os.dup2(nowhere, pipes.pop(), inheritable=False)
        for number in SURVIVED_SIGNALS:
            if signal.getsignal(number) is _survive:
                signal.signal(number, signal.SIG_DFL)
        unblock()

    # Blocked meanwhile, or a signal that is sent at once would still meet the handler.
    block = functools.partial(signal.pthread_sigmask, signal.SIG_BLOCK, SURVIVED_SIGNALS)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=in_child)


def main() -> None:
    for number in SURVIVED_SIGNALS:
        signal.signal(number, _survive)
    # The pipes move aside, so that what the target prints or reads cannot corrupt them.
    incoming = os.fdopen(os.dup(0), "rb")
    outgoing = os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    _keep_forks_ordinary([incoming.fileno(), outgoing.fileno()], nowhere)
    garbage_collection.owns_process = True
    Worker(incoming, outgoing, take_mark()).serve()


if __name__ == "__main__":
    main()
