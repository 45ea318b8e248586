"""Starts the embedded engine where the settings put it."""

import asyncio
import dataclasses
import os
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import AsyncExitStack
from typing import Any

import torch

from skerry.config import Config
from skerry.engines.embedded.batcher import Batcher
from skerry.engines.embedded.engine import EmbeddedEngine
from skerry.engines.protocol import Engine
from skerry.errors import RunError
from skerry.models import loading
from skerry.training.distributed.rank_group import ranks_here
from skerry.workers.rpc import ProcessClient, RpcClient, ThreadClient, WorkerDied, WorkerError
from skerry.workers.stop_signal import StopSignal


@dataclasses.dataclass(frozen=True)
class RunContext:
    """What the parts of a run are started on."""

    stack: AsyncExitStack
    device: Executor
    stop_signal: StopSignal
    notice: Callable[[str], None]


async def start_embedded(
    config: Config, spec: loading.ModelSpec, tokenizer: Any, version: int, stage: RunContext
) -> Engine:
    arguments = (config.engine, tokenizer, version)
    if config.engine.placement == "colocated":
        core: RpcClient[Any] = await ThreadClient.start(stage.device, Batcher, spec, *arguments)
    else:
        core = await _start_apart(config, spec, arguments, stage)
    stage.stack.push_async_callback(core.close)
    capacity, why_unshared = await core.call_by_name("describe")
    if why_unshared:
        stage.notice(f"This model runs on its own forward and shares no prefixes, because {why_unshared}.")
    engine = EmbeddedEngine(core, capacity, stage.stop_signal.set)
    stage.stack.callback(engine.close)
    return engine


async def _start_apart(
    config: Config, spec: loading.ModelSpec, arguments: tuple[Any, ...], stage: RunContext
) -> RpcClient[Any]:
    where, device = config.engine.device, stage.device
    if where == "auto":
        where = "cpu" if spec.device == "cpu" else f"cuda:{(spare_gpus(config, spec) or [0])[0]}"
    where = loading.choose_device(where, "engine.device")
    threads = await asyncio.wrap_future(device.submit(torch.get_num_threads))
    cores = config.engine.cores or max(1, threads // 2)
    if where == spec.device == "cpu":
        device.submit(torch.set_num_threads, max(1, threads - cores))
        stage.stack.callback(device.submit, torch.set_num_threads, threads)
    spec = dataclasses.replace(spec, device=where, precision=loading.choose_precision(config.precision, where))
    try:
        return await ProcessClient.start(_batcher_apart, cores, spec, *arguments)
    except (WorkerDied, WorkerError) as error:
        raise RunError(f"The engine did not start: {error}") from None


def _batcher_apart(cores: int, *arguments: Any) -> Batcher:
    torch.set_num_threads(min(cores, os.cpu_count() or cores))
    return Batcher(*arguments)


def spare_gpus(config: Config, spec: loading.ModelSpec) -> list[int]:
    return list(range((torch.device(spec.device).index or 0) + ranks_here(config.trainer), torch.cuda.device_count()))
