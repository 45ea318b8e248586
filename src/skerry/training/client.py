"""The run's handle on the trainer, the same for one process and for several ranks."""

import asyncio
import functools
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import torch

from skerry.algorithms.algorithm import Algorithm
from skerry.config import Config, TrainerConfig
from skerry.engines.weights import Weights
from skerry.models.loading import choose_device
from skerry.models.matrices import Matrices
from skerry.models.policy import Packed, Policy
from skerry.training.chat_files import ChatFiles
from skerry.training.distributed import launch
from skerry.training.distributed.rank_group import RankGroup
from skerry.training.distributed.ranks import ALONE, Ranks
from skerry.training.micro_batches import BackwardResult, MicroBatch, ModelName, Scores, TrainedModel, TrainerInfo
from skerry.training.models import Specs
from skerry.training.trainer import Trainer
from skerry.training.transport import Call, LocalTransport, TrainerFactory, Transport
from skerry.training.weight_sender import TrainerWeights, WeightSender
from skerry.workers.rpc import Callback, RpcClient
from skerry.workers.stop_signal import StopSignal


class TrainerClient:
    """Calls the `Trainer` of every rank. `start_trainer` makes one, and step.py trains with it.

    Where a call takes micro-batches or returns their results, there is a list of them for each rank.
    """

    def __init__(
        self,
        transport: Transport,
        executor: Executor,
        sender: RpcClient[WeightSender],
        info: TrainerInfo,
        micro_batch_tokens: int | None,
    ) -> None:
        self.info = info
        self.micro_batch_tokens = micro_batch_tokens
        self._transport = transport
        self._executor = executor
        self._sender = sender
        self._is_mid_step = False  # whether a step has begun to change the weights, and has not ended

    @classmethod
    async def connect(cls, transport: Transport, executor: Executor, config: TrainerConfig) -> TrainerClient:
        """The client of a trainer that has been built. `executor` is the thread for this process's tensor work."""
        sender = await _Attached.build(transport, WeightSender)
        info = await transport.broadcast(Call(Trainer.describe))
        return cls(transport, executor, sender, info, config.micro_batch_tokens)

    def has(self, model: ModelName) -> bool:
        return model in self.info.packing

    async def forward(self, model: ModelName, micro_batches: Sequence[Sequence[Packed]]) -> list[list[Scores]]:
        """Score the target tokens with a model."""
        may_stop = not self._is_mid_step
        return await self._transport.scatter([Call(Trainer.forward, model, own, may_stop) for own in micro_batches])

    async def forward_backward(
        self, model: TrainedModel, micro_batches: Sequence[Sequence[MicroBatch]]
    ) -> list[BackwardResult]:
        """Add the loss's gradient to the model's."""
        may_stop = not self._is_mid_step
        calls = [Call(Trainer.forward_backward, model, own, may_stop) for own in micro_batches]
        return await self._transport.scatter(calls)

    async def optim_step(self, model: TrainedModel, lr: float) -> float:
        """Apply the gradient unless it is not finite, and return its norm.

        From now until `end_step`, the weights are those of no whole step. So a stop waits, and nothing is saved.
        """
        self._is_mid_step = True
        return await self._transport.broadcast(Call(Trainer.optim_step, model, lr))

    async def end_step(self) -> None:
        self._is_mid_step = False
        if not self._transport.in_process:
            await self._transport.broadcast(Call(Trainer.release_memory))

    async def prepare[**Arguments, Result](
        self, work: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Do a step's own work, such as packing, off the event loop, which serves rollouts meanwhile."""
        return await asyncio.wrap_future(self._executor.submit(work, *args, **kwargs))

    def weights(self) -> Weights:
        """The policy's present weights, for an engine."""
        # A critic needs the memory that a prefix's activations would hold.
        return TrainerWeights(self._sender, 0 if self.has("critic") else self.info.packing["policy"].room.keeping)

    async def matrices(self) -> Matrices | None:
        """The policy's large matrices, if it is in this process: an engine here is built on them."""
        return await self._sender.call(WeightSender.lend_matrices) if self._sender.in_process else None

    async def measure_room(self) -> None:
        """Size the micro-batches anew, by the memory that is free now."""
        self.info = await self._transport.broadcast(Call(Trainer.describe))

    async def attach[Target](self, factory: Callable[[Policy, Ranks], Target]) -> RpcClient[Target]:
        """Build an object beside the policy on every rank. All ranks run a call, and the first one's result counts."""
        return await _Attached.build(self._transport, factory)

    async def is_between_steps(self) -> bool:
        """False if a step failed after it had begun to change the weights. It raises if a rank has failed."""
        await self._transport.ping()
        return not self._is_mid_step

    async def save_checkpoint(self, folder: Path, chat_files: ChatFiles) -> None:
        """Write all that a resume needs of the trainer."""
        await self._transport.broadcast(Call(Trainer.save, folder, chat_files))

    async def export_adapter(self, folder: Path, chat_files: ChatFiles) -> None:
        """Write the adapter, with its tokenizer."""
        await self._transport.broadcast(Call(Trainer.export_adapter, folder, chat_files))

    async def export(self, folder: Path, chat_files: ChatFiles, precision: str) -> None:
        """Write the whole model, with any adapter merged in."""
        await self._transport.broadcast(Call(Trainer.export, folder, chat_files, precision))


class _Attached[Target](RpcClient[Target]):
    """The handle on an object that lives beside the policy on every rank."""

    alive = True

    def __init__(self, transport: Transport, key: int) -> None:
        self.in_process = transport.in_process
        self._transport = transport
        self._key = key

    @staticmethod
    async def build(transport: Transport, factory: Callable[[Policy, Ranks], Target]) -> _Attached[Target]:
        return _Attached(transport, await transport.broadcast(Call(Trainer.attach, factory)))

    async def close(self) -> None:
        await self._transport.broadcast(Call(Trainer.detach, self._key))

    async def _invoke(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], callback: Callback | None) -> Any:
        if callback is not None:
            raise TypeError("An object on the trainer's ranks takes no callback.")
        method = operator.methodcaller(name, *args, **kwargs)
        return await self._transport.broadcast(Call(Trainer.call_attached, self._key, method))


