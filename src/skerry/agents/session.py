"""One episode's conversation with the model. It alone turns messages into tokens."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from skerry.agents.rendering import Renderer
from skerry.engines.protocol import Engine, Request, Sampling
from skerry.records import Episode, Message, Turn, derive_seed


class ContextOverflow(Exception):
    """The messages leave no room for a reply."""


@dataclasses.dataclass(frozen=True)
class Sampler:
    """The model as sessions see it."""

    engine: Engine
    renderer: Renderer
    sampling: Sampling
    max_context_tokens: int


class Session:
    """`seed` is equal across a group, so that siblings get the same problem. `sampling_seed` is this episode's own."""

    def __init__(self, sampler: Sampler, seed: int, sampling_seed: int) -> None:
        self.seed, self.episode = seed, Episode()
        self._sampler, self._sampling_seed = sampler, sampling_seed
        self._calls = self._waiting = 0
        self._clock: asyncio.Timeout | None = None
        self._seconds_left = 0.0

    async def chat(self, messages: list[Message]) -> str:
        """Sample the assistant's next turn, and return its text."""
        sampler, messages = self._sampler, list(messages)
        self.episode.messages = messages
        context = sampler.renderer.encode(messages)
        room = sampler.max_context_tokens - len(context)
        if room < 1:
            raise ContextOverflow(
                f"A prompt has {len(context)} tokens, which leaves no room for a reply within the limit of "
                f"{sampler.max_context_tokens} (rollout.max_context_tokens, engine.cache_tokens or the model's own)."
            )
        sampling = sampler.sampling
        if room < sampling.max_new_tokens:
            sampling = dataclasses.replace(sampling, max_new_tokens=room)
        self._calls += 1
        with self._clock_stopped():
            turn = await sampler.engine.generate(
                Request(context, sampling, derive_seed(self._sampling_seed, self._calls))
            )
        text = self._text(turn)
        self.episode.turns.append(turn)
        self.episode.messages = [*messages, {"role": "assistant", "content": text}]
        return text

    @asynccontextmanager
    async def deadline(self, seconds: float) -> AsyncIterator[asyncio.Timeout]:
        """Bound the episode's own time. Its waits for the engine, which may be paused for training, do not count."""
        async with asyncio.timeout(seconds) as self._clock:
            try:
                yield self._clock
            finally:
                self._clock = None

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        now = asyncio.get_running_loop().time
        if self._clock and not self._clock.expired() and (due := self._clock.when()) is not None:
            self._seconds_left = due - now()
            self._clock.reschedule(None)
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1
            if self._clock and not self._clock.expired() and not self._waiting:
                self._clock.reschedule(now() + self._seconds_left)

    def _text(self, turn: Turn) -> str:
        """Without a stop id, and without what the last token holds beyond a stop string."""
        sampling = self._sampler.sampling
        text = self._sampler.renderer.decode(
            turn.ids[:-1] if turn.ids[-1:] and turn.ids[-1] in sampling.stop_ids else turn.ids
        )
        return text[: min((text.index(stop) + len(stop) for stop in sampling.stop if stop in text), default=None)]
