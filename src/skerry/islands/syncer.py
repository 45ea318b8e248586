"""The syncer's rules: who is in the pool, who holds which tasks, and when a round is merged."""

import asyncio
import contextlib
import copy
import math
import secrets
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, TypeVar

from skerry.config import IslandsConfig
from skerry.data.draws import Draws
from skerry.islands import codec, wire
from skerry.islands.merge import SNAPSHOT_EVERY, Globals
from skerry.islands.pool_state import IslandState, PoolState
from skerry.storage.atomic import sync
from skerry.storage.event_log import Event, EventLog

T = TypeVar("T")
OFTEN_REFUSED = 3


class Refused(Exception):
    """`status` is HTTP's. 410 says that the island is out of the pool, and may join again."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


class Syncer:
    def __init__(
        self,
        config: IslandsConfig,
        rounds: int,
        settings: dict[str, Any],
        weights: Globals,
        tape: EventLog,
        device: Executor,
    ) -> None:
        self._config, self._rounds, self._settings, self.weights = config, rounds, settings, weights
        self._tape, self._device, self._pool = tape, device, PoolState()
        self._clock = asyncio.get_running_loop().time
        self._heard: dict[str, float] = {}
        self._refusals: Counter[str] = Counter()  # in a row, by name
        self._news = asyncio.Event()
        self._is_closed = False  # to pushes, since the last round has begun
        self._final_digest: str | None = None

    @property
    def round(self) -> int:
        return self._pool.round

    async def restore(self, history: list[Event]) -> None:
        for event in history:
            self._pool.apply(event)
        rounds = [event["shares"] for event in history if event["event"] == "round_merged"]
        for text in await self._compute(self.weights.restore, rounds):
            self._tape.write("notice", text=text)
        self._heard = dict.fromkeys(self._pool.members, self._clock())

    async def run(self) -> None:
        """Until the last round is merged, and each island has taken it or fallen silent."""
        quorum_at = math.inf
        while self._pool.round < self._rounds:
            quorum_at = min(quorum_at, self._clock()) if self._has_quorum() else math.inf
            due = quorum_at + (self._config.grace if self._absent() else 0)
            if self._clock() >= due:
                await self._merge()
                quorum_at = math.inf
            else:
                await self._wait(min(due, self._next_expiry()))
                self._expire()
        self._is_closed = True
        if self.weights.snapshot_round != self._pool.round:
            await self._snapshot()
        self._final_digest = await self._compute(self.weights.digest)
        self._announce()
        while self._pool.members:
            await self._wait(self._next_expiry())
            self._expire()
        self.weights.folder.check()  # the export follows

    def join(self, request: wire.Join) -> dict[str, Any]:
        theirs, ours = request.settings | {"data.train": request.data}, {"data.train": self._pool.data or request.data}
        for key, value in (self._settings | ours).items():
            if theirs.get(key) != value:
                values = (
                    ""
                    if str(value).startswith("sha256:")
                    else f": {theirs.get(key)!r:.100} on the island, {value!r} here"
                )
                raise self.refuse(request.name, 409, f"{key} differs from the pool's{values}.")
        for session, member in list(self._pool.members.items()):
            if member.island == request.island:
                self._remove(session, "rejoined")
            elif member.name == request.name:
                raise self.refuse(request.name, 409, f'another island in the pool is called "{request.name}".')
        session, reason = secrets.token_hex(8), "rejoined" if request.island in self._pool.accepted_step else "joined"
        facts = request.model_dump(exclude={"settings"})
        self._note("pool_join", session=session, reason=reason, round=self._pool.round, **facts)
        self._heard[session] = self._clock()
        welcome = {"session": session, "lease": self._config.lease, "start_digest": self.weights.start_digest}
        return welcome | self._status(session)

    async def beat(self, session: str, request: wire.Beat) -> dict[str, Any]:
        """It is answered as soon as there is news."""
        self.member(session)
        until = self._clock() + self._config.lease / 4
        while self._pool.round == request.round and not self._final_digest and self._clock() < until:
            await self._wait(until)
        return self._status(session)

    def lease(self, session: str, request: wire.Lease) -> dict[str, Any]:
        member = self.member(session)
        if (count := request.wanted - member.granted) > wire.MOST_LEASES - len(member.leases):
            raise Refused(413, f"an island holds at most {wire.MOST_LEASES:,} tasks.")
        if count > 0:
            trial = Draws(self._pool.draws.next_position, copy.copy(self._pool.draws.waiting))
            self._note("tasks_leased", session=session, tasks=[(trial.draw() or (0,))[0] for _ in range(count)])
        return {"tasks": [position for position, number in member.leases.items() if number >= request.seen]}

    def spool_path(self, session: str) -> Path:
        return self.weights.push_path(session).with_suffix(".partial")

    async def commit(self, session: str, push: str, request: wire.Commit) -> None:
        """The push counts whole and once, or not at all."""
        spooled = self.spool_path(session)
        if self._is_new(session, push, request):
            with contextlib.suppress(FileNotFoundError):  # it is there if a crash came just before the tape had it
                self.weights.push_path(push).rename(spooled)
            problem, size = await self._compute(self._inspect, spooled, request.digest)
            # The island may have expired meanwhile, or its retry may have overtaken this.
            if self._is_new(session, push, request):
                member = self.member(session)
                if problem:
                    spooled.unlink(missing_ok=True)
                    raise self.refuse(member.name, 422, f"{problem}.")
                sync(spooled.rename(self.weights.push_path(push)).parent)
                facts = request.model_dump(exclude={"digest"}) | {"island": member.island, "name": member.name}
                self._note("push_accepted", session=session, push=push, bytes=size, **facts)
                del self._refusals[member.name]

    def leave(self, session: str, request: wire.Leave) -> None:
        member = self.member(session)
        if request.reason == "finished" and (not request.digest or request.digest != self._final_digest):
            raise self.refuse(member.name, 409, "its final weights are not the syncer's.")
        self._remove(session, request.reason)

    def member(self, session: str) -> IslandState:
        """Any request of an island's renews its lease."""
        if session not in self._pool.members:
            raise Refused(410, "its lease has expired.")
        self._heard[session] = self._clock()
        return self._pool.members[session]

    def refuse(self, name: str, status: int, cause: str) -> Refused:
        self._refusals[name] += 1
        self._tape.write("island_refused", name=name, cause=cause, in_a_row=self._refusals[name])
        if self._refusals[name] == OFTEN_REFUSED:
            self._tape.write(
                "notice", text=f"{name} has been refused {OFTEN_REFUSED} times in a row. Its work is being lost."
            )
        return Refused(status, cause)

    def _is_new(self, session: str, push: str, request: wire.Commit) -> bool:
        member, tasks, lag = self.member(session), request.tasks + request.dropped, self._pool.round - request.round
        if push == member.push:
            return False
        if self._is_closed:
            raise Refused(423, "the last round is over.")
        if member.push and (not member.merged_in or _number(push) < _number(member.push)):
            raise Refused(422, "it has another push outstanding.")
        if len({*tasks}) < len(tasks) or not member.leases.keys() >= {*tasks}:
            raise self.refuse(member.name, 422, "it has trained tasks that are not leased to it.")
        if not 0 <= lag <= self._config.max_lag:
            raise self.refuse(
                member.name, 422, f"it is {lag} rounds behind, and islands.max_lag is {self._config.max_lag}."
            )
        return True

    def _inspect(self, path: Path, digest: str) -> tuple[str | None, int]:
        try:
            if wire.file_digest(path) != digest:
                return "it arrived damaged", 0
            sync(path)
            return codec.problem(path, self.weights.sizes), path.stat().st_size
        except FileNotFoundError:
            return "none of it has arrived", 0

    def _status(self, session: str) -> dict[str, Any]:
        member = self.member(session)
        return {
            **dict(round=self._pool.round, rounds=self._rounds, snapshot=self.weights.snapshot_round),
            **dict(push=member.push, merged_in=member.merged_in, accepted_step=self._pool.accepted_step[member.island]),
            "final_digest": self._final_digest,
        }

    def _absent(self) -> list[IslandState]:
        """Those that train and have no push waiting. One that is still fetching the weights has leased nothing."""
        return [
            member for member in self._pool.members.values() if member.granted and member.push not in self._pool.pending
        ]

    def _has_quorum(self) -> bool:
        arrived, quorum = len(self._pool.pending), self._config.quorum
        pool = arrived + len(self._absent())
        needed = pool // 2 + 1 if quorum is None else min(quorum, pool) if self._pool.round else quorum
        return arrived >= max(1, needed)

    async def _merge(self) -> None:
        pushes, round = dict(self._pool.pending), self._pool.round + 1
        self._is_closed = round >= self._rounds
        # By the whole pool, so that a push moves the weights as far whoever else has arrived.
        groups = sum(len(push["tasks"]) for push in pushes.values()) + sum(member.groups for member in self._absent())
        shares = {name: len(push["tasks"]) / groups for name, push in pushes.items()}
        names = [push["name"] for push in pushes.values()]
        pool = len(pushes) + len(self._absent())
        started = self._clock()
        for push in await self._compute(self.weights.damaged_pushes, pushes):
            shares[push] = 0.0
            text = f"A push of {pushes[push]['name']} was damaged on this disk. Round {round} leaves it out."
            self._tape.write("notice", text=text)
        size = await self._compute(self.weights.merge, round, shares)
        facts = {"names": names, "pool": pool, "groups": sum(len(push["tasks"]) for push in pushes.values())}
        facts |= {"bytes_in": sum(push["bytes"] for push in pushes.values()), "bytes": size}
        self._note("round_merged", round=round, shares=shares, seconds=self._clock() - started, **facts)
        if round - self.weights.snapshot_round >= SNAPSHOT_EVERY:
            await self._snapshot()

    async def _snapshot(self) -> None:
        before = self.weights.snapshot_round
        await self._compute(self.weights.snapshot, self._pool.round)
        self.weights.snapshot_round = self._pool.round
        self.weights.prune({*self._pool.pending}, min(before, self._pool.round - self._config.max_lag))

    def _next_expiry(self) -> float:
        return min(self._heard.values(), default=self._clock()) + self._config.lease

    def _expire(self) -> None:
        for session in [
            session for session, heard in self._heard.items() if self._clock() >= heard + self._config.lease
        ]:
            self._remove(session, "lease_expired")

    def _remove(self, session: str, reason: str) -> None:
        member = self._pool.members[session]
        self._note("pool_leave", session=session, island=member.island, name=member.name, reason=reason)
        del self._heard[session]
        self.spool_path(session).unlink(missing_ok=True)

    def _note(self, event: str, **fields: Any) -> None:
        """On disk before anyone is told."""
        self._tape.write(event, **fields)
        self._tape.sync()
        self._pool.apply({"event": event, **fields})
        self._announce()

    def _announce(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    async def _wait(self, until: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(until):
                await self._news.wait()

    async def _compute(self, work: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self._device.submit(work, *args))


def _number(push: str) -> int:
    return int(push.rpartition("-")[2])
