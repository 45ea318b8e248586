"""One session of an island in the pool: all that goes on in the background while the island trains."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from skerry.data.draws import Draws
from skerry.islands import checked_file, wire
from skerry.islands.link import Link, Rejected
from skerry.storage.atomic import SameFolder
from skerry.workers.stop_signal import StopSignal


class DamagedDownload(Rejected):
    """A file from the syncer fails its checksum. Joining again fetches the weights anew."""

    def __init__(self, name: str) -> None:
        super().__init__(wire.BAD_PUSH, f"its {name} is damaged, on the syncer's disk or on this island's.")


@dataclass(frozen=True)
class Push:
    """A change of the island's weights, on its way into the pool's."""

    id: str
    path: Path
    step: int  # the last that it holds


class Membership:
    """Sends heartbeats and pushes, leases tasks, and fetches each merged round into `folder`."""

    def __init__(
        self, link: Link, welcome: wire.Welcome, folder: Path, run_folder: SameFolder, stop_signal: StopSignal
    ) -> None:
        self.session = welcome.session
        self.status: wire.Status = welcome
        self.rejection: Rejected | None = None  # why the syncer has ended the session, if it has
        self.fetched: dict[int, Path] = {}  # changes that are here but not applied, by round
        self.leased: set[int] = set()  # tasks that no push has named yet
        self.push: Push | None = None  # until its round is applied

        self._link = link
        self._folder = folder
        self._run_folder = run_folder
        self._stop_signal = stop_signal
        self._push_count = 0
        self._changed = asyncio.Condition()
        self._tasks: set[asyncio.Task[None]] = set()
        self._in_background(self._keep_beating)

    @property
    def is_over(self) -> bool:
        """Whether the session has been ended, or the pool has finished."""
        return bool(self.rejection or self.status.final_digest)

    async def snapshot(self, round: int) -> Path:
        """Download a round's whole weights."""
        return await self._download("snapshot", round)

    def begin(self, round: int, draws: Draws, reserve: int, on_lease: Callable[[], None]) -> None:
        """From now on, fetch the rounds after `round`, and keep `reserve` leased tasks waiting in `draws`."""
        self._in_background(functools.partial(self._keep_fetching, round))
        self._in_background(functools.partial(self._keep_leasing, draws, reserve, on_lease))

    def send(self, path: Path, round: int, step: int, tasks: list[int], dropped: list[int]) -> None:
        """Start to push a change. The other arguments are those of `wire.Commit`."""
        self._push_count += 1
        number = self._push_count
        self.push = Push(f"{self.session}-{number}", path, step)
        self.leased -= {*tasks, *dropped}

        async def upload_and_commit() -> None:
            digest = await asyncio.to_thread(wire.file_digest, path)
            await self._link.upload(self.session, path)
            commit = wire.Commit(round=round, step=step, tasks=tasks, dropped=dropped, digest=digest)
            await self._link.commit(self.session, number, commit)

        self._in_background(upload_and_commit)

    def push_in(self, round: int) -> Push | None:
        """The outstanding push, if `round` holds it."""
        if self.push and self.status.push == self.push.id and self.status.merged_in == round:
            return self.push
        return None

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until news from the syncer makes `condition` true."""
        async with self._changed:
            await self._changed.wait_for(condition)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _keep_beating(self) -> None:
        while True:
            self.status = await self._link.beat(self.session, wire.Beat(round=self.status.round))
            await self._notify()
            if self.status.final_digest:  # no more news will come, so the syncer answers at once
                await asyncio.sleep(self._link.lease / 4)

    async def _keep_fetching(self, round: int) -> None:
        def has_later_round() -> bool:
            return self.status.round > round

        while True:
            await self.until(has_later_round)
            round += 1
            self.fetched[round] = await self._download("change", round)
            await self._notify()

    async def _keep_leasing(self, draws: Draws, reserve: int, on_lease: Callable[[], None]) -> None:
        was_drawn_from = asyncio.Event()
        draws.on_draw = was_drawn_from.set
        seen = 0
        while True:
            was_drawn_from.clear()
            missing = reserve - len(draws.waiting)
            if missing <= 0:
                await was_drawn_from.wait()
                continue
            leased = await self._link.lease_tasks(self.session, wire.Lease(seen=seen, wanted=seen + missing))
            seen += len(leased.tasks)
            self.leased.update(leased.tasks)
            draws.add(leased.tasks)
            on_lease()
            await self._notify()

    async def _download(self, kind: str, round: int) -> Path:
        self._run_folder.check()
        path = self._folder / f"{kind}-{round}.safetensors"
        await self._link.download(self.session, kind, round, path)
        if not await asyncio.to_thread(checked_file.is_sound, path):
            raise DamagedDownload(f"{kind} of round {round}")
        return path

    def _in_background(self, work: Callable[[], Awaitable[None]]) -> None:
        """Run `work` until the session is closed. A rejection ends the session, and any other error the run."""

        async def watched() -> None:
            try:
                await work()
            except Rejected as rejection:
                if rejection.status != wire.LAST_ROUND_IS_OVER:
                    self.rejection = self.rejection or rejection
                    await self._notify()
            except Exception as error:
                self._stop_signal.set(error)

        task = asyncio.create_task(watched())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()
