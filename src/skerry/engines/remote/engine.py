"""Several replicas as one engine. A request goes only to one that is known to hold the present weights."""

import asyncio
import contextlib
import dataclasses
import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from skerry.engines.protocol import Request, finish_of
from skerry.engines.remote.context import ContextLimit
from skerry.engines.remote.releases import Releases
from skerry.engines.remote.replica import Release, Replica, within
from skerry.engines.remote.server import ServerError
from skerry.engines.weights import Weights
from skerry.errors import RunError
from skerry.records import Turn, derive_seed

CHECK_SECONDS = 2.0
TRIES = 4  # of one request, on each replica
REMEMBERED_GROUPS = 2**16


class RemoteEngine:
    """`seconds` bounds a load, and `patience` the time in which no replica is up."""

    colocated = False

    def __init__(
        self,
        replicas: Sequence[Replica],
        releases: Releases,
        tokenizer: Any,
        limit: ContextLimit,
        seconds: float,
        patience: float,
        on_failure: Callable[[RunError], None],
        notice: Callable[[str], None],
    ) -> None:
        self._replicas, self._releases, self._tokenizer = replicas, releases, tokenizer
        self._seconds, self._patience, self._on_failure, self._notice = seconds, patience, on_failure, notice
        self._limit = limit
        self.capacity = limit.tokens
        self._release: Release | None = None
        self._homes: OrderedDict[int, Replica] = OrderedDict()  # by group
        self._causes: dict[Replica, str] = {}  # of those that are down
        self._changed = asyncio.Event()
        self._nudges = {replica: asyncio.Event() for replica in replicas}
        self._keepers: list[asyncio.Task[None]] = []
        self._failure: RunError | None = None
        self._last_up = 0.0

    async def generate(self, request: Request) -> Turn:
        ids, logprobs, versions, failures = list[int](), list[float](), list[int](), 0
        while True:
            replica, release = await self._route(request.group)
            room = replica.context_tokens - len(request.context) - len(ids)
            if room < 1:
                raise self.fail(f"An episode has outgrown its server. {self._limit.shortfall(replica)}")
            most = min(room, request.sampling.max_new_tokens - len(ids))
            sampling = dataclasses.replace(request.sampling, max_new_tokens=most)
            try:
                seed = derive_seed(request.seed, len(ids))
                piece = await replica.generate(request.context + ids, sampling, seed)
                if len(piece.ids) != len(piece.logprobs) or not (piece.ids or piece.was_aborted):
                    raise ServerError(f"it gave {len(piece.ids)} tokens and {len(piece.logprobs)} log-probs")
            except ServerError as error:
                if (failures := failures + 1) >= TRIES * len(self._replicas):
                    raise self.fail(f"A request failed {failures} times. {replica.server.url}: {error}") from None
                if replica.release is release:
                    self._mark_down(replica, error)
                continue
            # Judged here, since a server has stop ids of its own and cannot see a stop string across two pieces.
            for token, logprob in zip(piece.ids, piece.logprobs, strict=True):
                ids.append(token)
                logprobs.append(logprob)
                versions.append(release.version)
                if finish := finish_of(ids, len(ids), request.sampling, self._tokenizer):
                    return Turn(request.context, ids, logprobs, versions, finish)

    async def yield_device(self) -> None:
        """Servers go on sampling."""

    async def load(self, weights: Weights | None, version: int) -> None:
        if weights:
            await self.serve(await self._releases.make(weights, version))
            self._releases.prune()

    async def serve(self, release: Release) -> None:
        """Returns when each replica has it or is down, and at least one has it."""
        self._release, self._last_up = release, asyncio.get_running_loop().time()
        is_first = not self._keepers
        self._keepers = self._keepers or [asyncio.create_task(self._keep(replica)) for replica in self._replicas]
        for nudge in self._nudges.values():
            nudge.set()
        await self._until(
            lambda: self._ready() and all(r in self._ready() or r in self._causes for r in self._replicas)
        )
        if is_first:
            self.capacity = self._limit.settle(self._ready(), self._notice)

    def fail(self, cause: str) -> RunError:
        self._failure = self._failure or RunError(f"The engine failed. {cause}")
        self._on_failure(self._failure)
        self._changed.set()
        return self._failure

    async def close(self) -> None:
        self._failure = self._failure or RunError("The engine is closed.")
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        for server in (replica.server for replica in self._ready()):
            if server.adapter:  # or a server that outlives its runs would collect them
                with contextlib.suppress(ServerError):
                    await within(CHECK_SECONDS, server.unload_adapter(server.adapter))

    def _ready(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.release and replica.release is self._release]

    async def _route(self, group: int) -> tuple[Replica, Release]:
        """A group stays where its prefixes are cached, and waits while that replica loads."""

        def is_open() -> bool:
            home = self._homes.get(group)
            return home in self._ready() if home and home.release else bool(self._ready())

        await self._until(is_open)
        if (home := self._homes.pop(group, None)) not in self._ready():
            # Among equals, the one that has waited longest for a group.
            recent = list(itertools.islice(reversed(self._homes.values()), len(self._replicas)))
            home = min(self._ready(), key=lambda replica: (len(replica.calls), recent.count(replica)))
        assert home is not None
        assert home.release is not None
        self._homes[group] = home
        if len(self._homes) > REMEMBERED_GROUPS:
            self._homes.popitem(last=False)
        return home, home.release

    async def _until(self, condition: Callable[[], object]) -> None:
        while not self._failure and not condition():
            self._changed.clear()
            await self._changed.wait()
        if self._failure:
            raise self._failure

    async def _keep(self, replica: Replica) -> None:
        """Watches one replica, and brings it to the present weights whenever it lacks them."""
        clock, url = asyncio.get_running_loop().time, replica.server.url
        while (release := self._release) and not self._failure:
            self._nudges[replica].clear()
            try:
                if replica.release is release:
                    await replica.check(release)
                else:
                    await within(self._seconds, replica.take(release))
                    if self._causes.pop(replica, None) and release.version:
                        self._notice(f"The engine at {url} is up, with version {release.version}.")
                self._last_up = clock()
                self._changed.set()
            except ServerError as error:
                if error.is_refusal and release is self._release:
                    self.fail(f"{url}: {error}")
                self._mark_down(replica, error)
            except Exception as error:
                self.fail(f"{url}: {error!r}. Is it the kind of server that engine.backend names?")
            if len(self._causes) == len(self._replicas) and clock() > self._last_up + self._patience:
                causes = " ".join(f"{down.server.url}: {cause}." for down, cause in self._causes.items())
                self.fail(f"No server was up for {self._patience:g} s. {causes}")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._nudges[replica].wait(), CHECK_SECONDS)

    def _mark_down(self, replica: Replica, error: ServerError) -> None:
        if replica.release:
            self._notice(f"The engine at {replica.server.url} is down ({error}). Its requests move on.")
        self._causes[replica] = str(error)
        replica.mark_down()
        self._changed.set()
