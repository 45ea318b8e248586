"""The base of all agents."""

import abc
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from skerry.agents.session import Session
from skerry.chat.rendering import Tools
from skerry.chat.rows import tools_of
from skerry.errors import BadMessages
from skerry.records import Episode, Task
from skerry.workers.rpc import RpcClient
from skerry.workers.worker_pool import WorkerPool


class Agent[Worker](abc.ABC):
    """Plays one episode at a time in a session. `Worker` is what an episode holds from its start to its end."""

    needs_prompt = True  # whether each task must have one
    reward_name: str | None = None  # of the part of the reward that it scores by itself
    tools: Tools = ()  # the schemas of the tools that it can run

    def __init__(self, system: str | None = None) -> None:
        self.system = system
        self.columns: dict[str, str] = {}  # that the data must have, each with who needs it
        self.takes: set[str] = set()  # the keys of agent.args that it uses

    def tools_for(self, task: Task) -> Tools:
        """The schemas that the model is shown for a task: those of its row, or else the agent's own."""
        own_names = [tool["function"]["name"] for tool in self.tools]
        row_tools = tools_of(task.row)
        for tool in row_tools:
            name = tool["function"].get("name")
            if own_names and name not in own_names:
                raise BadMessages(f'column "tools" has {name!r:.80}, but the agent has only: {", ".join(own_names)}.')
        return row_tools or self.tools

    async def start(self, stack: AsyncExitStack) -> None:
        """Start what it needs for as long as `stack` is open."""
        return

    @abc.abstractmethod
    async def with_worker(self, attempt: Callable[[Worker], Awaitable[Episode]]) -> Episode:
        """Make an attempt at an episode, and another if its worker was lost through no fault of the episode."""

    @abc.abstractmethod
    async def play(self, task: Task, session: Session, worker: Worker) -> None:
        """Play `session.episode`."""


class StatelessAgent(Agent[None]):
    """An agent whose episodes need no process of their own."""

    async def with_worker(self, attempt: Callable[[None], Awaitable[Episode]]) -> Episode:
        return await attempt(None)


class StatefulAgent[Target](Agent[RpcClient[Target]]):
    """An agent whose user code keeps state through an episode, and so stays in one worker process."""

    workers: WorkerPool[Target]
    is_async: bool  # whether that code is, so that episodes can share a process

    async def start(self, stack: AsyncExitStack) -> None:
        stack.push_async_callback(self.workers.close)
        await self.workers.warm_up(self.is_async)

    async def with_worker(self, attempt: Callable[[RpcClient[Target]], Awaitable[Episode]]) -> Episode:
        return await self.workers.run(self.is_async, attempt)
