"""A trainer on several ranks, called as one. The first rank passes each call on to the others.

No rank is the run's own process, which so stays free to notice one that dies or hangs, and to end the rest.
"""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack
from typing import Any

import cloudpickle

from skerry.config import TrainerConfig
from skerry.errors import RunError, SkerryError
from skerry.workers import streams
from skerry.workers.rpc import ProcessClient, RpcClient, WorkerDied
from skerry.workers.stop_signal import StopSignal

PULSE_SECONDS = 5
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def torchrun_ranks() -> int:
    """How many ranks torchrun has started. 0 without it."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 0


def ranks_here(config: TrainerConfig) -> int:
    return int(os.environ["LOCAL_WORLD_SIZE"]) if torchrun_ranks() else config.processes


def is_sharded(config: TrainerConfig) -> bool:
    return config.offload or (torchrun_ranks() or config.processes) > 1


def is_follower() -> bool:
    return bool(torchrun_ranks()) and os.environ["RANK"] != "0"


def follow(config: TrainerConfig) -> None:
    """Be one of torchrun's later ranks until the first has finished."""
    # The first rank decides when to stop, and needs this one to save.
    before = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS}
    try:
        with contextlib.redirect_stdout(streams.forgiving(1)), contextlib.redirect_stderr(streams.forgiving(2)):
            Rank(config.timeout).follow()
    except RuntimeError as error:
        raise RunError(f"Rank {os.environ['RANK']} failed: {error}") from error
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def dismiss(config: TrainerConfig) -> None:
    """Tell torchrun's other ranks that there is nothing to do."""
    if torchrun_ranks() > 1:
        Rank(config.timeout).lead("close")


class _GaveUp(SkerryError):
    """All ranks left a step together, with their weights unchanged."""


class Rank:
    """One rank."""

    def __init__(self, seconds: float, rendezvous: tuple[str, int, int] | None = None, threads: int = 0) -> None:
        import torch

        from skerry.training.distributed.ranks import Peers

        if rendezvous:  # all are on this machine, so nothing need listen beyond it
            for library in ("GLOO", "NCCL"):
                os.environ.setdefault(f"{library}_SOCKET_IFNAME", socket.if_indextoname(1))
            torch.set_num_threads(threads)
        self._ranks = Peers(seconds, rendezvous)
        self._trainer: Any = None

    def lead(self, method: str, *args: Any) -> Any:
        return self._do(*self._ranks.broadcast((method, args)))

    def lead_step(self, args: tuple[Any, ...], should_stop: Callable[[], Future[bool]]) -> Any:
        self._ranks.broadcast(("step", args))
        return self._do("step", args, lambda: should_stop().result())

    def follow(self) -> None:
        method = None
        while method != "close":
            method, args = self._ranks.broadcast(None)
            with contextlib.suppress(_GaveUp):
                self._do(method, args)

    def _do(self, method: str, args: tuple[Any, ...], should_stop: Callable[[], bool] = bool) -> Any:
        def check() -> None:
            if self._ranks.broadcast(should_stop()):
                raise _GaveUp

        result = None
        if method == "close":
            return self._ranks.close()
        if method == "build":
            factory, device, args = cloudpickle.loads(args[0])
            self._ranks.take_devices(device)
            self._trainer = factory(*args, self._ranks)
        elif method != "pulse":
            result = getattr(self._trainer, method)(*args, *[check] * (method == "step"))
        self._ranks.gather(None)  # a call has succeeded only when it has on every rank
        return result


