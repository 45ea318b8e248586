"""Connects to the vLLM or SGLang servers that the settings name, or starts them."""

import asyncio
import importlib.util
import os
import secrets
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Literal

import aiohttp
import torch
from transformers import PreTrainedTokenizerBase

from skerry.config import Config, EngineConfig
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
from skerry.models import lora
from skerry.models.loading import DTYPES, ModelSpec
from skerry.records import derive_seed
from skerry.run.engines import RunContext, spare_gpus
from skerry.training.weight_sender import untrained_weights

BACKENDS: dict[str, type[Vllm | Sglang]] = {"vllm": Vllm, "sglang": Sglang}


async def start_remote(
    config: Config, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase, is_trained: bool, context: RunContext
) -> Engine:
    """The engine in front of the servers. If the model `is_trained`, it serves nothing until the first `load`."""
    _check(config, spec)
    settings = config.engine
    if not is_trained and settings.transfer == "nccl":
        settings = settings.model_copy(update={"transfer": "folder"})
    backend = BACKENDS[settings.backend]
    stack = context.stack

    home = (
        Path(config.output or "", "engine") if is_trained else Path(stack.enter_context(tempfile.TemporaryDirectory()))
    )
    home.mkdir(exist_ok=True)
    # A folder of the user's may serve several runs.
    weights_folder = Path(settings.folder, f"run-{derive_seed(str(home)):x}") if settings.folder else home
    releases = Releases(settings, weights_folder, spec, tokenizer)
    stack.callback(releases.prune, everything=True)

    key = os.getenv("SKERRY_ENGINE_KEY") or secrets.token_hex()
    client = _http_client(settings, key, stack)
    launches = [] if settings.urls else _launches(config, spec, is_trained, key)
    urls = settings.urls or [f"http://127.0.0.1:{server.port}" for server in launches]
    replicas = [Replica(backend(url, client), config.rollout.temperature) for url in urls]
    patience = settings.patience if settings.urls else settings.timeout
    limit = ContextLimit(spec.context_tokens, is_given=config.rollout.max_context_tokens is not None)
    engine = RemoteEngine(
        replicas, releases, tokenizer, limit, settings.timeout, patience, context.stop_signal.set, context.notice
    )

    for index, (server, replica) in enumerate(zip(launches, replicas, strict=False)):
        flags, variables = backend.command(server)
        command = [settings.python or sys.executable, *flags, *settings.args]
        environment = launch.environment(variables, server.gpus)
        running = launch.keep_running(replica, command, environment, home / f"server-{index}.log", engine.fail)
        stack.push_async_callback(_cancel, asyncio.create_task(running))
    stack.push_async_callback(engine.close)

    if not is_trained and (settings.urls or _merges_adapter(config, spec)):
        await engine.load(await untrained_weights(spec, context.device), 0)
    elif not is_trained:
        await engine.serve(Release("skerry", 0, adapter=spec.lora.adapter if spec.lora else None))
    return engine


def _http_client(settings: EngineConfig, key: str, stack: AsyncExitStack) -> aiohttp.ClientSession:
    client = aiohttp.ClientSession(
        # A server closes an idle connection after 5 s, and a request that met that would fail.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(settings.timeout, sock_connect=30),
        headers={"Authorization": f"Bearer {key}"},
    )
    stack.push_async_callback(client.close)
    return client


def _launches(config: Config, spec: ModelSpec, is_trained: bool, key: str) -> list[Launch]:
    """How to start each of `engine.replicas` servers."""
    settings = config.engine
    count = settings.replicas
    spare = spare_gpus(config, spec) if is_trained else list(range(torch.cuda.device_count()))
    gpus = settings.gpus
    if not gpus and spec.device != "cpu":
        gpus = spare[:count] or [torch.device(spec.device).index or 0]
    if 0 < len(gpus) < count:
        raise UsageError(f"engine.replicas = {count}, but {len(spare)} GPUs are free of the trainer. See engine.gpus.")
    if settings.transfer == "nccl" and not {*gpus} <= {*spare}:
        raise UsageError('engine.transfer = "nccl" needs GPUs that are free of the trainer.')

    gets_whole_models = _merges_adapter(config, spec) or (is_trained and not spec.lora)
    transfer: Literal["nccl", "folder"] = "nccl" if is_trained and settings.transfer == "nccl" else "folder"
    gpus_of_each = [gpus[index * len(gpus) // count : (index + 1) * len(gpus) // count] for index in range(count)]
    return [
        Launch(
            model=spec.name,
            dtype=str(DTYPES[spec.precision]).removeprefix("torch."),
            context_tokens=config.rollout.max_context_tokens,
            lora_rank=lora.rank(spec.lora) if spec.lora and sends_adapter(settings, spec) else None,
            transfer=transfer if gets_whole_models else None,
            key=key,
            port=launch.free_port(),
            gpus=own_gpus,
            shares_gpu=not {*own_gpus} <= {*spare},
        )
        for own_gpus in gpus_of_each
    ]


def _merges_adapter(config: Config, spec: ModelSpec) -> bool:
    """Whether the servers get whole models with the adapter merged in."""
    return bool(spec.lora) and not sends_adapter(config.engine, spec)


def _check(config: Config, spec: ModelSpec) -> None:
    settings = config.engine
    by_nccl = settings.transfer == "nccl"
    if spec.vision is not None:
        raise UsageError(f'engine.backend = "{settings.backend}" takes no images. Those need "embedded".')
    if settings.transfer == "adapter" and not spec.lora:
        raise UsageError('engine.transfer = "adapter" needs lora.rank or lora.adapter.')
    if settings.transfer == "adapter" and spec.is_4bit:
        raise UsageError('engine.transfer = "adapter" would leave the servers another base than lora.base = "4bit".')
    if by_nccl and spec.device == "cpu":
        raise UsageError('engine.transfer = "nccl" needs GPUs.')
    needs_import = by_nccl or not (settings.urls or settings.python)
    if needs_import and not importlib.util.find_spec(settings.backend):
        way_out = "" if by_nccl else " Or set engine.python to a Python that has it, or engine.urls to running servers."
        raise UsageError(f'engine.backend = "{settings.backend}", but that is not installed. Install it.{way_out}')


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
