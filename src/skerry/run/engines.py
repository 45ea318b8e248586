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
from skerry.engines.batcher import Batcher
from skerry.engines.embedded import EmbeddedEngine
from skerry.engines.protocol import Engine
from skerry.errors import RunError
from skerry.models import loading
from skerry.runtime.halt import Halt
from skerry.runtime.hosts import Host, ProcessHost, ThreadHost, WorkerDied, WorkerError
from skerry.training.team import ranks_here


@dataclasses.dataclass(frozen=True)
class Stage:
    """What the parts of a run are started on."""

    stack: AsyncExitStack
    device: Executor
    halt: Halt
    notice: Callable[[str], None]


async def start_embedded(config: Config, spec: loading.ModelSpec, tokenizer: Any, version: int, stage: Stage) -> Engine:
    arguments = (config.engine, tokenizer, version)
    if config.engine.placement == "colocated":
        core: Host = await ThreadHost.start(stage.device, Batcher, spec, *arguments)
    else:
        core = await _start_apart(config, spec, arguments, stage)
    stage.stack.push_async_callback(core.close)
    capacity, why_unshared = await core.call("describe")
    if why_unshared:
        stage.notice(f"This model runs on its own forward and shares no prefixes, because {why_unshared}.")
    engine = EmbeddedEngine(core, capacity, stage.halt.trip)
    stage.stack.callback(engine.close)
    return engine


async def _start_apart(config: Config, spec: loading.ModelSpec, arguments: tuple[Any, ...], stage: Stage) -> Host:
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
        return await ProcessHost.start(_batcher_apart, cores, spec, *arguments)
    except (WorkerDied, WorkerError) as error:
        raise RunError(f"The engine did not start: {error}") from None


def _batcher_apart(cores: int, *arguments: Any) -> Batcher:
    torch.set_num_threads(min(cores, os.cpu_count() or cores))
    return Batcher(*arguments)


def spare_gpus(config: Config, spec: loading.ModelSpec) -> list[int]:
    return list(range((torch.device(spec.device).index or 0) + ranks_here(config.trainer), torch.cuda.device_count()))
