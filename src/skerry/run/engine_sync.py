"""The engine as the training loop sees it."""

from skerry.engines.protocol import Engine
from skerry.engines.weights import Weights
from skerry.workers.stop_signal import StopSignal


class EngineSync:
    """Takes turns with the engine, and gives it new weights. A stop cuts either short.

    SFT and a replay have no engine, and for them this does nothing.
    """

    def __init__(self, engine: Engine | None, stop_signal: StopSignal) -> None:
        self._engine = engine
        self._stop_signal = stop_signal

    @property
    def is_colocated(self) -> bool:
        return self._engine is None or self._engine.colocated

    async def yield_device(self) -> None:
        """See `Engine.yield_device`."""
        if self._engine:
            await self._stop_signal.guard(self._engine.yield_device())

    async def load(self, weights: Weights, version: int) -> None:
        """See `Engine.load`."""
        if self._engine:
            await self._stop_signal.guard(self._engine.load(weights, version))
