"""`agent.run`: the user's function drives the episode, through the gateway or through `session.chat`."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from skerry.agents.agent import StatefulAgent
from skerry.agents.scores import Score, read_verdict, record
from skerry.agents.session import Session
from skerry.chat.rendering import Tools
from skerry.chat.sizes import Capacity
from skerry.config import AgentConfig
from skerry.records import Message, Task
from skerry.workers.functions import Signature, is_async, resolve, user_errors
from skerry.workers.rpc import RpcClient
from skerry.workers.worker_pool import WorkerPool

if TYPE_CHECKING:
    from skerry.agents.gateway.server import Gateway

GIVEN = {"task", "prompt", "seed", "session"}  # the arguments that Skerry has for the function, besides the columns

AskRun = Callable[..., "Future[str]"]  # calls `Session.chat` in the run's process


@dataclass(frozen=True)
class AgentSession:
    """What the user's function gets as `session`. The key works until the function returns."""

    anthropic_url: str
    api_key: str = field(repr=False)
    model: str
    seed: int
    _chat: Callable[[list[Message]], Any] = field(repr=False)

    @property
    def base_url(self) -> str:
        """The URL for an OpenAI client."""
        return f"{self.anthropic_url}/v1"

    def chat(self, messages: list[Message]) -> Any:
        """The reply's text. An `async` function awaits it, and a plain one just calls it."""
        return self._chat(messages)


@dataclass(frozen=True)
class EpisodeRequest:
    """What a worker needs to play one episode."""

    arguments: dict[str, Any]  # that the function may take
    gateway_url: str
    api_key: str
    model: str
    capacity: Capacity


class AgentFunction:
    """The user's function, in the process that runs it."""

    def __init__(self, config: AgentConfig) -> None:
        assert config.run is not None
        self._function = resolve(config.run, "agent.run", {})
        self.signature = Signature(self._function, "the agent", config.args)
        self.is_async = is_async(self._function)
        _exempt_loopback_from_proxy()

    def run(self, request: EpisodeRequest, ask: AskRun) -> Score:
        def chat(messages: list[Message]) -> str:
            return ask(request.capacity.overflow(messages) or messages).result()

        with user_errors():
            return read_verdict(self._call(request, chat))

    async def run_async(self, request: EpisodeRequest, ask: AskRun) -> Score:
        async def chat(messages: list[Message]) -> str:
            return await asyncio.wrap_future(ask(request.capacity.overflow(messages) or messages))

        with user_errors():
            return read_verdict(await self._call(request, chat))

    def _call(self, request: EpisodeRequest, chat: Callable[[list[Message]], Any]) -> Any:
        session = AgentSession(request.gateway_url, request.api_key, request.model, request.arguments["seed"], chat)
        return self._function(**self.signature.fill(request.arguments | {"session": session}))


class OwnLoopAgent(StatefulAgent[AgentFunction]):
    """Runs the user's function once for each episode. What it returns is the reward's part "run"."""

    needs_prompt = False
    reward_name = "run"
    gateway: Gateway  # set when the run starts

    def __init__(self, config: AgentConfig, system: str | None, debug: bool) -> None:
        super().__init__(system)
        function = AgentFunction(config)
        self._part_names = {"run", *config.reward}
        self.is_async = function.is_async
        self.takes = set(function.signature.args)
        self.columns = dict.fromkeys(function.signature.required - GIVEN, "the agent")
        self.workers = WorkerPool(
            "agent.run",
            AgentFunction,
            config.without_rewards(),
            config,
            size=config.max_processes,
            grace=config.cleanup_seconds,
            local=function if debug else None,
        )

    def tools_for(self, task: Task) -> Tools:
        """None: the function sends its own."""
        return ()

    async def play(self, task: Task, session: Session, worker: RpcClient[AgentFunction]) -> None:
        arguments = task.row | {"task": task.row, "prompt": task.prompt, "answer": task.answer, "seed": session.seed}
        with self.gateway.admit(session) as key:
            request = EpisodeRequest(arguments, self.gateway.url, key, self.gateway.model, session.sampler.capacity)
            method = AgentFunction.run_async if self.is_async else AgentFunction.run
            score = await worker.call_with_callback(method, request, callback=session.chat)
            record(session.episode, "run", score, self._part_names)


def _exempt_loopback_from_proxy() -> None:
    """SDKs obey a proxy setting, and a proxy can neither reach the gateway nor be shown its keys."""
    exempt = (os.getenv("no_proxy") or os.getenv("NO_PROXY") or "").split(",")
    hosts = dict.fromkeys(filter(None, [*exempt, "127.0.0.1"]))
    os.environ["no_proxy"] = "*" if "*" in hosts else ",".join(hosts)
