"""The settings of agents, rewards and the gateway."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from skerry.config.types import Address, Function, Location, Section, as_list

MAX_RESULT_TOKENS = 2048


class RewardConfig(Section):
    fn: Function
    """One of "math", "exact", "judge", "reasoning_gym", "file.py:function" or "module:function"."""
    weight: float = 1.0
    """Its factor in the sum."""
    args: dict[str, Any] = {}
    """More arguments for the function, by name."""

    @model_validator(mode="before")
    @classmethod
    def _from_function(cls, value: Any) -> Any:
        return value if isinstance(value, dict | RewardConfig) else {"fn": value}


class AgentConfig(Section):
    reward: dict[str, RewardConfig] = {}
    """One of "math", "exact", "judge", "reasoning_gym", "file.py:function" or "module:function"; a list of
    those; or tables NAME = {fn, weight, args}."""
    tools: list[Function] = []
    """Functions that the model may call."""
    env: Function | None = None
    """An environment's class."""
    run: Function | None = None
    """A function that drives the episode itself."""
    args: dict[str, Any] = {}
    """Values for any of your functions that has a parameter of that name."""
    success: str | None = None
    """The number that pass@k, the correct-episode metrics and dynamic sampling read, if not the reward."""
    success_threshold: float = 1.0
    """An episode is correct at or above this."""
    timeout: PositiveFloat = 600.0
    """Seconds for an episode's own work, and for each reward call. Waits for the engine or a worker do not count."""
    on_timeout: Literal["lowest", "drop"] | float = "lowest"
    """The reward of an episode that runs past that, or whose reward call does. "lowest" is the lowest in its group,
    or 0 if that is lower. "drop" leaves the episode out of training."""
    on_limit: Literal["lowest"] | float = "lowest"
    """The reward of an episode that runs out of context, turns or tokens, and that nothing has scored."""
    cleanup_seconds: PositiveFloat = 15.0
    """The time that a cancelled agent, or an environment's close(), gets before its process is killed."""
    max_turns: PositiveInt = 64
    """Model calls in an episode."""
    observations: Literal["user", "tool", "inline"] | None = None
    """How results reach the model: as a message of that role, or appended to the open turn after a rollout.stop
    string. By default "tool" for tools and "user" for an environment's step."""
    tool_timeout: PositiveFloat | None = None
    """Seconds for one tool call. By default 60, or half of timeout if that is less."""
    max_result_tokens: PositiveInt = MAX_RESULT_TOKENS
    """A tool's result is cut to this, or to a quarter of the context if that is less."""
    tool_call_tags: Annotated[list[str], Field(min_length=2, max_length=2)] | None = None
    """The strings before and after a call's JSON. By default the tokenizer parses calls if it can, and otherwise
    these are read from the chat template."""
    response_template: Location | None = None
    """A JSON file with a response template in transformers' format, for calls that are not JSON."""
    workers: PositiveInt | None = None
    """Processes for plain (not async) rewards. By default one a core, up to 8."""
    max_processes: PositiveInt = 128
    """Processes for plain tools, environments and agents. Each serves one call or episode at a time."""
    ray: str | None = None
    """Run all those processes on the Ray cluster at this address, such as "auto"."""
    ray_options: dict[str, Any] = {}
    """Ray's options for each, such as {num_cpus = 1}."""

    _one_or_many = field_validator("tools", mode="before")(as_list)

    @property
    def tool_seconds(self) -> float:
        return self.tool_timeout or min(60.0, self.timeout / 2)

    def without_rewards(self) -> Self:
        """What an agent's worker is sent, so that it does not import them."""
        return self.model_copy(update={"reward": {}})

    @model_validator(mode="after")
    def _one_contract(self) -> Self:
        if sum(map(bool, (self.tools, self.env, self.run))) > 1:
            raise ValueError("give only one of tools, env and run")
        if self.ray_options and not self.ray:
            raise ValueError("agent.ray_options needs agent.ray")
        if self.ray == "local":
            raise ValueError(
                'agent.ray needs a cluster that is running. Start one with `ray start --head`, and give "auto"'
            )
        return self

    @field_validator("reward", mode="before")
    @classmethod
    def _name_the_parts(cls, value: Any) -> Any:
        if isinstance(value, dict) and "fn" not in value:
            return value
        named: dict[str, Any] = {}
        for part in as_list(value):
            name = _function_name(part.get("fn") if isinstance(part, dict) else part)
            named[f"{name}_{len(named) + 1}" if name in named else name] = part
        return named


def _function_name(function: str | Callable[..., Any] | None) -> str:
    name = function.rpartition(":")[2] if isinstance(function, str) else getattr(function, "__name__", "")
    return name if name.isidentifier() else "reward"


class GatewayConfig(Section):
    listen: Address = "127.0.0.1:0"
    """The address on which agent.run's clients are served. Port 0 is any free one."""
    public_url: Annotated[str, Field(pattern=r"^https?://.+")] | None = None
    """The URL that sessions give out, if sandboxes reach the gateway by another address."""
    max_body_bytes: PositiveInt = 2**25
    """A larger request is refused."""
