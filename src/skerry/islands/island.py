"""An island's rules. To the training loop it is one more source of batches."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from skerry.config import Config
from skerry.errors import Interrupted, RunError
from skerry.islands import wire
from skerry.islands.base_weights import BaseWeights
from skerry.islands.link import Link, Rejected
from skerry.islands.membership import DamagedDownload, Membership
from skerry.records import Group
from skerry.rollout.ledger import Ledger
from skerry.rollout.scheduler import Scheduler
from skerry.storage.atomic import SameFolder, if_disk_fails, remove
from skerry.storage.event_log import EventLog
from skerry.workers.rpc import RpcClient
from skerry.workers.stop_signal import StopSignal

RESERVE_STEPS = 8  # of tasks, so that training goes on while the syncer is away
MOST_REFUSALS = 5  # of pushes in a row


class Island:
    """`pause` is awaited before the weights are changed between steps, and `resume` after."""

    def __init__(
        self,
        config: Config,
        hello: wire.Join,
        scheduler: Scheduler,
        ledger: Ledger,
        tape: EventLog,
        base_weights: RpcClient[BaseWeights],
        stop_signal: StopSignal,
        pause: Callable[[], Awaitable[None]],
        resume: Callable[[], Awaitable[None]],
    ) -> None:
        self._config, self._hello, self._scheduler, self._ledger, self._tape = (
            config.islands,
            hello,
            scheduler,
            ledger,
            tape,
        )
        self._base_weights, self._stop_signal, self._pause, self._resume = base_weights, stop_signal, pause, resume
        self._reserve = (RESERVE_STEPS + config.rollout.max_staleness) * config.rollout.groups_per_step
        self._folder, self._link = Path(config.output or "", "island"), Link(config.islands, ledger.notice)
        self._run_folder = SameFolder(self._folder.parent)
        self._stay: Membership | None = None
        self._round = self._refusals = 0
        self._trained: list[int] = []  # tasks since the last push
        self._pushed_at = self._received_at = ledger.step
        self._seconds = {"islands_wait": 0.0, "islands_codec": 0.0}

    @property
    def is_busy(self) -> bool:
        return self._scheduler.is_busy

    @property
    def stale_drops(self) -> int:
        return self._scheduler.stale_drops

    def progress(self) -> tuple[int, int]:
        """The next step and the run's length, as far as the pool has come."""
        assert self._stay is not None
        every, since = self._config.sync_every, self._ledger.step - self._received_at
        steps = self._stay.status["rounds"] * every
        return min(self._round * every + min(since, every - 1) + 1, steps), steps

    async def join(self) -> None:
        """Take the pool's weights in place of the island's own."""
        while True:
            await self._end_stay()
            self._run_folder.check()
            with if_disk_fails(self._folder):
                self._folder.mkdir()
            welcome = await self._link.post("join", self._hello)
            self._stay = stay = Membership(self._link, welcome, self._folder, self._run_folder, self._stop_signal)
            self._discard(welcome["accepted_step"])
            self._tape.write("elastic_join", island=self._hello.island, round=welcome["round"])
            self._round = welcome["snapshot"]
            try:
                # At the start of a run it has them already.
                await self._reset(stay, None if self._round else welcome["start_digest"])
                break
            except Rejected as turned:
                self._count_refusal(turned)
        self._pushed_at = self._received_at = self._ledger.step
        stay.begin(self._round, self._ledger.draws, self._reserve, self._scheduler.refill)
        await self._catch_up(stay, welcome["round"])
        await self._resume()

    async def next_batch(self) -> list[Group]:
        return await self._stop_signal.guard(self._next_batch())

    async def take_news(self) -> dict[str, float]:
        """Called after a step, before the engine gets its weights. Returns the seconds that the pool has cost it."""
        assert self._stay is not None
        await self._apply(self._stay)
        seconds, self._seconds = self._seconds, dict.fromkeys(self._seconds, 0.0)
        return seconds

    async def close(self) -> None:
        await self._scheduler.close()
        await self._leave(
            wire.Leave(reason="stopped" if isinstance(self._stop_signal.reason, Interrupted) else "failed")
        )
        await self._link.close()

    async def _next_batch(self) -> list[Group]:
        while stay := self._stay:
            if stay.turned:
                self._count_refusal(stay.turned)
                await self.join()
            elif stay.is_over:
                await self._final_cut(stay)
            elif await self._exchange(stay) and (groups := await self._sample(stay)):
                self._trained += [group.task.position for group in groups]
                return groups
        return []

    async def _exchange(self, stay: Membership) -> bool:
        """Whether it may take a step now."""
        step, cap = self._ledger.step, self._config.lead_cap
        if stay.fetched:
            await self._pause()
            await self._apply(stay)
            await self._resume()
        if not stay.push and step - self._pushed_at >= self._config.sync_every:
            await self._push(stay)
        if stay.push and cap and step - stay.push.step >= cap - 1:
            await self._timed("islands_wait", stay.until(lambda: stay.fetched or stay.is_over))
            return False
        return True

    async def _sample(self, stay: Membership) -> list[Group]:
        """Nothing, if the stay ends first."""
        if not self._ledger.draws.waiting and not self._ledger.open:
            await self._timed(
                "islands_wait", stay.until(lambda: self._ledger.draws.waiting or self._ledger.open or stay.is_over)
            )
        batch, ending = (
            asyncio.create_task(self._scheduler.next_batch()),
            asyncio.create_task(stay.until(lambda: stay.is_over)),
        )
        try:
            await asyncio.wait([batch, ending], return_when=asyncio.FIRST_COMPLETED)
            return batch.result() if batch.done() else []
        finally:
            batch.cancel()
            ending.cancel()

    async def _push(self, stay: Membership) -> None:
        path, ledger = self._folder / "push.safetensors", self._ledger
        self._run_folder.check()
        with if_disk_fails(path):
            await self._timed("islands_codec", self._base_weights.call(BaseWeights.write_change, path))
        held = {position for position, _ in ledger.draws.waiting} | {
            group.task.position for group in ledger.open.values()
        }
        dropped = sorted(stay.leased - held - {*self._trained})
        self._tape.write("push_sent", step=ledger.step, round=self._round, bytes=path.stat().st_size)
        self._tape.sync()  # the syncer must never hold steps that this tape has lost
        stay.send(path, round=self._round, step=ledger.step, tasks=self._trained, dropped=dropped)
        self._trained, self._pushed_at = [], ledger.step

    async def _apply(self, stay: Membership) -> None:
        while path := stay.fetched.pop(self._round + 1, None):
            own = stay.push_in(self._round + 1)
            await self._timed(
                "islands_codec", self._base_weights.call(BaseWeights.advance, path, own.path if own else None)
            )
            self._round, self._received_at = self._round + 1, self._ledger.step
            self._tape.write("global_applied", round=self._round, own=bool(own), bytes=path.stat().st_size)
            path.unlink()
            if own:
                stay.push, self._refusals = None, 0

    async def _catch_up(self, stay: Membership, round: int) -> None:
        while self._round < round and not stay.turned:
            await stay.until(lambda: stay.fetched or stay.turned)
            await self._apply(stay)

    async def _reset(self, stay: Membership, digest: str | None) -> str:
        """To the weights of the present round. The anchor may be those, if it has `digest`."""
        await self._pause()
        if digest and digest == await self._base_weights.call(BaseWeights.reset, None):
            return digest
        path = await stay.snapshot(self._round)
        found: str = await self._base_weights.call(BaseWeights.reset, path)
        path.unlink()
        return found

    async def _final_cut(self, stay: Membership) -> None:
        self._discard(stay.status["accepted_step"])
        await self._pause()
        await self._catch_up(stay, stay.status["round"])
        if stay.turned:
            return
        try:
            digest = await self._reset(stay, stay.status["final_digest"])
        except DamagedDownload:
            digest = None
        if digest != stay.status["final_digest"]:
            raise RunError("The final weights arrived damaged. The syncer's model/ has them.")
        await self._resume()
        self._tape.write("final_cut", round=self._round, digest=digest)
        await self._leave(wire.Leave(reason="finished", digest=digest))

    async def _leave(self, message: wire.Leave) -> None:
        if stay := self._stay:
            await self._end_stay()
            self._tape.write("elastic_leave", reason=message.reason, **await self._link.leave(stay.session, message))

    async def _end_stay(self) -> None:
        stay, self._stay = self._stay, None
        if stay:
            await stay.close()
        if self._run_folder.is_there():  # or it may be another run's
            remove(self._folder)

    def _discard(self, accepted_step: int) -> None:
        """All that the syncer has not taken. Its tasks go to others."""
        self._scheduler.abandon()
        self._trained = []
        if self._ledger.step > accepted_step:
            self._tape.write("progress_discarded", after_step=accepted_step)

    def _count_refusal(self, turned: Rejected) -> None:
        self._refusals += turned.status != 410
        if isinstance(turned, DamagedDownload):
            if self._refusals >= MOST_REFUSALS:
                raise RunError(f"This island cannot join: {turned} Restart the syncer, which repairs its files.")
            self._ledger.notice(f"This island joins again, without its unmerged steps: {turned}")
            return
        if self._refusals >= MOST_REFUSALS:
            raise RunError(f"The syncer has refused {MOST_REFUSALS} pushes in a row: {turned}")
        self._ledger.notice(f"The syncer turned this island down: {turned} It joins again, without its unmerged steps.")

    async def _timed(self, name: str, work: Awaitable[Any]) -> None:
        started = time.perf_counter()
        await work
        self._seconds[name] += time.perf_counter() - started
