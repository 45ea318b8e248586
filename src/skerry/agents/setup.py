"""One `[agent]` section, found and checked: its agent and its rewards."""

from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from typing import Any

from skerry.agents.agent import Agent
from skerry.agents.environments import EnvironmentAgent
from skerry.agents.own_loop import OwnLoopAgent
from skerry.agents.rewards import Rewards
from skerry.agents.single_turn import SingleTurnAgent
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
            config = config.model_copy(update={"timeout": NEVER, "tool_timeout": NEVER})
        self.config = config
        self.agent = _make_agent(config, system, debug)

        own_part = self.agent.reward_name
        if is_scored and not config.reward and not own_part:
            raise UsageError('agent.reward is required: "math", "exact", "file.py:function" or "module:function".')
        if own_part in config.reward:
            raise UsageError(f'agent.reward: "{own_part}" names the agent\'s own part. Take another name.')
        self.rewards = Rewards(config, own_part, debug)
        if isinstance(self.agent, EnvironmentAgent):
            self.agent.takes_snapshots = self.rewards.takes_environments

        self.columns = self.rewards.columns | self.agent.columns
        if unused := config.args.keys() - self.rewards.takes - self.agent.takes:
            raise UsageError(f'agent.args.{min(unused)}: none of your functions takes "{min(unused)}".')
        self.code_digest = code_digest(_functions(config))

    async def start(self, stack: AsyncExitStack) -> None:
        """Start the worker processes, which end with `stack`."""
        stack.push_async_callback(self.rewards.close)
        await self.rewards.start()
        await self.agent.start(stack)


def _make_agent(config: AgentConfig, system: str | None, debug: bool) -> Agent[Any]:
    if config.run:
        return OwnLoopAgent(config, system, debug)
    if config.env:
        return EnvironmentAgent(config, system, debug)
    if config.tools:
        return ToolAgent(config, system, debug)
    return SingleTurnAgent(system)


def _functions(config: AgentConfig) -> Iterator[str | Callable[..., Any]]:
    """Every function that the section names or holds, those among its arguments included."""
    yield from config.tools
    yield from (function for function in (config.env, config.run) if function is not None)
    yield from filter(callable, config.args.values())
    for part in config.reward.values():
        yield part.fn
        yield from filter(callable, part.args.values())
