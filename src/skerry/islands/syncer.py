"""The syncer's rules: who is in the pool, who holds which tasks, and when a round is merged."""

import asyncio
import contextlib
import math
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from skerry.config import IslandsConfig
from skerry.islands import codec, wire
from skerry.islands.merge import SNAPSHOT_EVERY, GlobalWeights, merged_rounds
from skerry.islands.pool_state import IslandState, PoolState
from skerry.storage.atomic import sync
from skerry.storage.event_log import EventLog
from skerry.storage.events import (
    Event,
    IslandRefused,
    Notice,
    PoolChange,
    PoolJoin,
    PoolLeave,
    PushAccepted,
    RoundMerged,
    TasksLeased,
)

OFTEN_REFUSED = 3


class Refused(Exception):
    """A request is turned down. wire.py says what each HTTP `status` means."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


class Syncer:
    """Answers the islands' requests, and merges their pushes into `weights`.

    `settings` are those that every island must share. `device` is the thread for tensor work.
    """

    def __init__(
        self,
        config: IslandsConfig,
        rounds: int,
        settings: dict[str, Any],
        weights: GlobalWeights,
        log: EventLog,
        device: Executor,
    ) -> None:
        self.weights = weights
        self._config = config
        self._rounds = rounds
        self._settings = settings
        self._log = log
        self._device = device
        self._clock = asyncio.get_running_loop().time

        self._pool = PoolState()
        self._last_heard: dict[str, float] = {}  # by session
        self._refusals: Counter[str] = Counter()  # in a row, by name
        self._is_closed = False  # to pushes, since the last round has begun
        self._final_digest: str | None = None
        self._pool_changed = asyncio.Event()  # wakes `run`
        self._round_done = asyncio.Condition()  # wakes the heartbeats

    @property
    def round(self) -> int:
        return self._pool.round

    async def restore(self, history: Sequence[Event]) -> None:
        """Rebuild the pool and its weights from the event log."""
        for event in history:
            self._pool.apply(event)
        for text in await self._compute(self.weights.restore, merged_rounds(history, self._config)):
            self._log.write(Notice(text=text))
        self._last_heard = dict.fromkeys(self._pool.members, self._clock())

    async def run(self) -> None:
        """Merge all rounds, and then wait until each island has taken the last one or has fallen silent."""
        while self._pool.round < self._rounds:
            await self._wait_for_pushes()
            await self._merge()

        self._is_closed = True
        if self.weights.snapshot_round != self._pool.round:
            await self._snapshot()
        self._final_digest = await self._compute(self.weights.digest)
        await self._wake_heartbeats()
        while self._pool.members:
            await self._wait_for_change(math.inf)
        self.weights.folder.check()  # the export follows

    # The islands' requests

    def join(self, request: wire.Join) -> wire.Welcome:
        self._check_settings(request)
        for session, member in list(self._pool.members.items()):
            if member.island == request.island:
                self._remove(session, "rejoined")
            elif member.name == request.name:
                cause = f'another island in the pool is called "{request.name}".'
                raise self.refuse(request.name, wire.MISMATCH, cause)

        session = secrets.token_hex(8)
        joined = PoolJoin(
            session=session,
            island=request.island,
            name=request.name,
            reason="rejoined" if request.island in self._pool.accepted_step else "joined",
            round=self._pool.round,
            groups=request.groups,
            data=request.data,
        )
        self._record(joined)
        status = self._status(session).model_dump()
        return wire.Welcome(**status, session=session, lease=self._config.lease, start_digest=self.weights.start_digest)

    async def beat(self, session: str, request: wire.Beat) -> wire.Status:
        """Answer as soon as there is a new round, and at the latest after a quarter of the lease."""
        self.member(session)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._config.lease / 4), self._round_done:
                await self._round_done.wait_for(lambda: self._pool.round != request.round or self._final_digest)
        return self._status(session)

    def lease(self, session: str, request: wire.Lease) -> wire.Leased:
        member = self.member(session)
        count = request.wanted - member.granted
        if len(member.leases) + count > wire.MOST_LEASES:
            raise Refused(wire.TOO_LARGE, f"an island holds at most {wire.MOST_LEASES:,} tasks.")
        if count > 0:
            self._record(TasksLeased(session=session, tasks=self._pool.next_tasks(count)))
        return wire.Leased(tasks=[position for position, number in member.leases.items() if number >= request.seen])

    def spool_path(self, session: str) -> Path:
        """Where a session's push is written while it is uploaded."""
        return self.weights.push_path(session).with_suffix(".partial")

    async def commit(self, session: str, push: str, request: wire.Commit) -> None:
        """Accept an uploaded push. It counts whole and once, or not at all."""
        if not self._is_new(session, push, request):
            return
        spooled = self.spool_path(session)
        with contextlib.suppress(FileNotFoundError):  # it is there if a crash came just before it was logged
            self.weights.push_path(push).rename(spooled)
        problem, size = await self._compute(self._inspect, spooled, request.digest)
        if not self._is_new(session, push, request):  # a retry may have overtaken this meanwhile
            return

        member = self.member(session)
        if problem:
            spooled.unlink(missing_ok=True)
            raise self.refuse(member.name, wire.BAD_PUSH, f"{problem}.")
        sync(spooled.rename(self.weights.push_path(push)).parent)
        accepted = PushAccepted(
            session=session,
            island=member.island,
            name=member.name,
            push=push,
            round=request.round,
            step=request.step,
            tasks=request.tasks,
            dropped=request.dropped,
            bytes=size,
        )
        self._record(accepted)
        del self._refusals[member.name]

    def leave(self, session: str, request: wire.Leave) -> None:
        member = self.member(session)
        if request.reason == "finished" and (not request.digest or request.digest != self._final_digest):
            raise self.refuse(member.name, wire.MISMATCH, "its final weights are not the syncer's.")
        self._remove(session, request.reason)

    def member(self, session: str) -> IslandState:
        """The island that has this session. Asking renews its lease."""
        if session not in self._pool.members:
            raise Refused(wire.OUT_OF_POOL, "its lease has expired.")
        self._last_heard[session] = self._clock()
        return self._pool.members[session]

    def refuse(self, name: str, status: int, cause: str) -> Refused:
        """Log a refusal, and return the error to raise."""
        self._refusals[name] += 1
        self._log.write(IslandRefused(name=name, cause=cause, in_a_row=self._refusals[name]))
        if self._refusals[name] == OFTEN_REFUSED:
            text = f"{name} has been refused {OFTEN_REFUSED} times in a row. Its work is being lost."
            self._log.write(Notice(text=text))
        return Refused(status, cause)

    def _check_settings(self, request: wire.Join) -> None:
        theirs = request.settings | {"data.train": request.data}
        ours = self._settings | {"data.train": self._pool.data or request.data}
        for key, value in ours.items():
            if theirs.get(key) != value:
                is_digest = str(value).startswith("sha256:")
                values = "" if is_digest else f": {theirs.get(key)!r:.100} on the island, {value!r} here"
                raise self.refuse(request.name, wire.MISMATCH, f"{key} differs from the pool's{values}.")

    def _is_new(self, session: str, push: str, request: wire.Commit) -> bool:
        """False for a push that has been accepted already. Raises for one that cannot be."""
        member = self.member(session)
        if push == member.push:
            return False
        if self._is_closed:
            raise Refused(wire.LAST_ROUND_IS_OVER, "the last round is over.")
        if member.push and (not member.merged_in or _push_number(push) < _push_number(member.push)):
            raise Refused(wire.BAD_PUSH, "it has another push outstanding.")

        tasks = request.tasks + request.dropped
        if len(set(tasks)) < len(tasks) or not member.leases.keys() >= set(tasks):
            raise self.refuse(member.name, wire.BAD_PUSH, "it has trained tasks that are not leased to it.")
        lag = self._pool.round - request.round
        if not 0 <= lag <= self._config.max_lag:
            cause = f"it is {lag} rounds behind, and islands.max_lag is {self._config.max_lag}."
            raise self.refuse(member.name, wire.BAD_PUSH, cause)
        return True

    def _inspect(self, path: Path, digest: str) -> tuple[str | None, int]:
        """What is wrong with an uploaded file, if anything, and its size."""
        try:
            if wire.file_digest(path) != digest:
                return "it arrived damaged", 0
            sync(path)
            return codec.problem(path, self.weights.sizes), path.stat().st_size
        except FileNotFoundError:
            return "none of it has arrived", 0

    def _status(self, session: str) -> wire.Status:
        member = self.member(session)
        return wire.Status(
            round=self._pool.round,
            rounds=self._rounds,
            snapshot=self.weights.snapshot_round,
            push=member.push,
            merged_in=member.merged_in,
            accepted_step=self._pool.accepted_step[member.island],
            final_digest=self._final_digest,
        )

    # Rounds

    async def _wait_for_pushes(self) -> None:
        """Wait until every island has pushed, or until a quorum has and the others' grace has run out."""
        quorum_since = math.inf
        while True:
            quorum_since = min(quorum_since, self._clock()) if self._has_quorum() else math.inf
            due = quorum_since + (self._config.grace if self._pool.yet_to_push() else 0)
            if self._clock() >= due:
                return
            await self._wait_for_change(due)

    def _has_quorum(self) -> bool:
        arrived = len(self._pool.pending)
        pool_size = arrived + len(self._pool.yet_to_push())
        needed = self._config.quorum
        if needed is None:
            needed = pool_size // 2 + 1
        elif self._pool.round:  # only the first round waits for islands that are not in the pool
            needed = min(needed, pool_size)
        return arrived >= max(1, needed)

    async def _merge(self) -> None:
        pushes = dict(self._pool.pending)
        absent = self._pool.yet_to_push()
        round = self._pool.round + 1
        self._is_closed = round >= self._rounds
        # Shares are of the whole pool, so that a push moves the weights as far whoever else has arrived.
        pushed_groups = sum(len(push.tasks) for push in pushes.values())
        pool_groups = pushed_groups + sum(member.groups for member in absent)
        shares = {push_id: len(push.tasks) / pool_groups for push_id, push in pushes.items()}

        started = self._clock()
        for push_id in await self._compute(self.weights.damaged_pushes, pushes):
            shares[push_id] = 0.0
            text = f"A push of {pushes[push_id].name} was damaged on this disk. Round {round} leaves it out."
            self._log.write(Notice(text=text))
        size = await self._compute(self.weights.merge, round, shares)
        merged = RoundMerged(
            round=round,
            shares=shares,
            names=[push.name for push in pushes.values()],
            pool=len(pushes) + len(absent),
            groups=pushed_groups,
            bytes_in=sum(push.bytes for push in pushes.values()),
            bytes=size,
            seconds=self._clock() - started,
        )
        self._record(merged)
        await self._wake_heartbeats()
        if round - self.weights.snapshot_round >= SNAPSHOT_EVERY:
            await self._snapshot()

    async def _snapshot(self) -> None:
        previous = self.weights.snapshot_round
        await self._compute(self.weights.snapshot, self._pool.round)
        self.weights.snapshot_round = self._pool.round
        self.weights.prune(set(self._pool.pending), min(previous, self._pool.round - self._config.max_lag))

    async def _wait_for_change(self, until: float) -> None:
        """Wait until the pool changes, a lease expires or the time is `until`. Then remove the silent islands."""
        lease = self._config.lease
        next_expiry = min(self._last_heard.values(), default=self._clock()) + lease
        self._pool_changed.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(min(until, next_expiry)):
                await self._pool_changed.wait()
        for session, heard in list(self._last_heard.items()):
            if self._clock() >= heard + lease:
                self._remove(session, "lease_expired")

    async def _wake_heartbeats(self) -> None:
        async with self._round_done:
            self._round_done.notify_all()

    def _remove(self, session: str, reason: str) -> None:
        member = self._pool.members[session]
        self._record(PoolLeave(session=session, island=member.island, name=member.name, reason=reason))
        del self._last_heard[session]
        self.spool_path(session).unlink(missing_ok=True)

    def _record(self, event: PoolChange) -> None:
        """Change the pool. The event is on disk before anyone is told."""
        self._log.write(event)
        self._log.sync()
        self._pool.apply(event)
        self._pool_changed.set()

    async def _compute[**Arguments, Result](
        self, work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        return await asyncio.wrap_future(self._device.submit(work, *args, **kwargs))


def _push_number(push: str) -> int:
    """A push's id is its session, a hyphen, and this number."""
    return int(push.rpartition("-")[2])
