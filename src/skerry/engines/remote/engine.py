"""Several replicas as one engine. A request goes only to one that is known to hold the present weights."""

import asyncio
import contextlib
import dataclasses
import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from skerry.engines.protocol import Request, finish_reason
from skerry.engines.remote.context import ContextLimit
from skerry.engines.remote.releases import Releases
from skerry.engines.remote.replica import Release, Replica, within
from skerry.engines.remote.server import Piece, ServerError
from skerry.engines.weights import Weights
from skerry.errors import RunError
from skerry.kernels.report import KernelReport
from skerry.records import Turn, derive_seed

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CHECK_SECONDS = 2.0
TRIES = 4  # of one request, on each replica
REMEMBERED_GROUPS = 2**16


class RemoteEngine:
    """The `Engine` in front of vLLM or SGLang servers. It routes requests, and keeps each replica up to date.

    `load_seconds` bounds one load of weights, and `patience` the time in which no replica is up.
    """

    colocated = False
    kernel_report = KernelReport(("sampling: the servers choose their own kernels",))

    def __init__(
        self,
        replicas: Sequence[Replica],
        releases: Releases,
        tokenizer: PreTrainedTokenizerBase,
        limit: ContextLimit,
        load_seconds: float,
        patience: float,
        on_failure: Callable[[RunError], None],
        notice: Callable[[str], None],
    ) -> None:
        self.capacity = limit.tokens
        self._replicas = replicas
        self._releases = releases
        self._tokenizer = tokenizer
        self._limit = limit
        self._load_seconds = load_seconds
        self._patience = patience
        self._on_failure = on_failure
        self._notice = notice

        self._release: Release | None = None  # the present weights
        self._homes: OrderedDict[int, Replica] = OrderedDict()  # by group, least recently used first
        self._down: dict[Replica, str] = {}  # with the causes
        self._last_up = 0.0  # when a replica last answered
        self._failure: RunError | None = None
        self._changed = asyncio.Condition()  # a replica has come up or gone down, or the engine has failed
        self._new_release = {replica: asyncio.Event() for replica in replicas}
        self._keepers: list[asyncio.Task[None]] = []

    async def generate(self, request: Request) -> Turn:
        """Sample a turn, in as many pieces as new weights and failing servers cut it into."""
        ids: list[int] = []
        logprobs: list[float] = []
        versions: list[int] = []
        failures = 0
        while True:
            replica, release = await self._route(request.group)
            try:
                piece = await self._sample_piece(replica, request, ids)
            except ServerError as error:
                failures += 1
                if failures >= TRIES * len(self._replicas):
                    cause = f"A request failed {failures} times. {replica.server.url}: {error}"
                    raise await self.fail(cause) from None
                if replica.release is release:
                    await self._mark_down(replica, error)
                continue

            # The end is found here, since a server has stop ids of its own and sees no stop string across two pieces.
            for token, logprob in zip(piece.ids, piece.logprobs, strict=True):
                ids.append(token)
                logprobs.append(logprob)
                versions.append(release.version)
                if finish := finish_reason(ids, len(ids), request.sampling, self._tokenizer):
                    return Turn(request.context, ids, logprobs, versions, finish)

    async def yield_device(self) -> None:
        """Servers go on sampling."""

    async def load(self, weights: Weights | None, version: int) -> None:
        if weights:
            await self.serve(await self._releases.make(weights, version))
            self._releases.prune()

    async def serve(self, release: Release) -> None:
        """Sample from this release from now on. Returns when each replica has it or is down, and one has it."""
        self._release = release
        self._last_up = asyncio.get_running_loop().time()
        is_first = not self._keepers
        if is_first:
            self._keepers = [asyncio.create_task(self._keep_up_to_date(replica)) for replica in self._replicas]
        for event in self._new_release.values():
            event.set()

        def is_served() -> bool:
            ready = self._ready()
            return bool(ready) and all(replica in ready or replica in self._down for replica in self._replicas)

        await self._until(is_served)
        if is_first:
            self.capacity = self._limit.settle(self._ready(), self._notice)

    async def fail(self, cause: str) -> RunError:
        """End the engine, and return the error that every request now raises."""
        self._failure = self._failure or RunError(f"The engine failed. {cause}")
        self._on_failure(self._failure)
        await self._notify()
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

    async def _sample_piece(self, replica: Replica, request: Request, sampled: list[int]) -> Piece:
        """The tokens that follow those `sampled` so far."""
        room = replica.context_tokens - len(request.context) - len(sampled)
        if room < 1:
            raise await self.fail(f"An episode has outgrown its server. {self._limit.shortfall(replica)}")
        max_new_tokens = min(room, request.sampling.max_new_tokens - len(sampled))
        sampling = dataclasses.replace(request.sampling, max_new_tokens=max_new_tokens)
        piece = await replica.generate(request.context + sampled, sampling, derive_seed(request.seed, len(sampled)))
        if len(piece.ids) != len(piece.logprobs) or not (piece.ids or piece.was_aborted):
            raise ServerError(f"it gave {len(piece.ids)} tokens and {len(piece.logprobs)} log-probs")
        return piece

    def _ready(self) -> list[Replica]:
        """The replicas that hold the present weights."""
        return [replica for replica in self._replicas if replica.release and replica.release is self._release]

    async def _route(self, group: int) -> tuple[Replica, Release]:
        """The replica for a request. A group stays where its prefixes are cached, and waits while that one loads."""

        def can_be_routed() -> bool:
            home = self._homes.get(group)
            return home in self._ready() if home and home.release else bool(self._ready())

        await self._until(can_be_routed)
        ready = self._ready()
        home = self._homes.pop(group, None)
        if home is None or home not in ready:
            # The least busy, and among equals the one that has waited longest for a group.
            recent = list(itertools.islice(reversed(self._homes.values()), len(self._replicas)))
            home = min(ready, key=lambda replica: (len(replica.calls), recent.count(replica)))
        self._homes[group] = home
        if len(self._homes) > REMEMBERED_GROUPS:
            self._homes.popitem(last=False)
        assert home.release is not None
        return home, home.release

    async def _keep_up_to_date(self, replica: Replica) -> None:
        """Watch one replica, and bring it to the present weights whenever it lacks them."""
        clock = asyncio.get_running_loop().time
        url = replica.server.url
        while (release := self._release) and not self._failure:
            self._new_release[replica].clear()
            try:
                await self._check_or_update(replica, release)
                self._last_up = clock()
                await self._notify()
            except ServerError as error:
                if error.is_refusal and release is self._release:
                    await self.fail(f"{url}: {error}")
                await self._mark_down(replica, error)
            except Exception as error:
                await self.fail(f"{url}: {error!r}. Is it the kind of server that engine.backend names?")

            if len(self._down) == len(self._replicas) and clock() > self._last_up + self._patience:
                causes = " ".join(f"{down.server.url}: {cause}." for down, cause in self._down.items())
                await self.fail(f"No server was up for {self._patience:g} s. {causes}")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._new_release[replica].wait(), CHECK_SECONDS)

    async def _check_or_update(self, replica: Replica, release: Release) -> None:
        if replica.release is release:
            await replica.check(release)
            return
        await within(self._load_seconds, replica.take(release))
        if self._down.pop(replica, None) and release.version:
            self._notice(f"The engine at {replica.server.url} is up, with version {release.version}.")

    async def _mark_down(self, replica: Replica, error: ServerError) -> None:
        if replica.release:
            self._notice(f"The engine at {replica.server.url} is down ({error}). Its requests move on.")
        self._down[replica] = str(error)
        replica.mark_down()
        await self._notify()

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Wait until `condition` holds. Raises if the engine has failed."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._failure or condition())
        if self._failure:
            raise self._failure

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()
