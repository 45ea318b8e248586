"""The side of a run that generates: the tokenizer, the engine, and players for training and evaluation."""

import asyncio
import dataclasses
import os
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import AsyncExitStack
from typing import Any

import torch

from skerry.agents.player import Player, SingleTurn
from skerry.agents.rendering import Renderer, TemplateFailed
from skerry.agents.session import Sampler
from skerry.config import Config
from skerry.engines.batcher import Batcher
from skerry.engines.embedded import EmbeddedEngine
from skerry.engines.protocol import Sampling
from skerry.errors import RunError, UsageError
from skerry.models import loading
from skerry.records import Group, derive_seed
from skerry.rollout.evaluation import evaluate
from skerry.run.inputs import Inputs
from skerry.runtime.halt import Halt
from skerry.runtime.hosts import Host, ProcessHost, ThreadHost, WorkerDied, WorkerError


class ModelFiles:
    """What is known of the model without its weights."""

    def __init__(self, config: Config) -> None:
        device = loading.choose_device(config.device)
        model_config = loading.load_config(config.model)
        limit = loading.context_limit(model_config, config.rollout.max_context_tokens)
        self.spec = loading.ModelSpec(config.model, device, loading.choose_precision(config.precision, device), limit)
        tokenizer = loading.load_tokenizer(config.model)
        self.renderer = Renderer(tokenizer, config.chat_template, config.chat_template_kwargs)
        self.stop_ids = loading.load_stop_ids(config.model, model_config, tokenizer) | set(config.rollout.stop_ids)


class Actor:
    def __init__(self, config: Config, inputs: Inputs, files: ModelFiles) -> None:
        self._config, self._inputs, self._files = config, inputs, files
        self._agent = SingleTurn(config.data.system)
        self.rewards, self.eval_sets = inputs.rewards, inputs.eval_sets
        for tasks in [*inputs.train_sets, *inputs.eval_sets.values()]:
            if tasks.has_chats and not files.renderer.has_template:
                raise UsageError(
                    "The prompts are chats, but the model has no chat template. Set chat_template to a Jinja file."
                )
            try:
                files.renderer.encode(self._agent.messages(tasks.task(0, 0)))
            except TemplateFailed as error:
                raise UsageError(f"{error}. See chat_template and data.system.") from None

    async def start(
        self, stack: AsyncExitStack, device: Executor, halt: Halt, weights: str, version: int
    ) -> str | None:
        """Load the model in `weights` as policy `version`. Returns a notice if it cannot take the fast path."""
        stack.push_async_callback(self.rewards.close)
        await self.rewards.start()
        spec = dataclasses.replace(self._files.spec, name=weights)
        arguments = (self._config.engine, self._files.renderer.tokenizer, version)
        if self._config.engine.placement == "colocated":
            core: Host = await ThreadHost.start(device, Batcher, spec, *arguments)
        else:
            core = await self._start_apart(stack, device, spec, arguments)
        stack.push_async_callback(core.close)
        capacity, why_unshared = await core.call("describe")
        self.engine = EmbeddedEngine(core, capacity, halt.trip)
        stack.callback(self.engine.close)
        return why_unshared and f"This model runs on its own forward and shares no prefixes, because {why_unshared}."

    def training_player(self) -> Player:
        rollout = self._config.rollout
        return self._player(rollout.group_size, self._config.seed, rollout.max_new_tokens, rollout.temperature)

    async def evaluate(
        self, name: str, version: int, keep: Callable[[Group], dict[str, Any]], status: Callable[[str], None]
    ) -> tuple[list[dict[str, Any]], str | None]:
        config, rollout, tasks = self._config.eval, self._config.rollout, self.eval_sets[name]
        by_default = (
            0.0 if config.group_size == 1 and config.top_k is None and config.top_p == 1 else rollout.temperature
        )
        player = self._player(
            config.group_size,
            derive_seed(self._config.seed, "eval", name),
            config.max_new_tokens or rollout.max_new_tokens,
            by_default if config.temperature is None else config.temperature,
            config.top_k,
            config.top_p,
            config.repetition_penalty,
        )
        count, at_once = min(len(tasks), config.max_tasks or len(tasks)), rollout.max_concurrent_episodes
        return await evaluate(name, tasks, count, version, player.play, -(-at_once // config.group_size), keep, status)

    def _player(self, group_size: int, seed: int, *how: Any) -> Player:
        rollout, files = self._config.rollout, self._files
        sampling = dataclasses.replace(Sampling(*how), stop_ids=files.stop_ids, stop=tuple(rollout.stop))
        limit = min(files.spec.max_context_tokens or self.engine.capacity, self.engine.capacity)
        sampler = Sampler(self.engine, files.renderer, sampling, limit)
        slots = asyncio.Semaphore(rollout.max_concurrent_episodes)
        return Player(self._agent, sampler, self.rewards, group_size, seed, self._config.agent.timeout, slots)

    async def _start_apart(
        self, stack: AsyncExitStack, device: Executor, spec: loading.ModelSpec, arguments: tuple[Any, ...]
    ) -> Host:
        config, trainer_device = self._config.engine, torch.device(spec.device)
        where = config.device
        if where == "auto":
            gpu = ((trainer_device.index or 0) + 1) % max(1, torch.cuda.device_count())
            where = "cpu" if spec.device == "cpu" else f"cuda:{gpu}"
        where = loading.choose_device(where, "engine.device")
        spec = dataclasses.replace(
            spec, device=where, precision=loading.choose_precision(self._config.precision, where)
        )
        threads = await asyncio.wrap_future(device.submit(torch.get_num_threads))
        cores = config.cores or max(1, threads // 2)
        if where == trainer_device.type == "cpu":
            device.submit(torch.set_num_threads, max(1, threads - cores))
            stack.callback(device.submit, torch.set_num_threads, threads)
        try:
            return await ProcessHost.start(_batcher_apart, cores, spec, *arguments)
        except (WorkerDied, WorkerError) as error:
            raise RunError(f"The engine did not start: {error}") from None


def _batcher_apart(cores: int, *arguments: Any) -> Batcher:
    torch.set_num_threads(min(cores, os.cpu_count() or cores))
    return Batcher(*arguments)