async def start_trainer(
    config: Config,
    specs: Specs,
    algorithm: Algorithm,
    checkpoint: Path | None,
    stack: AsyncExitStack,
    executor: Executor,
    stop_signal: StopSignal,
) -> TrainerClient:
    """Load the models, here or on ranks as the settings say, and resume from `checkpoint` if there is one.

    The trainer ends with `stack`. `executor` is the thread that does this process's tensor work. Once `stop_signal`
    is set, a step gives up between micro-batches, as long as the weights are unchanged.
    """
    factory = functools.partial(
        Trainer,
        specs,
        config.trainer,
        algorithm,
        config.optimizer,
        config.rollout.temperature,
        config.critic.clip,
        checkpoint,
    )
    transport: Transport
    if launch.is_sharded(config.trainer):
        transport = await _start_ranks(factory, config.trainer, specs.policy.device, stack, executor, stop_signal)
    else:
        trainer = await asyncio.wrap_future(executor.submit(factory, ALONE, stop_signal.check))
        transport = LocalTransport(executor, trainer)
        stack.callback(transport.close)
    return await TrainerClient.connect(transport, executor, config.trainer)


async def _start_ranks(
    factory: TrainerFactory,
    config: TrainerConfig,
    first_device: str,
    stack: AsyncExitStack,
    executor: Executor,
    stop_signal: StopSignal,
) -> RankGroup:
    if first_device != "cpu":
        last = (torch.device(first_device).index or 0) + launch.ranks_here(config) - 1
        choose_device(f"cuda:{last}", "The last rank's device")

    threads = await asyncio.wrap_future(executor.submit(torch.get_num_threads))
    group = await RankGroup.start(config, threads, stack, executor, stop_signal)
    await group.build(factory, first_device)
    return group
