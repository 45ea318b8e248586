"""`agent.env`: a class with `reset` and `step`, or in TRL's form, one whose public methods are tools.

To support a library of environments, wrap its objects in such a class. Nothing here needs to change.
"""

import asyncio
import contextlib
import functools
import inspect
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from skerry.agents import snapshots
from skerry.agents.agent import StatefulAgent
from skerry.agents.dialogue import Dialogue
from skerry.agents.observations import Observation, from_environment
from skerry.agents.scores import Score, read_verdict, record
from skerry.agents.session import Session
from skerry.agents.tool_functions import Arguments, Tool
from skerry.agents.tools import answer_tool_calls
from skerry.chat.messages import as_parts, is_chat, opening, with_system
from skerry.chat.rendering import Tools
from skerry.chat.sizes import Capacity
from skerry.config import AgentConfig
from skerry.errors import BadMessages, UsageError, UserCodeFailed
from skerry.records import Feedback, Message, Task
from skerry.workers.functions import Signature, is_async, resolve, user_errors
from skerry.workers.rpc import RpcClient, WorkerDied, WorkerError
from skerry.workers.worker_pool import WorkerPool

GIVEN = {"task", "prompt", "seed"}  # the arguments that Skerry has for `__init__` and `reset`, besides the columns
PROTOCOL = {"reset", "step", "close", "get_reward"}  # the methods that are never tools
SNAPSHOT = "_snapshot"  # called like a method, though no class has it

CallMethod = Callable[..., Awaitable[Any]]  # calls a method of the user's, by its name, on one episode's instance


class Environments:
    """The user's class, and its instances in this process. Each episode knows its own by a key."""

    def __init__(self, config: AgentConfig) -> None:
        assert config.env is not None
        self._class = resolve(config.env, "agent.env", {})
        members = inspect.getmembers(self._class, inspect.isfunction)
        methods = {name: method for name, method in members if not name.startswith("_")}
        if not inspect.isclass(self._class) or "reset" not in methods:
            raise UsageError(f"agent.env: {self._class!r} must be a class with a method reset.")

        self.protocol_methods = methods.keys() & PROTOCOL
        self.is_async = any(map(is_async, methods.values()))
        self.signatures = {
            "__init__": Signature(self._class, "the environment", config.args),
            "reset": Signature(methods["reset"], "the environment's reset", config.args, skip=1),
        }
        tool_names = [] if "step" in methods else [name for name in methods if name not in PROTOCOL]
        self.tools = {name: Tool(methods[name], config.args, config.max_result_tokens) for name in tool_names}
        self._instances: dict[int, Any] = {}

    def call(self, key: int, capacity: Capacity, method: str, *args: Any) -> Any:
        """Call a method of one instance. The result is plain data: see `_as_plain_data`."""
        if method in self.tools:
            return self.tools[method].use(args[0], self._instances[key])
        with user_errors():
            return _as_plain_data(method, self._invoke(key, method, *args), capacity)

    async def call_async(self, key: int, capacity: Capacity, method: str, *args: Any) -> Any:
        """`call`, for a class that has asynchronous methods."""
        if method in self.tools:
            return await self.tools[method].use_async(args[0], self._instances[key])
        with user_errors():
            result = self._invoke(key, method, *args)
            return _as_plain_data(method, await result if inspect.isawaitable(result) else result, capacity)

    def _invoke(self, key: int, method: str, *args: Any) -> Any:
        if method == "reset":
            (given,) = args
            self._instances[key] = self._class(**self.signatures["__init__"].fill(given))
            return self._instances[key].reset(**self.signatures["reset"].fill(given))
        if method == SNAPSHOT:
            return snapshots.take(self._instances[key])
        if method == "close":
            instance = self._instances.pop(key, None)
            return instance.close() if hasattr(instance, "close") else None
        return getattr(self._instances[key], method)(*args)


def _as_plain_data(method: str, result: object, capacity: Capacity) -> object:
    """A method's result without the user's own types, which only this process can import."""
    match method:
        case "reset":
            return from_environment(result, capacity)
        case "step":
            if not isinstance(result, Feedback):
                raise TypeError(f"step must return a skerry.Feedback, not {result!r:.80}")
            score = read_verdict({**(result.info or {}), "reward": result.reward})
            observation = from_environment(result.observation, capacity)
            return Feedback(observation, done=bool(result.done), truncated=bool(result.truncated)), score
        case "get_reward":
            return read_verdict(result)
    return result if method == SNAPSHOT else None


