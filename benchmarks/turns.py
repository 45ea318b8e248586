"""Jobs that take turns on the machine, a moment at a time, so that a drift in its speed hits all alike."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from typing import Any


class Contender:
    """`job` runs in a process of its own, which is stopped except in its turns of `seconds`."""

    def __init__(self, job: Callable[[], Any], seconds: float | None) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid, self._seconds = self._pool.submit(os.getpid).result(), seconds
        self._turns: list[tuple[float, float]] = []
        self.is_done = False
        os.kill(self._pid, signal.SIGSTOP)
        self.outcome = self._pool.submit(job)

    def clock(self, moment: float) -> float:
        """The seconds that it had run by then."""
        return sum(min(end, moment) - start for start, end in self._turns if start < moment)

    def take_turn(self) -> None:
        started = time.time()
        os.kill(self._pid, signal.SIGCONT)
        self.is_done = bool(wait([self.outcome], self._seconds).done)
        if self.is_done:
            self._pool.shutdown()
        else:
            os.kill(self._pid, signal.SIGSTOP)
        self._turns.append((started, time.time()))


def run(contenders: list[Contender]) -> None:
    try:
        while waiting := [contender for contender in contenders if not contender.is_done]:
            for contender in waiting:
                contender.take_turn()
    finally:
        for process in multiprocessing.active_children():
            process.kill()  # a stopped one would not notice an interrupt
