"""A worker process on this machine, and the care that nothing it starts outlives it."""

import asyncio
import contextlib
import functools
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable
from typing import Any, Protocol

from skerry.workers import descendants, open_files

SECRETS = ("SKERRY_TOKEN", "SKERRY_ENGINE_KEY")
EXIT_SECONDS = 5  # a process that is stuck in a driver may not die even of SIGKILL
LAST_REPLIES_SECONDS = 1


class WorkerDied(Exception):
    """A worker process has ended. `was_lost` if its machine or its cluster is to blame, and not what ran in it."""

    def __init__(self, cause: str, was_lost: bool = False) -> None:
        super().__init__(cause)
        self.was_lost = was_lost


class Process(Protocol):
    """A worker, by its two streams."""

    replies: asyncio.StreamReader

    def send(self, pieces: Iterable[bytes]) -> None: ...

    def kill(self) -> None: ...

    async def ending(self) -> WorkerDied: ...


class LocalProcess(asyncio.SubprocessProtocol):
    """A child that runs `skerry.workers.worker`. When it ends, for any reason, its descendants are killed."""

    def __init__(self, mark: int) -> None:
        self.replies = asyncio.StreamReader()
        self._mark = mark
        self._has_exited = asyncio.Event()

    @classmethod
    async def start(cls) -> LocalProcess:
        open_files.raise_limit()
        process = cls(_JANITOR.admit())
        try:
            await asyncio.get_running_loop().subprocess_exec(
                lambda: process,
                *_command("skerry.workers.worker"),
                stderr=_output_pipe(),
                env=_environment() | {descendants.MARK_VARIABLE: str(process._mark)},
                start_new_session=True,  # Ctrl-C is for the parent, which then ends its children
            )
        except BaseException:
            await _JANITOR.release(process._mark)
            raise
        return process

    def send(self, pieces: Iterable[bytes]) -> None:
        if not self._requests.is_closing():
            self._requests.writelines(pieces)

    def kill(self) -> None:
        if not self._has_exited.is_set():
            self._kill_group()
        self._close_pipes()

    async def ending(self) -> WorkerDied:
        """Wait for the end of a process that was killed, and say what ended it."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_exited.wait(), EXIT_SECONDS)
        code = self._transport.get_returncode()
        self._transport.close()
        await _JANITOR.release(self._mark)
        if code is not None and code >= 0:
            return WorkerDied(f"its process exited with code {code}")
        names = {-number: number.name for number in signal.Signals}
        return WorkerDied(f"its process was killed by {names.get(code or -signal.SIGKILL, 'a signal')}")

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.SubprocessTransport = transport
        self._requests: asyncio.WriteTransport = transport.get_pipe_transport(0)
        self._replying: asyncio.ReadTransport = transport.get_pipe_transport(1)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.replies.feed_data(data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.replies.feed_eof()

    def process_exited(self) -> None:
        self._has_exited.set()
        # A descendant that cannot be killed may hold the pipes open.
        asyncio.get_running_loop().call_later(LAST_REPLIES_SECONDS, self._close_pipes)
        self._kill_group()
        with contextlib.suppress(OSError):  # with no file to spare, this is left to the janitor
            descendants.kill_marked(range(self._mark, self._mark + 1))

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._transport.get_pid(), signal.SIGKILL)

    def _close_pipes(self) -> None:
        self._replying.close()
        if not self._requests.is_closing():
            self._requests.abort()


class _Janitor:
    """A small process that lives while this one has workers, and kills them and theirs if this one dies.

    A worker does so itself where it can, but it may be frozen, or be in code that never releases the GIL.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._line: socket.socket | None = None
        self._marks: set[int] = set()
        self._last_mark = 0
        os.register_at_fork(after_in_child=self._leave_to_parent)

    def admit(self) -> int:
        """The mark for a new worker."""
        with self._lock:
            if self._line is None:
                self._line = self._start()
            self._last_mark += 1
            self._marks.add(self._last_mark)
            return self._last_mark

    async def release(self, mark: int) -> None:
        """Note that a worker has ended. After the last, wait for the janitor to end too."""
        with self._lock:
            self._marks.discard(mark)
            if self._marks or self._line is None:
                return
            line = self._line
            self._line = None
        with line, contextlib.suppress(OSError):
            line.shutdown(socket.SHUT_WR)
            line.setblocking(False)
            await asyncio.wait_for(asyncio.get_running_loop().sock_recv(line, 1), EXIT_SECONDS)

    def _start(self) -> socket.socket:
        """Start the janitor, which takes the end of the returned socket for the end of this process."""
        self._last_mark = (2**37 + secrets.randbits(37)) << 24  # far from those of any other run
        command = [*_command("skerry.workers.descendants"), str(self._last_mark), str(self._last_mark + 2**24)]
        ours, theirs = socket.socketpair()
        with ours, theirs:
            nowhere = subprocess.DEVNULL
            subprocess.call(
                command,
                stdin=theirs.fileno(),
                stdout=nowhere,
                stderr=nowhere,
                env=_environment(),
                start_new_session=True,
            )
            return ours.dup()

    def _leave_to_parent(self) -> None:
        if self._line is not None:
            self._line.close()
        self._lock = threading.Lock()
        self._line = None
        self._marks.clear()


_JANITOR = _Janitor()


@functools.cache
def _output_pipe() -> int:
    """Where workers print. A thread copies it to stderr, so that a closed terminal fails none of their writes."""
    source, sink = os.pipe()

    def copy() -> None:
        while output := os.read(source, 2**16):
            with contextlib.suppress(OSError):
                # If the run began without a stderr, that number may belong to one of its files by now.
                while output and sys.__stderr__ is not None:
                    output = output[os.write(2, output) :]

    threading.Thread(target=copy, name="skerry-worker-output", daemon=True).start()
    return sink


os.register_at_fork(after_in_child=_output_pipe.cache_clear)


def _command(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", module]


def _environment() -> dict[str, str]:
    # Without Skerry's secrets, since agents run what the model writes.
    variables = {name: value for name, value in os.environ.items() if name not in SECRETS}
    return variables | {"PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)}
