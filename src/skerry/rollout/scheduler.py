"""The scheduler: it keeps groups of episodes running, and hands the oldest finished ones to the trainer.

A group that starts under version v of the policy must be trained by step v + max_staleness + 1. The scheduler keeps a
place for every open group in some step up to that one. It does so by starting no more groups than those steps hold,
and by waiting for a slow group before it lets newer ones go first. With max_staleness = 0 this is synchronous training.
"""

import asyncio
import contextlib
import itertools
import statistics
from collections import deque

from skerry.config import RolloutConfig
from skerry.records import Group
from skerry.rollout.batch_source import BatchSource, Progress
from skerry.rollout.health import HealthMonitor, group_drop_reason
from skerry.rollout.ledger import Ledger
from skerry.rollout.plan import Plan, PlayGroup
from skerry.workers.stop_signal import StopSignal

TIMED_GROUPS = 256  # the latest groups, whose median duration sets how long a slow one is waited for


class Scheduler(BatchSource):
    """The source of batches for RL and SFT.

    `play` fills in a group's episodes, and `ledger` records what becomes of the group. `cleanup_seconds` is how long
    `close` waits for cancelled groups to end. `schedule_steps` is the length of the learning rate's schedule.
    """

    def __init__(
        self,
        config: RolloutConfig,
        plan: Plan,
        play: PlayGroup,
        ledger: Ledger,
        stop_signal: StopSignal,
        cleanup_seconds: float,
        schedule_steps: int = 0,
    ) -> None:
        self._config = config
        self._plan = plan
        self._play = play
        self._ledger = ledger
        self._stop_signal = stop_signal
        self._cleanup_seconds = cleanup_seconds
        self._schedule_steps = schedule_steps

        self._health = HealthMonitor(config, ledger.notice)
        self._version = ledger.step  # of the policy in the engine
        self._began_at_step_0 = ledger.step == 0
        self._is_sampling = False
        self._running: dict[str, asyncio.Task[None]] = {}  # by group id
        self._cancelled: set[asyncio.Task[None]] = set()  # that have not ended yet
        self._durations: deque[float] = deque(maxlen=TIMED_GROUPS)
        self._group_settled = asyncio.Condition()
        self._stale_drops = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    @property
    def stale_drops(self) -> int:
        return self._stale_drops

    def progress(self) -> Progress:
        return Progress(self._ledger.step + 1, self._schedule_steps)

    async def next_batch(self) -> list[Group]:
        """Start the groups that the engine's version allows, and wait for those of the next step."""
        self._version = self._ledger.step
        self._stale_drops = 0
        if self._plan.steps is not None and self._version >= self._plan.steps:
            self._check_ending()
            return []

        self._is_sampling = True
        self._start_groups()
        batch = await self._stop_signal.guard(self._wait_for_batch())
        if not batch:
            self._check_ending()
        # A resume starts a lost group after its finished peers, and that must not change the order in the batch.
        return sorted(batch, key=lambda group: group.task.position)

    def refill(self) -> None:
        """Start more groups, because more tasks have been leased to this island."""
        if self._is_sampling:
            self._start_groups()

    def abandon(self) -> None:
        """Drop every open group, and start none until the next batch is asked for."""
        self._stop_sampling()
        self._ledger.abandon()

    async def close(self) -> None:
        """Cancel the running groups, and give them some time to clean up."""
        self._stop_sampling()
        if self._cancelled:
            await asyncio.wait(self._cancelled, timeout=self._cleanup_seconds)

    def _check_ending(self) -> None:
        """Raise if the run, which has no batch left, had nothing to learn from."""
        if self._version == 0:
            raise self._health.no_batch_error("Nothing was trained")
        if self._began_at_step_0:
            self._health.check_ending()

    def _start_groups(self) -> None:
        """Start groups until every step that may train this version's episodes has a full batch."""
        last_step = self._version + self._config.max_staleness + 1
        if self._plan.steps:
            last_step = min(last_step, self._plan.steps)
        places = (last_step - self._ledger.step) * self._config.groups_per_step

        while len(self._ledger.open) < places and not self._stop_signal.reason:
            drawn = self._ledger.draws.draw(self._plan.positions)
            if drawn is None:
                return
            position, attempt = drawn
            group = self._ledger.start(self._plan.task_at(position), attempt, self._version, self._config.group_size)
            self._health.group_started(group.id)
            self._running[group.id] = asyncio.create_task(self._run_group(group))

    async def _run_group(self, group: Group) -> None:
        """Play a group and settle it, whatever the trainer is doing. An error stops the run."""
        started = _now()
        try:
            await self._play(group)
            if self._running.pop(group.id, None) is None:
                return  # it was cancelled, and the user's code ignored that

            self._settle(group, _now() - started)
            self._start_groups()
            async with self._group_settled:
                self._group_settled.notify_all()
        except Exception as error:
            self._stop_signal.set(error)

    def _settle(self, group: Group, seconds: float) -> None:
        """Record a finished group, and drop it if it cannot be trained."""
        self._ledger.settle(group)
        drop_reason = group_drop_reason(group, self._config)
        if drop_reason:
            self._ledger.drop(group, drop_reason)
        else:
            self._durations.append(seconds)

        is_batch_ready = len(self._ledger.settled) >= self._config.groups_per_step
        self._health.group_settled(group, drop_reason, is_batch_ready)

    async def _wait_for_batch(self) -> list[Group]:
        """Wait until a batch has settled, and until the slow groups that it would make stale end or are given up."""
        give_up_at: float | None = None
        async with self._group_settled:
            while True:
                batch = self._oldest_settled_groups()
                stale = None if batch is None else self._groups_made_stale_by(batch)
                if batch is None or stale is None:
                    await self._group_settled.wait()
                    continue

                if stale:
                    if give_up_at is None:
                        give_up_at = _now() + self._config.patience * statistics.median(self._durations or [0])
                    if _now() < give_up_at:
                        with contextlib.suppress(TimeoutError):
                            async with asyncio.timeout_at(give_up_at):
                                await self._group_settled.wait()
                        continue

                self._drop_stale(stale)
                return batch

    def _oldest_settled_groups(self) -> list[Group] | None:
        """The next batch, or None if too few groups have settled."""
        size = self._config.groups_per_step
        if not self._plan.is_leased:
            # Fewer groups than a batch are open only when the tasks have run out.
            size = min(size, len(self._ledger.open))
        if len(self._ledger.settled) < size:
            return None

        settled = (group for group in self._ledger.open.values() if group.id in self._ledger.settled)
        return list(itertools.islice(settled, size))

    def _groups_made_stale_by(self, batch: list[Group]) -> list[Group] | None:
        """The running groups that would have no step left to be trained in, if `batch` were trained now.

        None if the batch must wait, because a protected group would lose its place. A group is protected if it has
        finished, or if its task has gone stale before: otherwise a task that is always slow would never be trained.
        """
        in_batch = {group.id for group in batch}
        remaining = (group for group in self._ledger.open.values() if group.id not in in_batch)
        batch_step = self._version + 1

        stale: list[Group] = []
        unprotected: deque[Group] = deque()
        kept = 0  # groups of this version and older ones
        for version, groups in itertools.groupby(remaining, lambda group: group.version):
            for group in groups:
                kept += 1
                if group.id in self._running and group.attempt == 0:
                    unprotected.append(group)

            last_step = version + self._config.max_staleness + 1
            places = (last_step - batch_step) * self._config.groups_per_step
            while kept > places:
                if not unprotected:
                    return None
                stale.append(unprotected.popleft())
                kept -= 1
        return stale

    def _drop_stale(self, groups: list[Group]) -> None:
        """Cancel and drop these groups, and fill their places."""
        for group in groups:
            self._cancel(group.id)
            self._ledger.drop(group, "stale")
        self._stale_drops = len(groups)
        self._start_groups()

    def _stop_sampling(self) -> None:
        self._is_sampling = False
        for group_id in list(self._running):
            self._cancel(group_id)

    def _cancel(self, group_id: str) -> None:
        """Cancel a running group, and keep its task until it has ended, for `close` to wait on."""
        task = self._running.pop(group_id)
        task.cancel()
        self._health.group_cancelled(group_id)
        self._cancelled.add(task)
        task.add_done_callback(self._cancelled.discard)


def _now() -> float:
    return asyncio.get_running_loop().time()
