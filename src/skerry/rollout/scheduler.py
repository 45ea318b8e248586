"""The one scheduler: keeps groups running, settles each as it ends, and hands the oldest to the trainer.

A group that starts under version v must be trained by step v + max_staleness + 1, its last step. The scheduler
keeps it true that every open group has a place in some step up to its last, by pacing starts and by waiting.
"""

import asyncio
import contextlib
import itertools
import math
import statistics
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from skerry.config import RolloutConfig
from skerry.records import Group, Task
from skerry.rollout.ledger import Ledger
from skerry.rollout.triage import Triage
from skerry.workers.stop_signal import StopSignal


@dataclass(frozen=True)
class Plan:
    """The tasks by position, and where the run ends: after some steps, or after some positions.

    An island's has no end and no positions of its own: it waits for those that are leased to it.
    """

    task_at: Callable[[int], Task]
    steps: int | None = None
    positions: int | None = None
    is_leased: bool = False


class Scheduler:
    """The source of a run's batches. `play` fills in a group's episodes, and `ledger` records what becomes of it."""

    def __init__(
        self,
        config: RolloutConfig,
        plan: Plan,
        play: Callable[[Group], Awaitable[None]],
        ledger: Ledger,
        stop_signal: StopSignal,
        cleanup_seconds: float,
    ) -> None:
        self._config, self._plan, self._play, self._ledger, self._stop_signal = config, plan, play, ledger, stop_signal
        self._triage = Triage(config, ledger.notice)
        self._version, self._cleanup_seconds = ledger.step, cleanup_seconds
        self._running: dict[str, asyncio.Task[None]] = {}
        self._cancelled: set[asyncio.Task[None]] = set()
        self._durations: deque[float] = deque(maxlen=256)
        self._changed = asyncio.Event()
        self._is_sampling = False
        self._is_whole_run = ledger.step == 0
        self.stale_drops = 0  # for the batch that was taken last

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    async def next_batch(self) -> list[Group]:
        """Start what the engine's version allows, and wait for the next step's groups. Empty when the run is over."""
        self._version, self.stale_drops = self._ledger.step, 0
        if self._plan.steps is not None and self._version >= self._plan.steps:
            return self._end()
        self._is_sampling = True
        self._fill()
        batch = await self._stop_signal.guard(self._wait_for_batch())
        if not batch:
            return self._end()
        # A resume starts a lost group after its finished peers, and that must not change how the batch is cut.
        return sorted(batch, key=lambda group: group.task.position)

    def refill(self) -> None:
        """More tasks have been leased."""
        if self._is_sampling:
            self._fill()

    def abandon(self) -> None:
        """Drop every open group, and start none until the next batch is asked for."""
        self._is_sampling = False
        for group in list(self._running):
            self._cancel(group)
        self._ledger.abandon()

    async def close(self) -> None:
        self._is_sampling = False
        for group in list(self._running):
            self._cancel(group)
        if self._cancelled:
            await asyncio.wait(self._cancelled, timeout=self._cleanup_seconds)

    def _end(self) -> list[Group]:
        """The empty batch that ends a run. Raises if the run had nothing to learn from."""
        if not self._version:
            raise self._triage.starved("Nothing was trained")
        if self._is_whole_run:
            self._triage.check_ending()
        return []

    def _fill(self) -> None:
        horizon = min(self._version + self._config.max_staleness + 1, self._plan.steps or math.inf)
        while len(self._ledger.open) < (horizon - self._ledger.step) * self._config.groups_per_step:
            if self._stop_signal.reason or not (drawn := self._ledger.draws.draw(self._plan.positions)):
                return
            group = self._ledger.start(self._plan.task_at(drawn[0]), drawn[1], self._version, self._config.group_size)
            self._triage.started(group.id)
            self._running[group.id] = asyncio.create_task(self._run(group))

    async def _run(self, group: Group) -> None:
        clock = asyncio.get_running_loop().time
        started = clock()
        try:
            await self._play(group)
            if self._running.pop(group.id, None) is None:
                return  # it was cancelled, and would not hear of it
            self._ledger.settle(group)
            if verdict := self._triage.verdict(group):
                self._ledger.drop(group, verdict)
            else:
                self._durations.append(clock() - started)
            self._triage.settled(group, verdict, len(self._ledger.settled) >= self._config.groups_per_step)
            self._fill()
            self._changed.set()
        except Exception as error:
            self._stop_signal.set(error)

    async def _wait_for_batch(self) -> list[Group]:
        ledger, clock = self._ledger, asyncio.get_running_loop().time
        give_up_at: float | None = None
        while True:
            self._changed.clear()
            wake_at = None
            # Fewer than a batch are open only when the tasks have run out.
            size = self._config.groups_per_step
            size = size if self._plan.is_leased else min(size, len(ledger.open))
            if len(ledger.settled) >= size:
                batch = list(itertools.islice((g for g in ledger.open.values() if g.id in ledger.settled), size))
                stale = self._crowded_out(batch)
                if stale and give_up_at is None:
                    give_up_at = clock() + self._config.patience * statistics.median(self._durations or [0])
                if stale == [] or (stale and give_up_at is not None and clock() >= give_up_at):
                    self._drop_stale(stale)
                    return batch
                wake_at = give_up_at if stale else None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(wake_at):
                    await self._changed.wait()

    def _crowded_out(self, batch: list[Group]) -> list[Group] | None:
        """The running groups that would lose their place if `batch` went now. None if one of them is protected."""
        taken, step = {group.id for group in batch}, self._version + 1
        waiting = (group for group in self._ledger.open.values() if group.id not in taken)
        stale: list[Group] = []
        unprotected: deque[Group] = deque()
        kept = 0
        for version, peers in itertools.groupby(waiting, lambda group: group.version):
            for group in peers:
                kept += 1
                if group.id in self._running and not group.attempt:
                    unprotected.append(group)
            while kept > (version + self._config.max_staleness + 1 - step) * self._config.groups_per_step:
                if not unprotected:
                    return None
                stale.append(unprotected.popleft())
                kept -= 1
        return stale

    def _drop_stale(self, groups: list[Group]) -> None:
        for group in groups:
            self._cancel(group.id)
            self._ledger.drop(group, "stale")
        self.stale_drops = len(groups)
        self._fill()

    def _cancel(self, group: str) -> None:
        task = self._running.pop(group)
        task.cancel()
        self._triage.cancelled(group)
        self._cancelled.add(task)
        task.add_done_callback(self._cancelled.discard)
