"""The interface of an engine, which samples the model's turns.

There are two: embedded/ runs the model in Skerry itself, and remote/ calls vLLM or SGLang servers.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from skerry.engines.weights import Weights
from skerry.kernels.report import KernelReport
from skerry.records import Finish, Turn

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True, slots=True)
class Sampling:
    """How tokens are drawn and when a turn ends, like vLLM's `SamplingParams`."""

    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    stop_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()  # strings that end the turn
    is_for_training: bool = False  # if so, the trainer will need a forward pass over this context too


@dataclass(frozen=True, slots=True)
class Request:
    """A request for one turn."""

    context: list[int]  # the token ids that the model reads
    sampling: Sampling
    seed: int
    images: Mapping[str, bytes] = field(default_factory=dict)  # the files by digest: see chat/images.py
    group: int = 0  # equal for requests that are likely to share a prefix


class Engine(Protocol):
    """Samples turns, and takes new weights while it does."""

    @property
    def colocated(self) -> bool:
        """Whether it takes turns with the trainer on one device."""

    @property
    def capacity(self) -> int:
        """The run's limit on the tokens in a context and its reply. No cache's size lowers it."""

    @property
    def kernel_report(self) -> KernelReport:
        """Which kernels it samples with."""

    async def generate(self, request: Request) -> Turn:
        """Sample one turn. Cancelling the call frees what it holds. If the engine fails, this raises `RunError`."""

    async def yield_device(self) -> None:
        """If colocated, stop sampling and free the KV cache until the next `load`."""

    async def load(self, weights: Weights | None, version: int) -> None:
        """Take new weights, or with None keep its own, and drop the KV cache. Unfinished turns go on as `version`.

        Cancelling this or `yield_device` leaves the trainer fit for its next call. The engine may then be of no more
        use, but it returns no token of half-loaded weights.
        """


def finish_reason(
    tokens: list[int], sampled: int, sampling: Sampling, tokenizer: PreTrainedTokenizerBase
) -> Finish | None:
    """Why a turn ends with the last of `tokens`, or None if it goes on. The last `sampled` tokens are the turn's."""
    if tokens[-1] in sampling.stop_ids:
        return "stop"

    if sampling.stop:
        # A token is at least one byte. One more is read, because decoding may strip a leading space.
        longest_stop = max(len(stop.encode()) for stop in sampling.stop)
        reach = min(sampled, longest_stop + 1)
        tail = tokenizer.decode(tokens[-reach:], clean_up_tokenization_spaces=False)
        if any(stop in tail for stop in sampling.stop):
            return "stop"

    return "length" if sampled >= sampling.max_new_tokens else None
