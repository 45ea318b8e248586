"""`agent.tools`: the model calls plain functions until it gives a reply without a call."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from skerry.agents.agent import StatelessAgent
from skerry.agents.dialogue import Dialogue
from skerry.agents.observations import Observation
from skerry.agents.session import Session
from skerry.agents.tool_functions import ERROR_CHARACTERS, Arguments, Toolbox
from skerry.chat.messages import ToolCall, opening
from skerry.chat.rendering import Renderer
from skerry.config import AgentConfig
from skerry.records import Task
from skerry.workers.rpc import RpcClient, WorkerDied, WorkerError
from skerry.workers.worker_pool import WorkerPool

STOP_SECONDS = 2  # for a tool that is interrupted, before its process is killed

UseTool = Callable[[str, Arguments], Awaitable[Observation]]


class ToolAgent(StatelessAgent):
    """Answers the model's tool calls. Each call takes whichever worker process is free."""

    def __init__(self, config: AgentConfig, system: str | None, debug: bool) -> None:
        super().__init__(system)
        self._config = config
        self._toolbox = Toolbox(config)
        self.tools = [tool.schema for tool in self._toolbox.values()]
        self.takes = {name for tool in self._toolbox.values() for name in tool.args}
        self.workers = WorkerPool(
            "agent.tools",
            Toolbox,
            config.without_rewards(),
            config,
            size=config.max_processes,
            grace=STOP_SECONDS,
            local=self._toolbox if debug else None,
        )

    async def start(self, stack: AsyncExitStack) -> None:
        stack.push_async_callback(self.workers.close)
        await self.workers.warm_up(shared=all(tool.is_async for tool in self._toolbox.values()))

    async def play(self, task: Task, session: Session, worker: None) -> None:
        tools = self.tools_for(task)
        dialogue = Dialogue(session, opening(task, self.system), self._config.observations or "tool", tools)
        use = functools.partial(self._use, session)
        await answer_tool_calls(dialogue, session, self._config, use, in_parallel=True)

    async def _use(self, session: Session, name: str, arguments: Arguments) -> Observation:
        is_async = self._toolbox[name].is_async

        async def call(worker: RpcClient[Toolbox]) -> Observation:
            async with asyncio.timeout(self._config.tool_seconds):
                if is_async:
                    return await worker.call(Toolbox.use_async, name, arguments)
                return await worker.call(Toolbox.use, name, arguments)

        try:
            return await self.workers.run(is_async, call, waiting=session.clock.stopped)
        except WorkerDied as error:
            return f"Error: {error}."


async def answer_tool_calls(
    dialogue: Dialogue, session: Session, config: AgentConfig, use: UseTool, in_parallel: bool
) -> None:
    """Sample replies and answer their calls, until a reply makes none."""
    names = [tool["function"]["name"] for tool in dialogue.tools]
    most_tokens = min(config.max_result_tokens, session.sampler.max_context_tokens // 4)

    async def answer(call: ToolCall) -> Observation:
        name = call["function"]["name"]
        if name not in names:
            return f"Error: there is no tool {name!r:.80}. The tools are: {', '.join(names)}."
        try:
            result = await use(name, call["function"]["arguments"])
        except TimeoutError:
            return f"Error: the tool took longer than {config.tool_seconds:g} seconds."
        except WorkerError as error:
            return f"Error: {str(error).strip().splitlines()[-1]:.{ERROR_CHARACTERS}}"
        return _shortened(result, session.sampler.renderer, most_tokens)

    while (reply := await dialogue.next_reply()) and (reply.calls or reply.malformed):
        if reply.malformed:
            dialogue.observe(f"Error: {reply.malformed}.")
        if in_parallel:
            results = await asyncio.gather(*map(answer, reply.calls))
        else:
            results = [await answer(call) for call in reply.calls]
        for call, result in zip(reply.calls, results, strict=True):
            dialogue.observe(result, call)


def _shortened(result: Observation, renderer: Renderer, tokens: int) -> Observation:
    """A result cut to `tokens`, which the texts among its images share."""
    if isinstance(result, str):
        return renderer.shorten(result, tokens)
    share = tokens // max(1, sum(isinstance(item, str) for item in result))
    return [renderer.shorten(item, share) if isinstance(item, str) else item for item in result]
