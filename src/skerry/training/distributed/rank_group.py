"""The transport to a trainer on several ranks.

No rank is the run's own process, which so stays free to notice one that dies or hangs, and to end the rest.
The run talks to the first rank alone, since under torchrun it has no way to the others.
"""

import asyncio
import contextlib
import shutil
import tempfile
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Executor
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

import cloudpickle

from skerry.config import TrainerConfig
from skerry.errors import RunError, SkerryError
from skerry.training.distributed import launch
from skerry.training.distributed.rank import Rank, RankProcess, Rendezvous, Stopped
from skerry.training.transport import Call, TrainerFactory
from skerry.workers.local_process import WorkerDied
from skerry.workers.rpc import ProcessClient
from skerry.workers.stop_signal import StopSignal

if TYPE_CHECKING:
    from skerry.training.trainer import Trainer

PING_SECONDS = 5


def message_for(call: Call[Trainer, Any]) -> bytes:
    """The bytes that a rank is sent for a call of its trainer."""
    return cloudpickle.dumps(Call(Rank.call_trainer, call))


class RankGroup:
    """The ranks' processes, as a `Transport`. If one rank fails, all are ended, and every later call says why."""

    in_process = False

    def __init__(self, count: int, executor: Executor, stop_signal: StopSignal) -> None:
        self._count = count
        self._executor = executor
        self._stop_signal = stop_signal
        self._processes: list[ProcessClient[RankProcess]] = []
        self._followers: list[asyncio.Task[None]] = []  # each ends only if its rank fails
        self._failure: SkerryError | None = None

    @classmethod
    async def start(
        cls, config: TrainerConfig, threads: int, stack: AsyncExitStack, executor: Executor, stop_signal: StopSignal
    ) -> RankGroup:
        """Start the ranks, which share `threads` and end with `stack`. They have no trainer until `build`."""
        group = cls(launch.rank_count(config), executor, stop_signal)
        folder = tempfile.mkdtemp(prefix="skerry-")
        stack.callback(shutil.rmtree, folder)
        stack.push_async_callback(group.close)

        places: Sequence[Rendezvous | None] = [None]
        if not launch.torchrun_ranks():
            count = config.processes
            threads_each = max(1, threads // count)
            places = [Rendezvous(f"file://{folder}/store", index, count, threads_each) for index in range(count)]

        # They join only once all have started, so that one that dies as it starts does not leave the others waiting.
        group._processes += await asyncio.gather(*(ProcessClient.start(RankProcess) for _ in places))
        for process, place in zip(group._processes[1:], places[1:], strict=True):
            group._followers.append(asyncio.create_task(process.call(RankProcess.follow, config.timeout, place)))
        await group._ask_first(lambda first: first.call(RankProcess.join, config.timeout, places[0]))

        stack.callback(asyncio.create_task(group._watch()).cancel)
        return group

    async def build(self, factory: TrainerFactory, first_device: str) -> None:
        """Build a trainer on each rank."""
        await self._send_to_all(cloudpickle.dumps(Call(Rank.build, factory, first_device)))

    async def scatter[Result](self, calls: Sequence[Call[Trainer, Result]]) -> list[Result]:
        # Not on the event loop, which serves rollouts meanwhile.
        pickling = self._executor.submit(lambda: [message_for(call) for call in calls])
        return await self._send(await asyncio.wrap_future(pickling))

    async def broadcast[Result](self, call: Call[Trainer, Result]) -> Result:
        results: list[Result] = await self._send_to_all(message_for(call))
        return results[0]

    async def ping(self) -> None:
        await self._send_to_all(cloudpickle.dumps(Call(Rank.ping)))

    async def close(self) -> None:
        """End the ranks. Those of torchrun are not the run's children, so they must be told."""
        if self._processes and not self._failure and launch.torchrun_ranks():
            with contextlib.suppress(SkerryError, TimeoutError):
                await asyncio.wait_for(self._ask_first(lambda first: first.call(RankProcess.dismiss)), PING_SECONDS)
        await self._end(RunError("The trainer is closed."))

    async def _send_to_all(self, message: bytes) -> list[Any]:
        return await self._send([message] * self._count)

    async def _send(self, messages: list[bytes]) -> list[Any]:
        """Give each rank its message, and return each rank's result."""

        async def should_stop() -> bool:
            return self._stop_signal.reason is not None

        try:
            return await self._ask_first(
                lambda first: first.call_with_callback(RankProcess.lead, messages, callback=should_stop)
            )
        except Stopped:
            self._stop_signal.check()
            raise

    async def _ask_first[Result](
        self, ask: Callable[[ProcessClient[RankProcess]], Coroutine[Any, Any, Result]]
    ) -> Result:
        """Make a call to the first rank's process, and watch the other ranks while it runs."""
        if self._failure:
            raise self._failure

        # It is never cancelled, since that would leave the other ranks in the middle of a call.
        answer = asyncio.create_task(ask(self._processes[0]))
        answer.add_done_callback(_mark_as_seen)
        calls: list[asyncio.Task[Any]] = [answer, *self._followers]
        await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        if answer.done() and isinstance(answer.exception(), Stopped | None):
            return answer.result()

        # When one rank fails, its peers' collectives do too, and may be heard of first.
        await asyncio.wait(calls, timeout=1)
        errors = {rank: call.exception() for rank, call in enumerate(calls) if call.done()}
        rank = min(errors, key=lambda rank: _distance_from_cause(errors[rank]))
        raise await self._end(_explain(rank, errors[rank]))

    async def _end(self, cause: SkerryError) -> SkerryError:
        """End every rank. Returns the first cause that was given."""
        self._failure = self._failure or cause
        await asyncio.gather(*(process.close() for process in self._processes))
        await asyncio.gather(*self._followers, return_exceptions=True)
        return self._failure

    async def _watch(self) -> None:
        """Find a rank that dies during rollouts, and keep the others' wait for a call within its deadline."""
        try:
            while True:
                await asyncio.sleep(PING_SECONDS)
                await self.ping()
        except SkerryError as error:
            self._stop_signal.set(error)


def _mark_as_seen(task: asyncio.Task[Any]) -> None:
    """Keep asyncio from logging the error of a call whose caller was cancelled."""
    if not task.cancelled():
        task.exception()


def _distance_from_cause(error: BaseException | None) -> int:
    """A process that died is the likeliest cause, and a collective that failed the least likely."""
    if isinstance(error, WorkerDied):
        return 0
    return 2 if "gloo" in str(error) else 1


def _explain(rank: int, cause: BaseException | None) -> SkerryError:
    if isinstance(cause, SkerryError):
        return cause
    if launch.torchrun_ranks() and "gloo" in str(cause):
        return RunError(f"Another rank has failed or cannot be reached: {str(cause).strip().splitlines()[-1]}")
    hint = ". If memory ran out, lower trainer.micro_batch_tokens." if str(cause).endswith("SIGKILL") else ""
    return RunError(f"The trainer's rank {rank} failed: {cause}{hint}")
