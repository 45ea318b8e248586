"""The trainer's present weights, in each of the forms that an engine may ask for."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from skerry.attention.shared_prefix import Prefilled

Prefill = Callable[..., "Prefilled | None"]  # see `Policy.prefill`


class Weights(Protocol):
    """What an engine loads. `TrainerClient.weights()` gives one."""

    @property
    def can_be_lent(self) -> bool:
        """Whether the trainer is in this process, which `lent` and `prefiller` need."""

    async def lent(self) -> list[tuple[str, Tensor]]:
        """The trainer's own tensors, by name."""

    async def prefiller(self) -> Prefill | None:
        """The trainer's forward of a prefix, if the engine may take its keys and values."""

    async def in_parts(self, read: Callable[[Path], Awaitable[None]]) -> None:
        """Call `read` on one small safetensors file after another."""

    async def save_model(self, folder: Path, precision: str) -> None:
        """Write the model, with its adapter merged in if it has one."""

    async def save_adapter(self, folder: Path) -> None:
        """Write the LoRA adapter alone."""

    async def send(self, url: str, precision: str, workers: int, reconnect: bool, timeout: float) -> None:
        """Send the model to the `workers` of a vLLM server, by NCCL."""

    async def logprobs(self, ids: list[int]) -> list[float]:
        """The trainer's log-prob of each token after the first, to check a server against."""
