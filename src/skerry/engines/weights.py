"""The trainer's present weights, in each of the forms that an engine may ask for."""

from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skerry.runtime.hosts import Host

if TYPE_CHECKING:
    from torch import Tensor


class Weights:
    """With `frozen_too`, a trainer in this process also lends what it does not train."""

    def __init__(self, trainer: Host, frozen_too: bool = False) -> None:
        self._trainer, self._frozen_too = trainer, frozen_too
        self.are_lent = trainer.in_process  # the trainer's own tensors, and no copies

    async def parts(self) -> AsyncIterator[list[tuple[str, "Tensor"]]]:
        if self.are_lent:
            yield await self._trainer.call("weights", self._frozen_too)
            return
        start = 0
        while part := await self._trainer.call("outlet", "part", start):
            yield part
            start += len(part)

    async def save(self, folder: Path, precision: str) -> None:
        """The model, or with LoRA its adapter."""
        await self._trainer.call("outlet", "save", folder, precision)

    async def send(self, url: str, *how: Any) -> None:
        await self._trainer.call("outlet", "send", url, *how)

    async def logprobs(self, ids: list[int]) -> list[float]:
        return await self._trainer.call("outlet", "logprobs", ids)