class EnvironmentAgent(StatefulAgent[Environments]):
    """Plays each episode in a new instance of the user's environment."""

    needs_prompt = False
    takes_snapshots = False  # of each instance at its end, for the rewards

    def __init__(self, config: AgentConfig, system: str | None, debug: bool) -> None:
        super().__init__(system)
        environments = Environments(config)
        self._config = config
        self._methods = environments.protocol_methods
        self._tools = environments.tools
        self._keys = itertools.count()

        self.is_async = environments.is_async
        self.tools = [tool.schema for tool in self._tools.values()]
        self.reward_name = "env" if self._methods & {"step", "get_reward"} else None
        for signature in environments.signatures.values():
            self.columns |= dict.fromkeys(signature.required - GIVEN, signature.label)
            self.takes.update(signature.args)
        for tool in self._tools.values():
            self.takes.update(tool.args)
        self.workers = WorkerPool(
            "agent.env",
            Environments,
            config.without_rewards(),
            config,
            size=config.max_processes,
            grace=config.cleanup_seconds,
            local=environments if debug else None,
        )

    async def play(self, task: Task, session: Session, worker: RpcClient[Environments]) -> None:
        async with self._instance(session, worker) as call:
            given = task.row | {"task": task.row, "prompt": task.prompt, "answer": task.answer, "seed": session.seed}
            messages = self._opening(task, await call("reset", given))
            if "step" in self._methods:
                await self._play_steps(messages, self.tools_for(task), session, call)
            else:
                await self._play_tools(messages, self.tools_for(task), session, call)
            if "get_reward" in self._methods:
                self._add_score(session, await call("get_reward"))
            if self.takes_snapshots:
                session.episode.environment = await call(SNAPSHOT)

    async def _play_steps(self, messages: list[Message], tools: Tools, session: Session, call: CallMethod) -> None:
        episode = session.episode
        dialogue = Dialogue(session, messages, self._config.observations or "user", tools)
        while reply := await dialogue.next_reply():
            feedback, score = await call("step", reply.text)
            episode.turn_rewards.append(score.value or 0.0)
            self._add_score(session, score)
            episode.limited |= feedback.truncated
            is_over = feedback.done or feedback.truncated or episode.drop_reason
            if feedback.observation or not is_over:
                dialogue.observe(feedback.observation or "")
            if is_over:
                return

    async def _play_tools(self, messages: list[Message], tools: Tools, session: Session, call: CallMethod) -> None:
        async def use(name: str, arguments: Arguments) -> Observation:
            async with asyncio.timeout(self._config.tool_seconds):
                return await call(name, arguments)

        dialogue = Dialogue(session, messages, self._config.observations or "tool", tools)
        await answer_tool_calls(dialogue, session, self._config, use, in_parallel=False)

    @contextlib.asynccontextmanager
    async def _instance(self, session: Session, worker: RpcClient[Environments]) -> AsyncIterator[CallMethod]:
        """A place for one episode's instance, which is closed however the episode ends."""
        method = Environments.call_async if self.is_async else Environments.call
        call = functools.partial(worker.call, method, next(self._keys), session.sampler.capacity)
        try:
            yield call
        finally:
            try:
                with session.clock.stopped():
                    async with asyncio.timeout(self._config.cleanup_seconds):
                        await call("close")
            except (TimeoutError, UserCodeFailed, WorkerDied, WorkerError) as error:
                # What the model did stands, whatever became of the sandbox.
                session.episode.info["close_error"] = str(error) or "it ran past agent.cleanup_seconds"

    def _opening(self, task: Task, observation: Any) -> list[Message]:
        """The first messages, from the task's prompt and from what `reset` returned."""
        if is_chat(observation):
            return with_system(observation, self.system)
        if observation is None and not task.prompt:
            raise BadMessages("The environment's reset returned None, and the task has no prompt.")
        if observation is not None and (not task.prompt or "step" in self._methods):
            return with_system([{"role": "user", "content": observation}], self.system)

        # As in TRL, it is appended to the prompt.
        *earlier, last = opening(task, self.system)
        if isinstance(last["content"], str) and isinstance(observation, str | None):
            content: object = last["content"] + (observation or "")
        else:
            content = as_parts(last["content"]) + as_parts(observation)
        return [*earlier, last | {"content": content}]

    def _add_score(self, session: Session, score: Score) -> None:
        """The environment's part is the sum of its rewards. Its other numbers keep their latest value."""
        if score.value is not None:
            score.value += session.episode.parts.get("env", 0.0)
        record(session.episode, "env", score, {"env", *self._config.reward}, replace=True)
