"""The trainer's present weights, in each of the forms that an engine may ask for."""

import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skerry.runtime.hosts import Host

if TYPE_CHECKING:
    from torch import Tensor

Prefill = Callable[..., list["Tensor"]]  # see `Policy.prefill`


class Weights:
    """With `frozen_too`, a trainer in this process also lends what it does not train."""

    def __init__(self, trainer: Host, frozen_too: bool = False) -> None:
        self._trainer, self._frozen_too = trainer, frozen_too
        self.can_be_lent = trainer.in_process

    async def lent(self) -> list[tuple[str, "Tensor"]]:
        return await self._trainer.call("weights", self._frozen_too)

    async def prefiller(self) -> Prefill | None:
        return await self._trainer.call("prefiller")

    async def in_parts(self, read: Callable[[Path], Awaitable[None]]) -> None:
        """One small file after another. Through a pipe they would take several times as long."""
        with tempfile.TemporaryDirectory(prefix="skerry-weights-") as folder:
            start, path = 0, Path(folder, "part.safetensors")
            while count := await self._trainer.call("outlet", "write_part", start, path):
                await read(path)
                start += count

    async def save(self, folder: Path, precision: str) -> None:
        """The model, or with LoRA its adapter."""
        await self._trainer.call("outlet", "save", folder, precision)

    async def send(self, url: str, *how: Any) -> None:
        await self._trainer.call("outlet", "send", url, *how)

    async def logprobs(self, ids: list[int]) -> list[float]:
        return await self._trainer.call("outlet", "logprobs", ids)
