"""The caller's thread does all tensor work, and the event loop gets a thread of its own.

A second thread that used torch would start a second OpenMP pool, and on a CPU the two slow each other down.
It also lets a run start where an event loop is running already, as in a notebook.
"""

import asyncio
import contextlib
import functools
import queue
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Executor, Future
from typing import Any

from skerry.errors import Interrupted
from skerry.workers.stop_signal import StopSignal

ECHO_SECONDS = 0.1  # wrappers such as `timeout` and `uv run` pass on a Ctrl-C that the run has also got


class DeviceThread(Executor):
    """An executor whose jobs are done by the thread that calls `run`."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()

    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, functools.partial(fn, *args, **kwargs)))
        return future

    def run[T](self, main: Coroutine[Any, Any, T], stop_signal: StopSignal) -> T:
        """Run `main` on a new event loop, and do the jobs that it submits until it ends."""
        outcome: Future[T] = Future()
        outcome.add_done_callback(lambda _: self._jobs.put(None))

        async def report() -> None:
            # From inside the loop: closing it waits for users' threads, which may never return.
            try:
                outcome.set_result(await main)
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=asyncio.run, args=(report(),), name="skerry-loop", daemon=True).start()
        with _signals_stop_run(stop_signal):
            while self._do_next():
                pass
        return outcome.result()

    def _do_next(self) -> bool:
        """Do the next job, if one comes soon. False once the event loop has ended."""
        try:
            # A signal that lands on another thread is handled only when this one wakes.
            job = self._jobs.get(timeout=0.2)
        except queue.Empty:
            return True
        if job is None:
            return False
        future, work = job
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
                if not isinstance(error, Exception):
                    raise
        return True


@contextlib.contextmanager
def _signals_stop_run(stop_signal: StopSignal) -> Iterator[None]:
    """The first Ctrl-C, SIGTERM or SIGHUP asks the run to save and stop. A second Ctrl-C stops it at once."""
    first_press: float | None = None

    def handle(number: int, _: object) -> None:
        nonlocal first_press
        if number == signal.SIGINT:
            first_press = first_press or time.monotonic()
            if time.monotonic() > first_press + ECHO_SECONDS:
                raise KeyboardInterrupt
        stop_signal.set(Interrupted(number))

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # under nohup the run goes on
        numbers.append(signal.SIGHUP)
    on_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in numbers if on_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
