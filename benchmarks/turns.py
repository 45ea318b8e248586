"""Jobs that take turns on the machine, a moment at a time, so that a drift in its speed hits all alike."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from typing import Any

import psutil


class Contender:
    """A job in a process of its own. The process and its children run only in their turns of `seconds`."""

    def __init__(self, job: Callable[[], Any], seconds: float | None) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._pool.submit(os.getpid).result()
        self._seconds = seconds
        self._turns: list[tuple[float, float]] = []
        self.is_done = False
        self.send(signal.SIGSTOP)
        self.outcome = self._pool.submit(job)

    def clock(self, moment: float) -> float:
        """The seconds that it had run by then."""
        return sum(min(end, moment) - start for start, end in self._turns if start < moment)

    def send(self, number: signal.Signals) -> None:
        for process in [psutil.Process(self._pid), *psutil.Process(self._pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def take_turn(self) -> None:
        started = time.time()
        self.send(signal.SIGCONT)
        self.is_done = bool(wait([self.outcome], self._seconds).done)
        if self.is_done:
            self._pool.shutdown()
        else:
            self.send(signal.SIGSTOP)
        self._turns.append((started, time.time()))


def run(contenders: list[Contender]) -> None:
    try:
        while waiting := [contender for contender in contenders if not contender.is_done]:
            for contender in waiting:
                contender.take_turn()
    finally:
        for contender in contenders:
            if not contender.is_done:
                contender.send(signal.SIGKILL)  # a stopped one would not notice an interrupt
