"""The side of a run that generates: the tokenizer, the engine, and players for training and evaluation."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from skerry.agents.group_runner import GroupRunner
from skerry.agents.own_loop import OwnLoopAgent
from skerry.agents.session import Sampler
from skerry.algorithms.penalties import penalise_length
from skerry.chat.messages import normalise, opening
from skerry.chat.tool_calls import CallParser
from skerry.config import Config
from skerry.data.tasks import TaskSet
from skerry.engines.protocol import Sampling
from skerry.errors import BadMessages, MediaUnresolved, UsageError
from skerry.records import Group, derive_seed
from skerry.rollout.evaluation import evaluate
from skerry.run.engines import RunContext, start_embedded
from skerry.run.inputs import Inputs
from skerry.run.model_files import ModelFiles

Play = Callable[[Group], Awaitable[None]]


class RolloutRunner:
    def __init__(self, config: Config, inputs: Inputs, files: ModelFiles) -> None:
        self._config, self._files, self.casts, self.eval_sets = config, files, inputs.casts, inputs.eval_sets
        self._parsers = [CallParser(files.renderer, cast.config) for cast in self.casts]
        for tasks in [*inputs.train_sets, *inputs.eval_sets.values()]:
            self._try_template(tasks)

    async def start(
        self, stage: RunContext, is_trained: bool = False, checkpoint: Path | None = None, version: int = 0
    ) -> None:
        config, stack, spec, tokenizer = self._config, stage.stack, self._files.spec, self._files.renderer.tokenizer
        # An agent may catch the error, and its episode would then only be dropped.
        self._files.renderer.on_refusal = stage.stop_signal.set
        if served := [cast.agent for cast in self.casts if isinstance(cast.agent, OwnLoopAgent)]:
            from skerry.agents.gateway.server import Gateway  # only such runs wait for its imports

            gateway = Gateway(self._config.gateway, Path(self._config.model).name)
            await gateway.start(stack)
            for agent in served:
                agent.gateway = gateway
        for cast in self.casts:
            await cast.start(stack)
        if config.engine.backend == "embedded":
            spec = spec.saved_in(checkpoint) if checkpoint else spec
            self.engine = await start_embedded(config, spec, tokenizer, version, stage)
        else:
            from skerry.run.servers import start_remote

            self.engine = await start_remote(config, spec, tokenizer, is_trained, stage)

    def training_player(self) -> Play:
        rollout = self._config.rollout
        sampling = Sampling(rollout.max_new_tokens, rollout.temperature, is_for_training=True)
        player = self._player(rollout.group_size, self._config.seed, sampling)

        async def play(group: Group) -> None:
            await player(group)
            penalise_length(group, self._config.algorithm, rollout, self.engine.capacity)

        return play

    async def evaluate(
        self, name: str, version: int, keep: Callable[[Group], dict[str, Any]], status: Callable[[str], None]
    ) -> tuple[list[dict[str, Any]], str | None]:
        config, rollout, tasks = self._config.eval, self._config.rollout, self.eval_sets[name]
        by_default = (
            0.0 if config.group_size == 1 and config.top_k is None and config.top_p == 1 else rollout.temperature
        )
        sampling = Sampling(
            config.max_new_tokens or rollout.max_new_tokens,
            by_default if config.temperature is None else config.temperature,
            config.top_k,
            config.top_p,
            config.repetition_penalty,
        )
        player = self._player(config.group_size, derive_seed(self._config.seed, "eval", name), sampling)
        count, at_once = min(len(tasks), config.max_tasks or len(tasks)), rollout.max_concurrent_episodes
        return await evaluate(name, tasks, count, version, player, -(-at_once // config.group_size), keep, status)

    def _player(self, group_size: int, seed: int, sampling: Sampling) -> Play:
        rollout, files = self._config.rollout, self._files
        sampling = dataclasses.replace(sampling, stop_ids=files.stop_ids, stop=tuple(rollout.stop))
        slots, players = asyncio.Semaphore(rollout.max_concurrent_episodes), []
        for cast, parser in zip(self.casts, self._parsers, strict=True):
            limits = (self.engine.capacity, cast.config.max_turns, rollout.max_episode_tokens)
            sampler = Sampler(self.engine, files.renderer, parser, sampling, *limits)
            players.append(GroupRunner(cast.agent, sampler, cast.rewards, cast.config, group_size, seed, slots))
        return lambda group: players[group.task.cast].play(group)

    def _try_template(self, tasks: TaskSet) -> None:
        agent, renderer, task = self.casts[tasks.cast].agent, self._files.renderer, tasks.task(0, 0)
        if tasks.has_chats and not renderer.has_template:
            raise UsageError(
                "The prompts are chats, but the model has no chat template. Set chat_template to a Jinja file."
            )
        if not agent.needs_prompt:
            task = dataclasses.replace(task, prompt="?", images=())
        try:
            if agent.needs_prompt or agent.tools:
                renderer.render(normalise(opening(task, agent.system), {}), agent.tools)
            if agent.tools:
                self._parsers[tasks.cast].check()
        except MediaUnresolved:
            pass  # one bad image costs one task
        except BadMessages as error:
            raise UsageError(str(error) if agent.tools else f"{error}. See chat_template and data.system.") from None
