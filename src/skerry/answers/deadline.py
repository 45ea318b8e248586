"""Algebra under a time limit, from any thread.

Only a signal stops SymPy in the middle of a huge power, and only the main thread gets signals. So other threads hand
their expressions to a child process, which runs this module and ends when its parent does.
"""

import atexit
import json
import math
import os
import subprocess
import sys
import threading
import time
from fractions import Fraction

SECONDS = 5  # for all the algebra on one reply


class Budget:
    """The time that is left for one reply. Expressions that it does not suffice for count as different."""

    def __init__(self) -> None:
        self._seconds = float(SECONDS)

    def same_expression(self, gold: str, given: str, tolerance: Fraction) -> bool:
        if self._seconds <= 0:
            return False
        compare = _compare if threading.current_thread() is threading.main_thread() else child.compare
        is_same, spent = compare(gold, given, str(tolerance), math.ceil(self._seconds))
        self._seconds -= spent
        return is_same


def _compare(gold: str, given: str, tolerance: str, seconds: int) -> tuple[bool, float]:
    """The result, and the seconds that it took."""
    # These are slow to import, and plain numbers do without them.
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    from skerry.answers.algebra import same_expression

    start = time.monotonic()
    try:
        return timeout(seconds)(same_expression)(gold, given, Fraction(tolerance)), time.monotonic() - start
    except TimeoutException:
        return False, seconds


class _Child:
    """The process that compares for other threads, one at a time. It starts at the first call."""

    _process: subprocess.Popen[str] | None

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self.stop)

    def compare(self, gold: str, given: str, tolerance: str, seconds: int) -> tuple[bool, float]:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._process = _start()
            assert self._process.stdout is not None
            print(json.dumps([gold, given, tolerance, seconds]), file=self._process.stdin, flush=True)
            reply = self._process.stdout.readline()
        if not reply:
            raise RuntimeError("The process that compares mathematical expressions has died.")
        is_same, spent = json.loads(reply)
        return is_same, spent

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._process = None

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()


def _start() -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,  # Ctrl-C is for the parent
    )


def _serve() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # what a library prints must not pass for a reply
    for request in sys.stdin:
        print(json.dumps(_compare(*json.loads(request))), file=replies, flush=True)


child = _Child()

if __name__ == "__main__":
    _serve()
