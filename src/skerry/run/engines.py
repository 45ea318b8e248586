"""Starts the embedded engine where the settings put it: on the trainer's thread, or in a process of its own."""

import asyncio
import dataclasses
import os
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import AsyncExitStack

import torch
from transformers import PreTrainedTokenizerBase

from skerry.config import Config, EngineConfig
from skerry.engines.embedded.engine import EmbeddedEngine
from skerry.engines.embedded.scheduler import BatchScheduler
from skerry.engines.protocol import Engine
from skerry.errors import RunError
from skerry.models.loading import ModelSpec, choose_device, choose_precision
from skerry.models.matrices import Matrices
from skerry.training.distributed.launch import ranks_here
from skerry.workers.rpc import ProcessClient, RpcClient, ThreadClient, WorkerDied, WorkerError
from skerry.workers.stop_signal import StopSignal


@dataclasses.dataclass(frozen=True)
class RunContext:
    """What every part of a run is started with."""

    stack: AsyncExitStack  # closes the parts when the run ends
    device: Executor  # the thread that does this process's tensor work
    stop_signal: StopSignal  # set by a part that fails
    notice: Callable[[str], None]  # tells the user something


async def start_embedded(
    config: Config,
    spec: ModelSpec,
    tokenizer: PreTrainedTokenizerBase,
    version: int,
    context: RunContext,
    lent: Matrices | None = None,
) -> Engine:
    """Load the model of `spec` into an embedded engine. Its tokens carry `version` until the first `load`.

    A colocated one is built on the `lent` matrices.
    """
    core: RpcClient[BatchScheduler]
    if config.engine.placement == "colocated":
        core = await ThreadClient.start(context.device, BatchScheduler, spec, config.engine, tokenizer, version, lent)
    else:
        core = await _start_partitioned(config, spec, tokenizer, version, context)
    context.stack.push_async_callback(core.close)

    info = await core.call(BatchScheduler.describe)
    if info.why_unshared:
        context.notice(f"This model runs on its own forward and shares no prefixes, because {info.why_unshared}.")

    if info.kernel_report.fallback:
        context.notice(f"In the engine, {info.kernel_report.fallback}")
    engine = EmbeddedEngine(core, info, context.stop_signal.set)
    context.stack.callback(engine.close)
    return engine


def spare_gpus(config: Config, spec: ModelSpec) -> list[int]:
    """The GPUs of this machine that come after the trainer's."""
    trainers_first = torch.device(spec.device).index or 0
    return list(range(trainers_first + ranks_here(config.trainer), torch.cuda.device_count()))


async def _start_partitioned(
    config: Config, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, version: int, context: RunContext
) -> RpcClient[BatchScheduler]:
    """Start the core in a process of its own. If it and the trainer are both on the CPU, they split the cores."""
    device = choose_device(_partitioned_device(config, spec), "engine.device")

    threads = await asyncio.wrap_future(context.device.submit(torch.get_num_threads))
    cores = config.engine.cores or max(1, threads // 2)
    if device == spec.device == "cpu":
        context.device.submit(torch.set_num_threads, max(1, threads - cores))
        context.stack.callback(context.device.submit, torch.set_num_threads, threads)

    spec = dataclasses.replace(spec, device=device, precision=choose_precision(config.precision, device))
    try:
        return await ProcessClient.start(_build_on_cores, cores, spec, config.engine, tokenizer, version)
    except (WorkerDied, WorkerError) as error:
        raise RunError(f"The engine did not start: {error}") from None


def _partitioned_device(config: Config, spec: ModelSpec) -> str:
    """`engine.device`. For `auto` beside a trainer on GPUs, it is the first spare GPU, or else the first of all."""
    if config.engine.device != "auto":
        return config.engine.device
    if spec.device == "cpu":
        return "cpu"
    return f"cuda:{min(spare_gpus(config, spec), default=0)}"


def _build_on_cores(
    cores: int, spec: ModelSpec, config: EngineConfig, tokenizer: PreTrainedTokenizerBase, version: int
) -> BatchScheduler:
    torch.set_num_threads(min(cores, os.cpu_count() or cores))
    return BatchScheduler(spec, config, tokenizer, version)
