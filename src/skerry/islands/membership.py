"""One stay of an island in the pool: all that goes on in the background while it trains."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skerry.data.draws import Draws
from skerry.islands import checked_file, wire
from skerry.islands.link import Link, Rejected
from skerry.storage.atomic import SameFolder
from skerry.workers.stop_signal import StopSignal

LAST_ROUND_IS_OVER = 423


class DamagedDownload(Rejected):
    """Joining again fetches the weights anew."""

    def __init__(self, name: str) -> None:
        super().__init__(422, f"its {name} is damaged, on the syncer's disk or on this island's.")


@dataclass(frozen=True)
class Push:
    id: str
    path: Path
    step: int


class Membership:
    """`turned` says why it has ended, if the syncer has ended it."""

    def __init__(
        self, link: Link, welcome: dict[str, Any], folder: Path, run_folder: SameFolder, stop_signal: StopSignal
    ) -> None:
        self._link, self.status, self._folder, self._stop_signal = link, welcome, folder, stop_signal
        self._run_folder = run_folder
        self.session: str = welcome["session"]
        self.turned: Rejected | None = None
        self.fetched: dict[int, Path] = {}  # changes that are here but not applied, by round
        self.leased: set[int] = set()  # tasks that no push has named yet
        self.push: Push | None = None  # until its round is applied
        self._pushes, self._tasks, self._changed = 0, set[asyncio.Task[None]](), asyncio.Event()
        link.lease = welcome["lease"]
        self._start(self._beat())

    @property
    def is_over(self) -> bool:
        return bool(self.turned or self.status["final_digest"])

    async def snapshot(self, round: int) -> Path:
        return await self._download("snapshot", round)

    def begin(self, round: int, draws: Draws, reserve: int, on_lease: Callable[[], None]) -> None:
        """The island has the weights of `round`."""
        self._start(self._fetch(round))
        self._start(self._lease(draws, reserve, on_lease))

    def send(self, path: Path, **facts: Any) -> None:
        self._pushes += 1
        self.push = Push(f"{self.session}-{self._pushes}", path, facts["step"])
        self.leased -= {*facts["tasks"], *facts["dropped"]}

        async def work() -> None:
            digest = await asyncio.to_thread(wire.file_digest, path)
            await self._link.upload(self.session, path)
            await self._link.post(f"{self.session}/commit/{self._pushes}", wire.Commit(digest=digest, **facts))

        self._start(work())

    def push_in(self, round: int) -> Push | None:
        """The outstanding push, if `round` holds it."""
        is_held = self.push and (self.status["push"], self.status["merged_in"]) == (self.push.id, round)
        return self.push if is_held else None

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _beat(self) -> None:
        while True:
            self.status = await self._link.post(f"{self.session}/beat", wire.Beat(round=self.status["round"]))
            self._announce()
            if self.status["final_digest"]:  # no more news will come, so the syncer answers at once
                await asyncio.sleep(self._link.lease / 4)

    async def _fetch(self, round: int) -> None:
        while True:
            while self.status["round"] <= round:
                await self._changed.wait()
            round += 1
            self.fetched[round] = await self._download("change", round)
            self._announce()

    async def _download(self, kind: str, round: int) -> Path:
        self._run_folder.check()
        path = await self._link.download(f"{self.session}/{kind}/{round}", self._folder / f"{kind}-{round}.safetensors")
        if not await asyncio.to_thread(checked_file.is_sound, path):
            raise DamagedDownload(f"{kind} of round {round}")
        return path

    async def _lease(self, draws: Draws, reserve: int, on_lease: Callable[[], None]) -> None:
        seen, draws.on_draw = 0, self._announce
        while True:
            await self.until(lambda: len(draws.waiting) < reserve)
            wanted = wire.Lease(seen=seen, wanted=seen + reserve - len(draws.waiting))
            tasks = (await self._link.post(f"{self.session}/lease", wanted))["tasks"]
            seen += len(tasks)
            self.leased.update(tasks)
            draws.add(tasks)
            on_lease()
            self._announce()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Rejected):
            self.turned = self.turned or (None if error.status == LAST_ROUND_IS_OVER else error)
        elif error:
            self._stop_signal.set(error)
        self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
