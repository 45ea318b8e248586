"""Connects to the servers that the settings name, or starts them."""

import asyncio
import importlib.util
import os
import tempfile
from pathlib import Path
from typing import Any

import aiohttp
import torch

from skerry.config import Config
from skerry.engines.protocol import Engine
from skerry.engines.remote import launch
from skerry.engines.remote.engine import RemoteEngine
from skerry.engines.remote.releases import Releases
from skerry.engines.remote.replica import Release, Replica
from skerry.engines.remote.server import Launch
from skerry.engines.remote.sglang import Sglang
from skerry.engines.remote.vllm import Vllm
from skerry.errors import UsageError
from skerry.models import loading, lora
from skerry.records import derive_seed
from skerry.run.engines import Stage, spare_gpus


async def start_remote(
    config: Config, spec: loading.ModelSpec, tokenizer: Any, is_trained: bool, stage: Stage
) -> Engine:
    """If `is_trained`, it serves nothing until the first `load`."""
    settings, stack = config.engine, stage.stack
    _check_remote(config, spec, is_trained)
    if is_trained:
        home = Path(config.output or "", "engine")
        home.mkdir(exist_ok=True)
    else:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    # A folder of the user's may serve several runs.
    own = Path(settings.folder, f"run-{derive_seed(config.output):x}") if settings.folder else home
    releases = Releases(settings, own, spec.precision, bool(spec.lora), tokenizer)
    stack.callback(releases.prune, everything=True)
    key = os.getenv("SKERRY_ENGINE_KEY")
    client = await stack.enter_async_context(
        aiohttp.ClientSession(
            # A server closes an idle connection after 5 s, and a request that met that would fail.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(settings.timeout, sock_connect=30),
            headers={"Authorization": f"Bearer {key}"} if key else None,
        )
    )
    kind, ports = (
        {"vllm": Vllm, "sglang": Sglang}[settings.backend],
        [launch.free_port() for _ in range(settings.replicas)],
    )
    urls = settings.urls or [f"http://127.0.0.1:{port}" for port in ports]
    replicas = [Replica(kind(url, client), config.rollout.temperature) for url in urls]
    patience = settings.patience if settings.urls else settings.timeout
    engine = RemoteEngine(replicas, releases, tokenizer, settings.timeout, patience, stage.halt.trip, stage.notice)
    spare = [] if spec.device == "cpu" else spare_gpus(config, spec) if is_trained else range(torch.cuda.device_count())
    pool = settings.gpus or list(spare[: settings.replicas])
    if spec.device != "cpu" and not settings.urls and len(pool) < settings.replicas > 1:
        raise UsageError(f"engine.replicas = {settings.replicas}, but {len(pool)} GPUs are free of the trainer.")
    for index, replica in enumerate([] if settings.urls else replicas):
        each = len(pool) // settings.replicas
        gpus = pool[index * each : (index + 1) * each] or ([] if spec.device == "cpu" else [0])
        job = Launch(
            *(
                spec.name,
                str(loading.DTYPES[spec.precision]).removeprefix("torch."),
                ports[index],
                spec.max_context_tokens,
            ),
            lora_rank=lora.rank(spec.lora) if spec.lora else None,
            gpus=len(gpus),
            shares_gpu=not set(gpus) <= set(spare),
            by_nccl=settings.transfer == "nccl",
        )
        flags, variables = kind.command(job)
        how = (
            settings.python,
            flags + settings.args,
            launch.environment(variables, gpus),
            home / f"server-{index}.log",
        )
        stack.push_async_callback(_cancel, asyncio.create_task(launch.keep_running(replica, *how, engine.fail)))
    stack.push_async_callback(engine.close)
    if not is_trained:
        model, adapter = spec.name if settings.urls else None, spec.lora.adapter if spec.lora else None
        await engine.serve(Release(f"skerry-eval-{os.getpid()}", 0, model, adapter))
    return engine


def _check_remote(config: Config, spec: loading.ModelSpec, is_trained: bool) -> None:
    settings = config.engine
    if spec.vision is not None:
        raise UsageError(f'engine.backend = "{settings.backend}" takes no images. Those need "embedded".')
    by_nccl = is_trained and settings.transfer == "nccl"
    if by_nccl and spec.device == "cpu":
        raise UsageError('engine.transfer = "nccl" needs GPUs.')
    if (by_nccl or not (settings.urls or settings.python)) and not importlib.util.find_spec(settings.backend):
        way_out = "" if by_nccl else " Or set engine.python to a Python that has it, or engine.urls to running servers."
        raise UsageError(f'engine.backend = "{settings.backend}", but that is not installed. Install it.{way_out}')


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
