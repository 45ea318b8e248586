"""What the three contracts have in common, and the agent that asks once."""

from collections.abc import Awaitable, Callable
from typing import Any

from skerry.agents.session import Reply, Session
from skerry.chat.messages import is_chat, opening
from skerry.chat.rendering import Tools
from skerry.errors import ContextOverflow, LimitReached
from skerry.records import Episode, Message, Task
from skerry.workers.rpc import RpcClient
from skerry.workers.worker_pool import WorkerPool


class Agent:
    """`columns` maps the arguments that must come from the data to who needs them."""

    needs_prompt = True
    reward_name: str | None = None  # of the part that it scores by itself
    tools: Tools = ()
    workers: WorkerPool | None = None
    is_async = False

    def __init__(self, system: str | None = None) -> None:
        self.system = system
        self.columns: dict[str, str] = {}
        self.takes: set[str] = set()  # of agent.args

    async def with_worker(self, attempt: Callable[[RpcClient[Any] | None], Awaitable[Episode]]) -> Episode:
        """Make an attempt at an episode, with the process that it needs from start to end."""
        return await attempt(None)

    async def play(self, task: Task, session: Session, host: Any) -> None:
        await session.chat(opening(task, self.system))


class WorkerAgent(Agent):
    """One whose code keeps state through an episode."""

    workers: WorkerPool

    async def with_worker(self, attempt: Callable[[RpcClient[Any] | None], Awaitable[Episode]]) -> Episode:
        return await self.workers.run(self.is_async, attempt)


class Dialogue:
    """A conversation that Skerry drives. `how` is the value of agent.observations."""

    def __init__(self, session: Session, messages: list[Message], how: str, tools: Tools = ()) -> None:
        self._session, self._how, self._tools = session, how, tools
        self._messages = session.adopt(messages)
        self._reply: Reply | None = None
        self._inline: str | None = None

    async def next(self) -> Reply | None:
        """None if a limit has ended the episode."""
        session = self._session
        try:
            if self._reply and self._inline is not None:
                self._reply = await session.resume(self._reply, self._inline, self._tools)
            else:
                self._reply = await session.sample(self._messages, self._tools)
        except (ContextOverflow, LimitReached):
            if not session.episode.turns:
                raise
            return None
        session.commit(self._reply)
        self._messages, self._inline = self._reply.messages, None
        return self._reply

    def observe(self, content: Any, call: dict[str, Any] | None = None) -> None:
        """`content` is text, an image, a list of those, or whole messages."""
        is_open = self._reply is not None and not self._reply.said.stop_token
        if self._how == "inline" and is_open and isinstance(content, str):
            self._inline = (self._inline or "") + content
            return
        if is_chat(content):
            added = content
        elif self._how == "tool":
            answers = {"name": call["function"]["name"], "tool_call_id": call["id"]} if call else {}
            added = [{"role": "tool", "content": content} | answers]
        else:
            added = [{"role": "user", "content": content}]
        self._messages = self._session.episode.messages = self._messages + self._session.adopt(added)
