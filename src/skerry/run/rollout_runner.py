"""The source of episodes in RL: the engine, and the agents that sample from it."""

import asyncio
import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from skerry.agents.group_runner import GroupRunner
from skerry.agents.own_loop import OwnLoopAgent
from skerry.agents.session import Sampler
from skerry.algorithms.penalties import penalise_length
from skerry.chat.format import ChatFormat
from skerry.chat.messages import normalise, opening
from skerry.chat.rows import variables_of
from skerry.config import Config
from skerry.data.tasks import TaskSet
from skerry.engines.protocol import Engine, Sampling
from skerry.errors import BadMessages, MediaUnresolved, UsageError
from skerry.models.matrices import Matrices
from skerry.records import Group, derive_seed
from skerry.rollout.evaluation import EvaluationResult, evaluate
from skerry.rollout.plan import PlayGroup
from skerry.run.engines import RunContext, start_embedded
from skerry.run.episode_source import EvaluationContext
from skerry.run.inputs import Inputs
from skerry.run.model_files import ModelFiles
from skerry.storage.events import Evaluated
from skerry.storage.reports import GroupSummary


class Training(NamedTuple):
    """Where the training that an engine serves goes on from."""

    checkpoint: Path | None
    version: int
    lent: Matrices | None = None  # the trainer's, if it is in this process


class RolloutRunner:
    """An `EpisodeSource` that plays tasks. Making it checks that the first task of each set can be rendered."""

    engine: Engine  # once it has started

    def __init__(self, config: Config, inputs: Inputs, files: ModelFiles) -> None:
        self.eval_sets = inputs.eval_sets
        self._config = config
        self._files = files
        self._setups = inputs.setups
        self._formats = [ChatFormat(files.renderer, setup.config) for setup in self._setups]
        for tasks in [*inputs.train_sets, *inputs.eval_sets.values()]:
            self._check_template(tasks)

    @property
    def cleanup_seconds(self) -> float:
        # Twice, since an environment's step is interrupted first, and then the environment is closed.
        return 2 * max(setup.config.cleanup_seconds for setup in self._setups)

    async def start_agents(self, context: RunContext) -> None:
        """Start the agents' workers, and their gateway."""
        # An agent may catch the error, and its episode would then only be dropped.
        self._files.renderer.on_refusal = context.stop_signal.set
        await self._start_gateway(context)
        for setup in self._setups:
            await setup.start(context.stack)

    async def start_engine(self, context: RunContext, training: Training | None = None) -> Engine:
        """Start the engine, for a model that is in `training` or is only evaluated."""
        spec = self._files.spec
        tokenizer = self._files.renderer.tokenizer
        if self._config.engine.backend == "embedded":
            checkpoint, version, lent = training or Training(None, 0)
            spec = spec.saved_in(checkpoint) if checkpoint else spec
            self.engine = await start_embedded(self._config, spec, tokenizer, version, context, lent)
        else:
            from skerry.run.servers import start_remote  # only such runs wait for its imports

            self.engine = await start_remote(self._config, spec, tokenizer, training is not None, context)
        return self.engine

    def play_for_training(self) -> PlayGroup:
        rollout = self._config.rollout
        sampling = Sampling(rollout.max_new_tokens, rollout.temperature, is_for_training=True)
        play = self._play_with(sampling, rollout.group_size, self._config.seed)

        async def play_and_penalise(group: Group) -> None:
            await play(group)
            penalise_length(group, self._config.algorithm, rollout, self.engine.capacity)

        return play_and_penalise

    def set_progress(self, step: int, steps: int) -> None:
        for setup in self._setups:
            setup.rewards.trainer_state = {"global_step": step, "max_steps": steps}

    async def evaluate_version(self, name: str, version: int, context: EvaluationContext) -> Evaluated:
        groups, notice = await self.evaluate(name, version, context.store, context.show_status)
        if notice:
            context.notice(notice)
        # What it left in the cache would change the next step's rounding, which a resume could not repeat.
        await self.engine.load(None, version)
        return Evaluated(version=version, set=name, groups=groups)

    async def evaluate(
        self, name: str, version: int, summarize: Callable[[Group], GroupSummary], show_status: Callable[[str], None]
    ) -> EvaluationResult:
        """Play an evaluation set with the settings of [eval]."""
        config = self._config.eval
        tasks = self.eval_sets[name]
        seed = derive_seed(self._config.seed, "eval", name)
        return await evaluate(
            name,
            tasks,
            count=min(len(tasks), config.max_tasks or len(tasks)),
            version=version,
            play=self._play_with(self._eval_sampling(), config.group_size, seed),
            groups_at_once=math.ceil(self._config.rollout.max_concurrent_episodes / config.group_size),
            summarize=summarize,
            show_status=show_status,
        )

    async def _start_gateway(self, context: RunContext) -> None:
        """Start the gateway, if an agent has its own loop."""
        agents = [setup.agent for setup in self._setups if isinstance(setup.agent, OwnLoopAgent)]
        if not agents:
            return
        from skerry.agents.gateway.server import Gateway  # only such runs wait for its imports

        gateway = Gateway(self._config.gateway, Path(self._config.model).name, context.notice)
        await gateway.start(context.stack)
        for agent in agents:
            agent.gateway = gateway

    def _eval_sampling(self) -> Sampling:
        config, rollout = self._config.eval, self._config.rollout
        temperature = config.temperature
        if temperature is None:
            is_greedy = config.group_size == 1 and config.top_k is None and config.top_p == 1
            temperature = 0.0 if is_greedy else rollout.temperature
        max_new_tokens = config.max_new_tokens or rollout.max_new_tokens
        return Sampling(max_new_tokens, temperature, config.top_k, config.top_p, config.repetition_penalty)

    def _play_with(self, sampling: Sampling, group_size: int, seed: int) -> PlayGroup:
        """The function that plays a group, with the agent that its task belongs to."""
        rollout = self._config.rollout
        sampling = dataclasses.replace(sampling, stop_ids=self._files.stop_ids, stop=tuple(rollout.stop))
        slots = asyncio.Semaphore(rollout.max_concurrent_episodes)
        runners = []
        for setup, chat_format in zip(self._setups, self._formats, strict=True):
            sampler = Sampler(
                self.engine,
                chat_format,
                sampling,
                max_context_tokens=self.engine.capacity,
                max_turns=setup.config.max_turns,
                max_episode_tokens=rollout.max_episode_tokens,
            )
            runners.append(GroupRunner(setup.agent, sampler, setup.rewards, setup.config, group_size, seed, slots))
        return lambda group: runners[group.task.setup].play(group)

    def _check_template(self, tasks: TaskSet) -> None:
        agent = self._setups[tasks.setup].agent
        renderer = self._files.renderer
        chat_format = self._formats[tasks.setup]
        task = tasks.task(0, 0)
        if tasks.has_chats and not renderer.has_template:
            raise UsageError(
                "The prompts are chats, but the model has no chat template. Set chat_template to a Jinja file."
            )
        if not agent.needs_prompt:
            task = dataclasses.replace(task, prompt="?", images=())
        try:
            variables = variables_of(task.row)
            renderer.check_variables(variables)
            tools = agent.tools_for(task)
            if agent.needs_prompt or tools:
                chat_format.prompt(normalise(opening(task, agent.system), {}), tools, variables)
            if tools:
                chat_format.check_calls()
        except MediaUnresolved:
            pass  # one bad image costs one task
        except BadMessages as error:
            raise UsageError(f"The first task cannot be rendered. {error}") from None
