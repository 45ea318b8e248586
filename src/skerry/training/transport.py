"""How a call reaches the trainer. It is all that differs between one process and several ranks."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Concatenate, Protocol

if TYPE_CHECKING:
    from skerry.training.distributed.ranks import Ranks
    from skerry.training.trainer import Trainer


StopCheck = Callable[[], None]  # raises if the run is to stop
TrainerFactory = Callable[["Ranks", StopCheck], "Trainer"]


class Call[Target, Result]:
    """A method with its arguments, as in `Call(Trainer.optim_step, "policy", lr)`. mypy checks them, and it pickles."""

    def __init__[**Arguments](
        self,
        method: Callable[Concatenate[Target, Arguments], Result],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> None:
        self._method: Callable[..., Result] = method
        self._args = args
        self._kwargs = kwargs

    def __call__(self, target: Target) -> Result:
        return self._method(target, *self._args, **self._kwargs)


class Transport(Protocol):
    """Carries calls to the `Trainer` of each rank. The ranks run a call together, and one call at a time."""

    @property
    def in_process(self) -> bool:
        """Whether the trainer is in the run's own process, so that results may be its own tensors."""

    async def scatter[Result](self, calls: Sequence[Call[Trainer, Result]]) -> list[Result]:
        """Run one call on each rank, and return each rank's result."""

    async def broadcast[Result](self, call: Call[Trainer, Result]) -> Result:
        """Run the same call on every rank, and return the first rank's result."""

    async def ping(self) -> None:
        """Raise if a rank has failed."""


class LocalTransport:
    """A trainer in the run's own process, which works on the thread of `executor`."""

    in_process = True

    def __init__(self, executor: Executor, trainer: Trainer) -> None:
        self._executor = executor
        self._trainer = trainer

    async def scatter[Result](self, calls: Sequence[Call[Trainer, Result]]) -> list[Result]:
        [call] = calls
        return [await self.broadcast(call)]

    async def broadcast[Result](self, call: Call[Trainer, Result]) -> Result:
        return await asyncio.wrap_future(self._executor.submit(call, self._trainer))

    async def ping(self) -> None:
        """The run's own process cannot fail alone."""

    def close(self) -> None:
        """Free the models, even if an exception's traceback still refers to the run."""
        del self._trainer
