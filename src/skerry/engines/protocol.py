"""What every engine offers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from skerry.engines.weights import Weights
from skerry.records import Turn


@dataclass(frozen=True, slots=True)
class Sampling:
    """How tokens are drawn and when a turn ends. A temperature of 0 is greedy."""

    max_new_tokens: int
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    stop_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    is_for_training: bool = False


@dataclass(frozen=True, slots=True)
class Request:
    context: list[int]
    sampling: Sampling
    seed: int
    images: Mapping[str, bytes] = field(default_factory=dict)  # by digest: see images.py
    group: int = 0  # equal for requests that are likely to share a prefix


def finish_of(tokens: list[int], sampled: int, sampling: Sampling, tokenizer: Any) -> Literal["stop", "length"] | None:
    """Whether a turn ends with the last of `tokens`, of which the last `sampled` are its own."""
    if tokens[-1] in sampling.stop_ids:
        return "stop"
    if sampling.stop:
        # A token is at least one byte. One more, because decoding may strip a leading space.
        reach = min(sampled, max(len(stop.encode()) for stop in sampling.stop) + 1)
        tail = tokenizer.decode(tokens[-reach:], clean_up_tokenization_spaces=False)
        if any(stop in tail for stop in sampling.stop):
            return "stop"
    return "length" if sampled >= sampling.max_new_tokens else None


class Engine(Protocol):
    @property
    def colocated(self) -> bool:
        """Whether it takes turns with the trainer on one device."""

    @property
    def capacity(self) -> int:
        """The run's limit on the tokens in a context and its reply. No cache's size lowers it."""

    async def generate(self, request: Request) -> Turn:
        """Sample one turn. Cancelling the call frees what it holds. An engine's failure raises `RunError`."""

    async def yield_device(self) -> None:
        """If colocated, stop sampling and free the cache until the next `load`."""

    async def load(self, weights: Weights | None, version: int) -> None:
        """Take new weights, or keep its own, and drop the cache. Unfinished turns go on under the new version.

        Cancelling this or `yield_device` leaves the trainer fit for its next call. The engine may then be of no more
        use, but it returns no token of half-loaded weights.
        """
