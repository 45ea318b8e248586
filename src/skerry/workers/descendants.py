"""Finds and kills all that a worker has started, even what left its process group or lost its parent.

Each worker has a number, its mark, which its descendants inherit. On Linux the mark is the soft value of a resource
limit that the kernel no longer enforces, so it survives `setsid`, a double fork and an emptied environment.
Elsewhere it is an environment variable.

Run as a program, this is the janitor: it waits for a run's process to go, and kills what its workers left.
"""

import contextlib
import functools
import os
import resource
import signal
import sys
from collections.abc import Iterator

MARK_VARIABLE = "SKERRY_WORKER"
RLIMIT_LOCKS = 10
# A cluster or a closing terminal sends these to every process of a job, while the run still has to save.
SURVIVED_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


def take_mark() -> int:
    """Give this process the mark that its parent chose, and return it."""
    mark = int(os.environ[MARK_VARIABLE])
    if _marks_by_limit():
        resource.setrlimit(RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))
    return mark


def kill_marked(marks: range) -> None:
    """Kill every other process that has one of these marks."""
    seen = {os.getpid()}
    # Until no new one appears, since a process may fork between being found and being killed.
    while found := {pid for pid, mark in _marks() if mark in marks} - seen:
        seen |= found
        for pid in found:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)


def _marks() -> Iterator[tuple[int, int]]:
    """The processes that this user can inspect, each with its mark."""
    if _marks_by_limit():
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                yield pid, resource.prlimit(pid, RLIMIT_LOCKS)[0]
        return
    import psutil

    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError, KeyError, ValueError):
            yield pid, int(psutil.Process(pid).environ()[MARK_VARIABLE])


@functools.cache
def _marks_by_limit() -> bool:
    if sys.platform != "linux":
        return False
    try:
        soft, hard = resource.getrlimit(RLIMIT_LOCKS)
        resource.setrlimit(RLIMIT_LOCKS, (soft, hard))
    except OSError, ValueError:  # some sandboxes do not have this limit
        return False
    return hard == resource.RLIM_INFINITY


def _be_janitor(marks: range) -> None:
    for number in SURVIVED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if os.fork() == 0:  # not the run's child, so that what kills the run's children spares it
        with contextlib.suppress(OSError):
            os.read(0, 1)
        kill_marked(marks)
    os._exit(0)


if __name__ == "__main__":
    _be_janitor(range(*map(int, sys.argv[1:])))
