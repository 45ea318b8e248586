"""What every engine offers."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from skerry.records import Turn

if TYPE_CHECKING:
    from torch import Tensor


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


@dataclass(frozen=True, slots=True)
class Request:
    context: list[int]
    sampling: Sampling
    seed: int
    images: Mapping[str, bytes] = field(default_factory=dict)  # by digest: see images.py


class Engine(Protocol):
    @property
    def colocated(self) -> bool:
        """Whether it takes turns with the trainer on one device."""

    async def generate(self, request: Request) -> Turn:
        """Sample one turn. Cancelling the call frees what it holds. An engine's failure raises `RunError`."""

    async def yield_device(self) -> None:
        """If colocated, stop sampling and free the cache until the next `load`."""

    async def load(self, weights: Iterable[tuple[str, "Tensor"]], version: int) -> None:
        """Replace the named weights and drop the cache. Unfinished turns go on under the new version."""
