"""One server, and what it is known to hold."""

import asyncio
import contextlib
import statistics
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from skerry.engines.protocol import Sampling
from skerry.engines.remote.server import Piece, Server, ServerError

POLL_SECONDS = 0.05
HEALTH_SECONDS = 30
MAX_GAP = {16: 0.25, 32: 0.01}  # a mean gap in log-probs that rounding to that many bits does not explain
FP32_GAP = 1e-3  # a gap that only 32 bits on both sides give
VISIBLE_CHANGE = 0.01  # a change in the trainer's that a server in bf16 must show too


@dataclass(frozen=True)
class Release:
    """One version of the policy, ready for servers to take."""

    label: str
    version: int
    model: str | None = None
    adapter: str | None = None
    send: Callable[[Server, bool], Awaitable[None]] | None = None  # in place of a path; told if the server is new
    probe: tuple[list[int], list[float]] | None = None  # some tokens, and their log-probs by the trainer


class Replica:
    """A server, with its running calls and the release that it holds."""

    def __init__(self, server: Server, temperature: float) -> None:
        self.server = server
        self._temperature = temperature
        self.release: Release | None = None  # None while it is down
        self.context_tokens = 0  # the most in a prompt and its reply, as it said when it last came up
        self.has_come_up = False  # since it was last started
        self._max_gap = MAX_GAP[16]
        self.calls: set[asyncio.Task[Piece]] = set()
        self._last_change: tuple[list[float], list[float]] | None = None  # its probe then, and the trainer's

    async def generate(self, context: list[int], sampling: Sampling, seed: int) -> Piece:
        call = asyncio.create_task(self.server.generate(context, sampling, seed))
        self.calls.add(call)
        try:
            await asyncio.wait([call])
            if call.cancelled():
                raise ServerError("it went down")
            return call.result()
        finally:
            self.calls.discard(call)
            call.cancel()

    def mark_down(self) -> None:
        """Forget what it holds, and fail its running calls."""
        self.release = None
        self._last_change = None
        self._max_gap = MAX_GAP[16]
        for call in self.calls:
            call.cancel()

    async def check(self, release: Release) -> None:
        """Raise unless the server is up and still holds the release."""
        if await within(HEALTH_SECONDS, self.server.label()) != release.label:
            raise ServerError("it has restarted, or another run is using it")

    async def take(self, release: Release) -> None:
        """Load a release. Running requests first return what they have, so that no token is of two versions."""
        server = self.server
        is_new = self.release is None
        if is_new:
            self.context_tokens = await within(HEALTH_SECONDS, server.connect())
            self.has_come_up = True
        await server.abort()
        while self.calls:  # one may have been on its way
            _, still_running = await asyncio.wait(self.calls, timeout=POLL_SECONDS)
            if still_running:
                await server.abort()
            await asyncio.sleep(0)
        if server.adapter:
            with contextlib.suppress(ServerError):  # a restart has unloaded it already
                await server.unload_adapter(server.adapter)
            server.adapter = None
        if release.send:
            await release.send(server, is_new)
        if release.model:
            await server.load_model(release.model)
        if release.adapter:
            await server.load_adapter(release.label, release.adapter)
            server.adapter = release.label
        while not await server.clear_cache():
            await asyncio.sleep(POLL_SECONDS)
        if release.probe:
            ids, expected = release.probe
            self._verify(await server.logprobs(ids), expected)
        if is_new and self._temperature != 1:
            await server.check_temperature()
        await server.set_label(release.label)
        self.release = release

    def _verify(self, found: list[float], expected: list[float]) -> None:
        """Raise unless the server's log-probs are the trainer's.

        One update is too small to tell from rounding, so the server's must also change when the trainer's have.
        """
        if not (gap := _gap(found, expected)) <= self._max_gap:
            cause = f"its log-probs are {gap:.2f} from the trainer's. It serves another model, or loaded only a part."
            raise ServerError(f"it does not have the trainer's weights: {cause}", is_refusal=True)
        self._max_gap = MAX_GAP[32] if gap < FP32_GAP else self._max_gap
        if not self._last_change or found != self._last_change[0]:
            self._last_change = found, expected
        elif _gap(expected, self._last_change[1]) > VISIBLE_CHANGE:
            raise ServerError("it reported a load, but still has the earlier weights.", is_refusal=True)


def _gap(first: list[float], second: list[float]) -> float:
    return statistics.fmean(abs(a - b) for a, b in zip(first, second, strict=True))


async def within[T](seconds: float, work: Awaitable[T]) -> T:
    """Await a server's answer for at most this long."""
    try:
        return await asyncio.wait_for(work, seconds)
    except TimeoutError:
        raise ServerError(f"it gave no answer in {seconds:g} s") from None
