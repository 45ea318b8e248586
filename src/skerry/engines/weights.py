"""The trainer's present weights, in each of the forms that an engine may ask for."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skerry.workers.rpc import RpcClient

if TYPE_CHECKING:
    from torch import Tensor

Prefill = Callable[..., list["Tensor"]]  # see `Policy.prefill`


class Weights:
    """With `frozen_too`, a trainer in this process also lends what it does not train."""

    def __init__(self, trainer: RpcClient[Any], frozen_too: bool = False) -> None:
        self._trainer, self._frozen_too = trainer, frozen_too
        self.can_be_lent = trainer.in_process

    async def lent(self) -> list[tuple[str, "Tensor"]]:
        return await self._trainer.call_by_name("weights", self._frozen_too)

    async def prefiller(self) -> Prefill | None:
        return await self._trainer.call_by_name("prefiller")

    async def in_parts(self, read: Callable[[Path], Awaitable[None]]) -> None:
        """One small file after another. Through a pipe they would take several times as long."""
        with tempfile.TemporaryDirectory(prefix="skerry-weights-") as folder:
            start, path = 0, Path(folder, "part.safetensors")
            while count := await self._write_files("write_part", start, path):
                await read(path)
                start += count

    async def save_model(self, folder: Path, precision: str) -> None:
        """With its adapter merged in, if it has one."""
        await self._write_files("save_model", folder, precision)

    async def save_adapter(self, folder: Path) -> None:
        await self._write_files("save_adapter", folder)

    async def send(self, url: str, *how: Any) -> None:
        await self._trainer.call_by_name("outlet", "send", url, *how)

    async def logprobs(self, ids: list[int]) -> list[float]:
        return await self._trainer.call_by_name("outlet", "logprobs", ids)

    async def _write_files(self, method: str, *args: Any) -> Any:
        """Have the trainer write into a folder. If this is cancelled, it still waits until the trainer is done.

        The caller removes the folder next. The first rank would then fail alone, and no checkpoint could follow.
        """
        writing = asyncio.create_task(self._trainer.call_by_name("outlet", method, *args))
        try:
            return await asyncio.shield(writing)
        except asyncio.CancelledError:
            await asyncio.gather(writing, return_exceptions=True)
            raise