class RankGroup(RpcClient[Any]):
    """A `RpcClient` for the trainer."""

    in_process = False

    def __init__(self, stop_signal: StopSignal) -> None:
        self._stop_signal = stop_signal
        self._members: list[ProcessClient[Any]] = []
        self._following: list[asyncio.Task[Any]] = []
        self._failure: SkerryError | None = None

    @classmethod
    async def start(
        cls,
        stack: AsyncExitStack,
        stop_signal: StopSignal,
        config: TrainerConfig,
        threads: int,
        device: str,
        *trainer: Any,
    ) -> "RankGroup":
        """`trainer` is a factory and its arguments, which each rank completes with its `Ranks`."""
        team, count = cls(stop_signal), config.processes
        meeting = tempfile.mkdtemp(prefix="skerry-")
        stack.callback(shutil.rmtree, meeting)
        stack.push_async_callback(team.close)
        places = [None] if torchrun_ranks() else [(f"file://{meeting}/store", index, count) for index in range(count)]
        # Empty at first, so that a rank that dies as it starts does not leave the others waiting.
        team._members += await asyncio.gather(*(ProcessClient.start(_Seat) for _ in places))
        seats = [(config.timeout, place, max(1, threads // count)) for place in places]
        for member, seat in zip(team._members[1:], seats[1:], strict=True):
            team._following.append(asyncio.create_task(member.call_by_name("follow", seat)))
        await team._ask("join", seats[0])
        await team.call_by_name("build", cloudpickle.dumps((trainer[0], device, trainer[1:])))
        stack.callback(asyncio.create_task(team._watch()).cancel)
        return team

    @property
    def alive(self) -> bool:  # type: ignore[override]
        return self._failure is None

    async def _invoke(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], callback: Any) -> Any:
        if method != "step":
            return await self._ask("lead", method, *args)

        async def should_stop() -> bool:
            return self._stop_signal.reason is not None

        try:
            return await self._ask("lead_step", args[:-1], callback=should_stop)
        except _GaveUp:
            args[-1]()
            raise

    async def close(self) -> None:
        if self._members and self.alive and torchrun_ranks():
            with contextlib.suppress(SkerryError, TimeoutError):
                await asyncio.wait_for(self.call_by_name("close"), PULSE_SECONDS)
        await self._end(RunError("The trainer is closed."))

    async def _ask(self, *request: Any, callback: Any = None) -> Any:
        if self._failure:
            raise self._failure
        # It is never cancelled, since that would leave the other ranks in the middle of a call.
        answer = asyncio.create_task(self._members[0].call_by_name(*request, callback=callback))
        answer.add_done_callback(lambda _: answer.cancelled() or answer.exception())
        await asyncio.wait([answer, *self._following], return_when=asyncio.FIRST_COMPLETED)
        if answer.done() and isinstance(answer.exception(), _GaveUp | None):
            return answer.result()
        # When one rank fails, its peers' collectives do too, and may be heard of first.
        await asyncio.wait([answer, *self._following], timeout=1)
        errors = [(rank, call.exception()) for rank, call in enumerate([answer, *self._following]) if call.done()]
        rank, cause = min(errors, key=lambda found: (not isinstance(found[1], WorkerDied), "gloo" in str(found[1])))
        raise await self._end(cause if isinstance(cause, SkerryError) else RunError(_explain(rank, cause)))

    async def _end(self, cause: SkerryError) -> SkerryError:
        self._failure = self._failure or cause
        await asyncio.gather(*(member.close() for member in self._members))
        await asyncio.gather(*self._following, return_exceptions=True)
        return self._failure

    async def _watch(self) -> None:
        """It finds a rank that died during rollouts, and keeps the others' wait for a call within its deadline."""
        try:
            while True:
                await asyncio.sleep(PULSE_SECONDS)
                await self.call_by_name("pulse")
        except SkerryError as error:
            self._stop_signal.set(error)


class _Seat:
    """A process that is to be a rank."""

    def __init__(self) -> None:
        # A signal may go to every process of a job, and a terminal may close. The run then needs its ranks to save.
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: None)
        sys.stdout = sys.stderr = streams.forgiving(2)

    def join(self, seat: tuple[Any, ...]) -> None:
        member = Rank(*seat)
        self.lead, self.lead_step, self._follow = member.lead, member.lead_step, member.follow

    def follow(self, seat: tuple[Any, ...]) -> None:
        self.join(seat)
        self._follow()


def _explain(rank: int, cause: BaseException | None) -> str:
    if torchrun_ranks() and "gloo" in str(cause):
        return f"Another rank has failed or cannot be reached: {str(cause).strip().splitlines()[-1]}"
    hint = ". If memory ran out, lower trainer.micro_batch_tokens." if str(cause).endswith("SIGKILL") else ""
    return f"The trainer's rank {rank} failed: {cause}{hint}"
