"""`agent.run`: the user's function drives the episode, through the gateway or through `session.chat`."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from skerry.agents.agent import WorkerAgent
from skerry.agents.scores import Score, read_verdict, record
from skerry.agents.session import Session
from skerry.chat.sizes import Capacity
from skerry.config import AgentConfig
from skerry.records import Message, Task
from skerry.workers.functions import Signature, is_async, resolve, user_errors
from skerry.workers.rpc import RpcClient
from skerry.workers.worker_pool import WorkerPool

if TYPE_CHECKING:
    from skerry.agents.gateway.server import Gateway

GIVEN = {"task", "prompt", "seed", "session"}
Ask = Callable[..., "Future[str]"]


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
        return f"{self.anthropic_url}/v1"

    def chat(self, messages: list[Message]) -> Any:
        """The reply's text. An `async` function awaits it, and a plain one just calls it."""
        return self._chat(messages)


class Solver:
    def __init__(self, config: AgentConfig) -> None:
        assert config.run is not None
        self._function = resolve(config.run, "agent.run", {})
        self.signature, self.is_async = Signature(self._function, "the agent", config.args), is_async(self._function)
        # SDKs obey a proxy setting, and a proxy can neither reach the gateway nor be shown its keys.
        exempt = dict.fromkeys([*(os.getenv("no_proxy") or os.getenv("NO_PROXY") or "").split(","), "127.0.0.1"])
        os.environ["no_proxy"] = ",".join(filter(None, exempt)) if "*" not in exempt else "*"

    def solve(self, given: dict[str, Any], access: tuple[Any, ...], capacity: Capacity, ask: Ask) -> Score:
        def chat(messages: list[Message]) -> str:
            return ask(capacity.overflow(messages) or messages).result()

        with user_errors():
            return read_verdict(self._call(given, access, chat))

    async def solve_async(self, given: dict[str, Any], access: tuple[Any, ...], capacity: Capacity, ask: Ask) -> Score:
        async def chat(messages: list[Message]) -> str:
            return await asyncio.wrap_future(ask(capacity.overflow(messages) or messages))

        with user_errors():
            return read_verdict(await self._call(given, access, chat))

    def _call(self, given: dict[str, Any], access: tuple[Any, ...], chat: Callable[..., Any]) -> Any:
        session = AgentSession(access[0], access[1], access[2], given["seed"], chat)
        return self._function(**self.signature.fill(given | {"session": session}))


class OwnLoopAgent(WorkerAgent):
    needs_prompt, reward_name = False, "run"
    gateway: "Gateway"

    def __init__(self, config: AgentConfig, system: str | None, debug: bool) -> None:
        super().__init__(system)
        solver, self._taken = Solver(config), {"run", *config.reward}
        self.is_async, self.takes = solver.is_async, set(solver.signature.args)
        self.columns = dict.fromkeys(solver.signature.required - GIVEN, "the agent")
        local = solver if debug else None
        self.workers = WorkerPool(
            "agent.run", (Solver, config.without_rewards()), config.max_processes, config.cleanup_seconds, config, local
        )

    async def play(self, task: Task, session: Session, host: RpcClient[Any]) -> None:
        given = task.row | {"task": task.row, "prompt": task.prompt, "answer": task.answer, "seed": session.seed}
        with self.gateway.admit(session) as key:
            access, method = (self.gateway.url, key, self.gateway.model), "solve_async" if self.is_async else "solve"
            score = await host.call_by_name(method, given, access, session.sampler.capacity, callback=session.chat)
            record(session.episode, "run", score, self._taken)
