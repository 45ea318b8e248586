"""One `[agent]` section, found and checked: its agent and its rewards."""

from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from typing import Any

from skerry.agents.agent import Agent
from skerry.agents.environments import EnvironmentAgent
from skerry.agents.own_loop import OwnLoopAgent
from skerry.agents.rewards import Rewards
from skerry.agents.tools import ToolAgent
from skerry.config import AgentConfig
from skerry.errors import UsageError
from skerry.workers.code_digest import code_digest
from skerry.workers.pinned import one_version

NEVER = 1e9  # seconds


class AgentSetup:
    """An agent with its rewards. `code_digest` changes when the user's code that they run is edited."""

    @one_version()
    def __init__(self, config: AgentConfig, system: str | None, debug: bool, is_scored: bool = True) -> None:
        if debug:  # a breakpoint must not run into a deadline
            config = config.model_copy(update=dict.fromkeys(("timeout", "tool_timeout"), NEVER))
        self.config, self.agent = config, Agent(system)
        for chosen, kind in ((config.tools, ToolAgent), (config.env, EnvironmentAgent), (config.run, OwnLoopAgent)):
            if chosen:
                self.agent = kind(config, system, debug)
        if is_scored and not config.reward and not self.agent.reward_name:
            raise UsageError('agent.reward is required: "math", "exact", "file.py:function" or "module:function".')
        if self.agent.reward_name in config.reward:
            raise UsageError(
                f'agent.reward: "{self.agent.reward_name}" names the agent\'s own part. Take another name.'
            )
        self.rewards = Rewards(config, self.agent.reward_name, debug)
        self.columns = self.rewards.columns | self.agent.columns
        if unused := config.args.keys() - self.rewards.takes - self.agent.takes:
            raise UsageError(f'agent.args.{min(unused)}: none of your functions takes "{min(unused)}".')
        self.code_digest = code_digest(_functions(config))

    async def start(self, stack: AsyncExitStack) -> None:
        stack.push_async_callback(self.rewards.close)
        await self.rewards.start()
        if self.agent.workers:
            stack.push_async_callback(self.agent.workers.close)
            await self.agent.workers.warm_up(self.agent.is_async)


def _functions(config: AgentConfig) -> Iterator[str | Callable[..., Any]]:
    """Every function that the section names or holds, those among its arguments included."""
    yield from config.tools
    yield from (function for function in (config.env, config.run) if function is not None)
    yield from filter(callable, config.args.values())
    for part in config.reward.values():
        yield part.fn
        yield from filter(callable, part.args.values())
