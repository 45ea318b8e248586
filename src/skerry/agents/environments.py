"""`agent.env`: a class with `reset` and `step`, or in TRL's form, one whose public methods are tools."""

import asyncio
import contextlib
import functools
import inspect
import itertools
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

from skerry.agents.agent import Dialogue, WorkerAgent
from skerry.agents.observations import from_environment
from skerry.agents.scores import Score, read_verdict, record
from skerry.agents.session import Session
from skerry.agents.tools import Tool, converse
from skerry.chat.messages import as_parts, is_chat, opening, with_system
from skerry.chat.sizes import Capacity
from skerry.config import AgentConfig
from skerry.errors import BadMessages, UsageError, UserCodeFailed
from skerry.records import Feedback, Message, Task
from skerry.workers.functions import Signature, is_async, resolve, user_errors
from skerry.workers.rpc import RpcClient, WorkerDied, WorkerError
from skerry.workers.worker_pool import WorkerPool

GIVEN = {"task", "prompt", "seed"}
PROTOCOL = {"reset", "step", "close", "get_reward"}


class Environments:
    """The instances of one class that live in this process, by key."""

    def __init__(self, config: AgentConfig) -> None:
        assert config.env is not None
        self._class = resolve(config.env, "agent.env", {})
        methods = {name: f for name, f in inspect.getmembers(self._class, inspect.isfunction) if name[0] != "_"}
        if not inspect.isclass(self._class) or "reset" not in methods:
            raise UsageError(f"agent.env: {self._class!r} must be a class with a method reset.")
        self.has = methods.keys() & PROTOCOL
        self.is_async = any(map(is_async, methods.values()))
        self.signatures = {
            "__init__": Signature(self._class, "the environment", config.args),
            "reset": Signature(methods["reset"], "the environment's reset", config.args, skip=1),
        }
        exposed = () if "step" in methods else (name for name in methods if name not in PROTOCOL)
        self.tools = {name: Tool(methods[name], config.args, config.max_result_tokens) for name in exposed}
        self._instances: dict[int, Any] = {}

    def call(self, key: int, capacity: Capacity, method: str, *args: Any) -> Any:
        if method in self.tools:
            return self.tools[method].use(args[0], self._instances[key])
        with user_errors():
            return _read(method, self._invoke(key, method, *args), capacity)

    async def call_async(self, key: int, capacity: Capacity, method: str, *args: Any) -> Any:
        if method in self.tools:
            return await self.tools[method].use_async(args[0], self._instances[key])
        with user_errors():
            result = self._invoke(key, method, *args)
            return _read(method, await result if inspect.isawaitable(result) else result, capacity)

    def _invoke(self, key: int, method: str, *args: Any) -> Any:
        if method == "reset":
            self._instances[key] = self._class(**self.signatures["__init__"].fill(args[0]))
            return self._instances[key].reset(**self.signatures["reset"].fill(args[0]))
        if method == "close":
            return getattr(self._instances.pop(key, None), "close", lambda: None)()
        return getattr(self._instances[key], method)(*args)


def _read(method: str, result: Any, capacity: Capacity) -> Any:
    """Results become plain data here, where the user's own types can still be imported."""
    if method == "step":
        if not isinstance(result, Feedback):
            raise TypeError(f"step must return a skerry.Feedback, not {result!r:.80}")
        score = read_verdict({**(result.info or {}), "reward": result.reward})
        observation = from_environment(result.observation, capacity)
        return Feedback(observation, 0.0, bool(result.done), bool(result.truncated)), score
    if method == "reset":
        return from_environment(result, capacity)
    return read_verdict(result) if method == "get_reward" else None


class EnvironmentAgent(WorkerAgent):
    needs_prompt = False

    def __init__(self, config: AgentConfig, system: str | None, debug: bool) -> None:
        super().__init__(system)
        self._config, self._kind, self._keys = config, Environments(config), itertools.count()
        self.is_async, self.tools = self._kind.is_async, [tool.schema for tool in self._kind.tools.values()]
        self.reward_name = "env" if self._kind.has & {"step", "get_reward"} else None
        signatures = self._kind.signatures.values()
        self.columns = {name: each.label for each in signatures for name in each.required - GIVEN}
        self.takes = set().union(
            *(each.args for each in signatures), *(tool.args for tool in self._kind.tools.values())
        )
        guest, local = (Environments, config.without_rewards()), self._kind if debug else None
        self.workers = WorkerPool("agent.env", guest, config.max_processes, config.cleanup_seconds, config, local)

    async def play(self, task: Task, session: Session, host: RpcClient[Any]) -> None:
        async with self._instance(session, host) as call:
            given = task.row | {"task": task.row, "prompt": task.prompt, "answer": task.answer, "seed": session.seed}
            messages = self._opening(task, await call("reset", given))
            if "step" in self._kind.has:
                await self._step_through(
                    Dialogue(session, messages, self._config.observations or "user"), session, call
                )
            else:

                async def use(name: str, arguments: dict[str, Any]) -> Any:
                    async with asyncio.timeout(self._config.tool_seconds):
                        return await call(name, arguments)

                dialogue = Dialogue(session, messages, self._config.observations or "tool", self.tools)
                await converse(dialogue, session, self._config, self._kind.tools, use, at_once=False)
            if "get_reward" in self._kind.has:
                _add(session, await call("get_reward"), self._config.reward)

    async def _step_through(self, dialogue: Dialogue, session: Session, call: Callable[..., Any]) -> None:
        episode = session.episode
        while reply := await dialogue.next():
            feedback, score = await call("step", reply.text)
            episode.turn_rewards.append(score.value or 0.0)
            _add(session, score, self._config.reward)
            episode.limited |= feedback.truncated
            is_over = feedback.done or feedback.truncated or episode.drop_reason
            if feedback.observation or not is_over:
                dialogue.observe(feedback.observation or "")
            if is_over:
                return

    @contextlib.asynccontextmanager
    async def _instance(self, session: Session, host: RpcClient[Any]) -> AsyncIterator[Callable[..., Any]]:
        key = next(self._keys)
        method = Environments.call_async if self.is_async else Environments.call
        call = functools.partial(host.call, method, key, session.sampler.capacity)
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
        if is_chat(observation):
            return with_system(observation, self.system)
        if not task.prompt or (observation is not None and "step" in self._kind.has):
            if observation is None:
                raise BadMessages("The environment's reset returned None, and the task has no prompt.")
            return with_system([{"role": "user", "content": observation}], self.system)
        *earlier, last = opening(task, self.system)
        is_text = isinstance(last["content"], str) and isinstance(observation, str | None)
        joined = last["content"] + (observation or "") if is_text else as_parts(last["content"]) + as_parts(observation)
        return [*earlier, last | {"content": joined}]


def _add(session: Session, score: Score, rewards: Iterable[str]) -> None:
    """The environment's part is the sum of its rewards. Its other numbers keep their latest value."""
    if score.value is not None:
        score.value += session.episode.parts.get("env", 0.0)
    record(session.episode, "env", score, {"env", *rewards}, replace=True)
