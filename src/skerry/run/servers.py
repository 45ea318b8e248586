"""Connects to the servers that the settings name, or starts them."""

import asyncio
import importlib.util
import os
import secrets
import sys
import tempfile
from pathlib import Path
from typing import Any

import aiohttp
import torch

from skerry.config import Config
from skerry.engines.protocol import Engine
from skerry.engines.remote import launch
from skerry.engines.remote.context import ContextLimit
from skerry.engines.remote.engine import RemoteEngine
from skerry.engines.remote.releases import Releases, sends_adapter
from skerry.engines.remote.replica import Release, Replica
from skerry.engines.remote.server import Launch
from skerry.engines.remote.sglang import Sglang
from skerry.engines.remote.vllm import Vllm
from skerry.errors import UsageError
from skerry.models import loading, lora
from skerry.records import derive_seed
from skerry.run.engines import RunContext, spare_gpus
from skerry.training.weight_sender import untrained_weights

KINDS: dict[str, type[Vllm | Sglang]] = {"vllm": Vllm, "sglang": Sglang}


async def start_remote(
    config: Config, spec: loading.ModelSpec, tokenizer: Any, is_trained: bool, stage: RunContext
) -> Engine:
    """If `is_trained`, it serves nothing until the first `load`."""
    settings, stack, kind = config.engine, stage.stack, KINDS[config.engine.backend]
    if not is_trained and settings.transfer == "nccl":
        settings = settings.model_copy(update={"transfer": "folder"})
    _check(config, spec)
    home = (
        Path(config.output or "", "engine") if is_trained else Path(stack.enter_context(tempfile.TemporaryDirectory()))
    )
    home.mkdir(exist_ok=True)
    # A folder of the user's may serve several runs.
    own = Path(settings.folder, f"run-{derive_seed(str(home)):x}") if settings.folder else home
    releases = Releases(settings, own, spec, tokenizer)
    stack.callback(releases.prune, everything=True)
    key = os.getenv("SKERRY_ENGINE_KEY") or secrets.token_hex()
    client = aiohttp.ClientSession(
        # A server closes an idle connection after 5 s, and a request that met that would fail.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(settings.timeout, sock_connect=30),
        headers={"Authorization": f"Bearer {key}"},
    )
    stack.push_async_callback(client.close)
    launches = [] if settings.urls else _launches(config, spec, is_trained, key)
    urls = settings.urls or [f"http://127.0.0.1:{job.port}" for job in launches]
    replicas = [Replica(kind(url, client), config.rollout.temperature) for url in urls]
    patience = settings.patience if settings.urls else settings.timeout
    limit = ContextLimit(spec.context_tokens, is_given=config.rollout.max_context_tokens is not None)
    engine = RemoteEngine(
        replicas, releases, tokenizer, limit, settings.timeout, patience, stage.stop_signal.set, stage.notice
    )
    for index, (job, replica) in enumerate(zip(launches, replicas, strict=False)):
        flags, variables = kind.command(job)
        command = [settings.python or sys.executable, *flags, *settings.args]
        how = (command, launch.environment(variables, job.gpus), home / f"server-{index}.log")
        stack.push_async_callback(_cancel, asyncio.create_task(launch.keep_running(replica, *how, engine.fail)))
    stack.push_async_callback(engine.close)
    if not is_trained and (settings.urls or _merges(config, spec)):
        await engine.load(await untrained_weights(spec, stage.device), 0)
    elif not is_trained:
        await engine.serve(Release("skerry", 0, adapter=spec.lora.adapter if spec.lora else None))
    return engine


def _launches(config: Config, spec: loading.ModelSpec, is_trained: bool, key: str) -> list[Launch]:
    settings, count = config.engine, config.engine.replicas
    spare = spare_gpus(config, spec) if is_trained else list(range(torch.cuda.device_count()))
    gpus = settings.gpus or ([] if spec.device == "cpu" else spare[:count] or [torch.device(spec.device).index or 0])
    if 0 < len(gpus) < count:
        raise UsageError(f"engine.replicas = {count}, but {len(spare)} GPUs are free of the trainer. See engine.gpus.")
    shares = [gpus[index * len(gpus) // count : (index + 1) * len(gpus) // count] for index in range(count)]
    if settings.transfer == "nccl" and not {*gpus} <= {*spare}:
        raise UsageError('engine.transfer = "nccl" needs GPUs that are free of the trainer.')
    as_adapter = sends_adapter(settings, spec)
    gets_models = _merges(config, spec) or (is_trained and not spec.lora)
    transfer = "nccl" if is_trained and settings.transfer == "nccl" else "folder"
    same = dict[str, Any](
        model=spec.name,
        dtype=str(loading.DTYPES[spec.precision]).removeprefix("torch."),
        context_tokens=config.rollout.max_context_tokens,
        lora_rank=lora.rank(spec.lora) if spec.lora and as_adapter else None,
        transfer=transfer if gets_models else None,
        key=key,
    )
    return [Launch(port=launch.free_port(), gpus=own, shares_gpu=not {*own} <= {*spare}, **same) for own in shares]


def _merges(config: Config, spec: loading.ModelSpec) -> bool:
    return bool(spec.lora) and not sends_adapter(config.engine, spec)


def _check(config: Config, spec: loading.ModelSpec) -> None:
    settings, by_nccl = config.engine, config.engine.transfer == "nccl"
    if spec.vision is not None:
        raise UsageError(f'engine.backend = "{settings.backend}" takes no images. Those need "embedded".')
    if settings.transfer == "adapter" and not spec.lora:
        raise UsageError('engine.transfer = "adapter" needs lora.rank or lora.adapter.')
    if by_nccl and spec.device == "cpu":
        raise UsageError('engine.transfer = "nccl" needs GPUs.')
    if (by_nccl or not (settings.urls or settings.python)) and not importlib.util.find_spec(settings.backend):
        way_out = "" if by_nccl else " Or set engine.python to a Python that has it, or engine.urls to running servers."
        raise UsageError(f'engine.backend = "{settings.backend}", but that is not installed. Install it.{way_out}')


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
