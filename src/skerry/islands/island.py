"""An island's rules: when it pushes, when it takes the pool's weights, and when it must wait."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from skerry.config import Config
from skerry.errors import Interrupted, RunError
from skerry.islands import wire
from skerry.islands.base_weights import BaseWeights
from skerry.islands.link import Link, Rejected
from skerry.islands.membership import DamagedDownload, Membership
from skerry.records import Group
from skerry.rollout.batch_source import BatchSource, Progress
from skerry.rollout.ledger import Ledger
from skerry.rollout.scheduler import Scheduler
from skerry.storage.atomic import SameFolder, if_disk_fails, remove
from skerry.storage.event_log import EventLog
from skerry.storage.events import ElasticJoin, ElasticLeave, FinalCut, GlobalApplied, ProgressDiscarded, PushSent
from skerry.workers.rpc import RpcClient
from skerry.workers.stop_signal import StopSignal

RESERVE_STEPS = 8  # of tasks, so that training goes on while the syncer is away
MOST_REFUSALS = 5  # of pushes in a row


class Island(BatchSource):
    """The source of batches of a run in a pool: a scheduler, whose tasks the syncer leases to it.

    Between steps it may change the trainer's weights. It awaits the two callbacks around that, for the engine.
    """

    def __init__(
        self,
        config: Config,
        hello: wire.Join,
        scheduler: Scheduler,
        ledger: Ledger,
        log: EventLog,
        base_weights: RpcClient[BaseWeights],
        stop_signal: StopSignal,
        before_weights_change: Callable[[], Awaitable[None]],
        after_weights_change: Callable[[], Awaitable[None]],
    ) -> None:
        self._config = config.islands
        self._hello = hello
        self._scheduler = scheduler
        self._ledger = ledger
        self._log = log
        self._base_weights = base_weights
        self._stop_signal = stop_signal
        self._before_weights_change = before_weights_change
        self._after_weights_change = after_weights_change

        self._reserve = (RESERVE_STEPS + config.rollout.max_staleness) * config.rollout.groups_per_step
        self._folder = Path(config.output or "", "island")  # for files on their way to or from the syncer
        self._run_folder = SameFolder(self._folder.parent)
        self._link = Link(config.islands, ledger.notice)
        self._membership: Membership | None = None

        self._round = 0  # of the pool's weights that this island has
        self._round_came_at = ledger.step
        self._pushed_at = ledger.step
        self._trained: list[int] = []  # tasks since the last push
        self._refusals = 0  # in a row
        self._seconds = {"islands_wait": 0.0, "islands_codec": 0.0}

    @property
    def is_busy(self) -> bool:
        return self._scheduler.is_busy

    @property
    def stale_drops(self) -> int:
        return self._scheduler.stale_drops

    def progress(self) -> Progress:
        """How far the pool has come, in steps, so that all islands follow one schedule."""
        assert self._membership is not None
        every = self._config.sync_every
        steps = self._membership.status.rounds * every
        steps_into_round = min(self._ledger.step - self._round_came_at, every - 1)
        return Progress(min(self._round * every + steps_into_round + 1, steps), steps)

    async def start(self) -> None:
        await self._join()

    async def next_batch(self) -> list[Group]:
        return await self._stop_signal.guard(self._next_batch())

    async def after_update(self) -> dict[str, float]:
        """Apply the rounds that came in during the step."""
        assert self._membership is not None
        await self._apply_fetched(self._membership)
        seconds = self._seconds
        self._seconds = dict.fromkeys(seconds, 0.0)
        return seconds

    async def close(self) -> None:
        await self._scheduler.close()
        was_interrupted = isinstance(self._stop_signal.reason, Interrupted)
        await self._leave(wire.Leave(reason="stopped" if was_interrupted else "failed"))
        await self._link.close()

    # Steps

    async def _next_batch(self) -> list[Group]:
        while membership := self._membership:
            if membership.rejection:
                self._count_refusal(membership.rejection)
                await self._join()
            elif membership.is_over:
                await self._final_cut(membership)
            elif await self._exchange(membership) and (groups := await self._sample(membership)):
                self._trained += [group.task.position for group in groups]
                return groups
        return []

    async def _exchange(self, membership: Membership) -> bool:
        """Apply new rounds, and push if that is due. Returns whether the island may take a step now."""
        step = self._ledger.step
        if membership.fetched:
            await self._before_weights_change()
            await self._apply_fetched(membership)
            await self._after_weights_change()
        if not membership.push and step - self._pushed_at >= self._config.sync_every:
            await self._push(membership)

        lead_cap = self._config.lead_cap
        if membership.push and lead_cap and step - membership.push.step >= lead_cap - 1:
            with self._timed("islands_wait"):
                await membership.until(lambda: membership.fetched or membership.is_over)
            return False
        return True

    async def _sample(self, membership: Membership) -> list[Group]:
        """The scheduler's next batch, or none if the session ends first."""

        def has_tasks() -> bool:
            return bool(self._ledger.draws.waiting or self._ledger.open)

        if not has_tasks():
            with self._timed("islands_wait"):
                await membership.until(lambda: has_tasks() or membership.is_over)

        batch = asyncio.create_task(self._scheduler.next_batch())
        ending = asyncio.create_task(membership.until(lambda: membership.is_over))
        try:
            await asyncio.wait([batch, ending], return_when=asyncio.FIRST_COMPLETED)
            return batch.result() if batch.done() else []
        finally:
            batch.cancel()
            ending.cancel()

    # Weights

    async def _push(self, membership: Membership) -> None:
        ledger = self._ledger
        path = self._folder / "push.safetensors"
        self._run_folder.check()
        with if_disk_fails(path), self._timed("islands_codec"):
            await self._base_weights.call(BaseWeights.write_change, path)

        waiting = {position for position, _ in ledger.draws.waiting}
        in_open_groups = {group.task.position for group in ledger.open.values()}
        dropped = sorted(membership.leased - waiting - in_open_groups - set(self._trained))
        self._log.write(PushSent(step=ledger.step, round=self._round, bytes=path.stat().st_size))
        self._log.sync()  # the syncer must never hold steps that this log has lost
        membership.send(path, self._round, ledger.step, self._trained, dropped)
        self._trained = []
        self._pushed_at = ledger.step

    async def _apply_fetched(self, membership: Membership) -> None:
        """Apply the rounds that have been downloaded, in order."""
        while path := membership.fetched.pop(self._round + 1, None):
            own_push = membership.push_in(self._round + 1)
            with self._timed("islands_codec"):
                await self._base_weights.call(BaseWeights.advance, path, own_push.path if own_push else None)
            self._round += 1
            self._round_came_at = self._ledger.step
            self._log.write(GlobalApplied(round=self._round, own=bool(own_push), bytes=path.stat().st_size))
            path.unlink()
            if own_push:
                membership.push = None
                self._refusals = 0

    async def _catch_up(self, membership: Membership, round: int) -> None:
        while self._round < round and not membership.rejection:
            await membership.until(lambda: membership.fetched or membership.rejection)
            await self._apply_fetched(membership)

    async def _take_pools_weights(self, membership: Membership, digest: str | None) -> str:
        """Set the weights to those of the island's present round, and return their digest.

        Its base weights are tried first, and spare the download if they have the expected `digest`.
        """
        await self._before_weights_change()
        if digest and digest == await self._base_weights.call(BaseWeights.reset, None):
            return digest
        path = await membership.snapshot(self._round)
        found = await self._base_weights.call(BaseWeights.reset, path)
        path.unlink()
        return found

    # Joining and leaving

    async def _join(self) -> None:
        """Begin a session, and take the pool's weights in place of the island's own."""
        while True:
            await self._end_session()
            self._run_folder.check()
            with if_disk_fails(self._folder):
                self._folder.mkdir()
            welcome = await self._link.join(self._hello)
            membership = Membership(self._link, welcome, self._folder, self._run_folder, self._stop_signal)
            self._membership = membership
            self._discard_after(welcome.accepted_step)
            self._log.write(ElasticJoin(island=self._hello.island, round=welcome.round))
            self._round = welcome.snapshot
            try:
                # At the start of a run it has them already.
                await self._take_pools_weights(membership, None if self._round else welcome.start_digest)
                break
            except Rejected as rejection:
                self._count_refusal(rejection)

        self._pushed_at = self._round_came_at = self._ledger.step
        membership.begin(self._round, self._ledger.draws, self._reserve, self._scheduler.refill)
        await self._catch_up(membership, welcome.round)
        await self._after_weights_change()

    async def _final_cut(self, membership: Membership) -> None:
        """Take exactly the pool's final weights, and leave."""
        self._discard_after(membership.status.accepted_step)
        await self._before_weights_change()
        await self._catch_up(membership, membership.status.round)
        if membership.rejection:
            return
        try:
            digest = await self._take_pools_weights(membership, membership.status.final_digest)
        except DamagedDownload:
            digest = None
        if digest != membership.status.final_digest:
            raise RunError("The final weights arrived damaged. The syncer's model/ has them.")
        await self._after_weights_change()
        self._log.write(FinalCut(round=self._round, digest=digest))
        await self._leave(wire.Leave(reason="finished", digest=digest))

    async def _leave(self, message: wire.Leave) -> None:
        if membership := self._membership:
            await self._end_session()
            not_sent = await self._link.leave(membership.session, message)
            self._log.write(ElasticLeave(reason=message.reason, sent=not_sent is None, not_sent=not_sent))

    async def _end_session(self) -> None:
        membership, self._membership = self._membership, None
        if membership:
            await membership.close()
        if self._run_folder.is_there():  # or it may be another run's
            remove(self._folder)

    def _discard_after(self, accepted_step: int) -> None:
        """Give up all that the syncer has not taken. Its tasks go to other islands."""
        self._scheduler.abandon()
        self._trained = []
        if self._ledger.step > accepted_step:
            self._log.write(ProgressDiscarded(after_step=accepted_step))

    def _count_refusal(self, rejection: Rejected) -> None:
        """Tell the user that the island joins again, or raise if that has not helped."""
        if rejection.status != wire.OUT_OF_POOL:
            self._refusals += 1
        gives_up = self._refusals >= MOST_REFUSALS
        if isinstance(rejection, DamagedDownload):
            if gives_up:
                raise RunError(f"This island cannot join: {rejection} Restart the syncer, which repairs its files.")
            self._ledger.notice(f"This island joins again, without its unmerged steps: {rejection}")
            return
        if gives_up:
            raise RunError(f"The syncer has refused {MOST_REFUSALS} pushes in a row: {rejection}")
        self._ledger.notice(
            f"The syncer turned this island down: {rejection} It joins again, without its unmerged steps."
        )

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - started
