"""The [agent] section: what happens in an episode, and how it is scored."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from skerry.config.types import Function, Location, Section, as_list

MAX_RESULT_TOKENS = 2048
DEFAULT_TOOL_SECONDS = 60.0


class RewardConfig(Section):
    """One reward function. An episode's reward is the weighted sum of these."""

    fn: Function
    """The function: "math", "exact", "judge", "reasoning_gym", "file.py:function" or "module:function"."""
    weight: float = 1.0
    """The factor on its score in the sum."""
    args: dict[str, Any] = {}
    """More keyword arguments for the function."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_function(cls, value: object) -> object:
        return value if isinstance(value, dict | RewardConfig) else {"fn": value}


class AgentConfig(Section):
    """What happens in an episode, how it is scored, and where your code runs."""

    reward: dict[str, RewardConfig] = {}
    """The reward function: "math", "exact", "judge", "reasoning_gym", "file.py:function" or "module:function". For a
    sum of several, give a list of those, or one table for each: `NAME = {fn, weight, args}`."""
    tools: list[Function] = []
    """Python functions that the model may call as tools, each as "file.py:function"."""
    env: Function | None = None
    """The class of an environment that the model plays, as "file.py:Class"."""
    run: Function | None = None
    """Your own agent loop, as "file.py:function". It calls the model itself. Give only one of `tools`, `env` and
    `run`."""
    args: dict[str, Any] = {}
    """Keyword arguments for your code. Each goes to every reward, tool, environment or agent that has a parameter of
    its name."""
    success: str | None = None
    """The name of the reward part that says whether an episode is correct. pass@k, the metrics of correct episodes and
    dynamic sampling read it. By default they read the whole reward."""
    success_threshold: float = 1.0
    """An episode counts as correct if that number is at least this."""
    timeout: PositiveFloat = 600.0
    """The time limit in seconds for an episode, and for each call of a reward. Time spent waiting for the engine or for
    a free worker does not count."""
    on_timeout: Literal["lowest", "drop"] | float = "lowest"
    """The reward of an episode that exceeds `timeout`, or whose reward call does: a number, or "lowest" for the lowest
    reward in its group (at most 0). "drop" leaves the episode out of training."""
    on_limit: Literal["lowest"] | float = "lowest"
    """The reward of an episode that runs out of context, turns or tokens and gets no score: a number, or "lowest" as in
    `on_timeout`."""
    cleanup_seconds: PositiveFloat = 15.0
    """Seconds that a cancelled agent, or an environment's `close()`, has to finish before its process is killed."""
    max_turns: PositiveInt = 64
    """The most calls of the model in one episode."""
    observations: Literal["user", "tool", "inline"] | None = None
    """How the model sees a tool's result or an environment's observation. "user" and "tool" send a message with that
    role. "inline" appends the text to the model's own turn, after a `rollout.stop` string. By default "tool" for tools
    and "user" for environments."""
    tool_timeout: PositiveFloat | None = None
    """The time limit in seconds for one tool call. By default 60, or half of `timeout` if that is less."""
    max_result_tokens: PositiveInt = MAX_RESULT_TOKENS
    """A tool's result is cut to this many tokens, or to a quarter of the context if that is less."""
    tool_call_tags: Annotated[list[str], Field(min_length=2, max_length=2)] | None = None
    """The two strings that the model writes before and after a tool call's JSON. By default the tokenizer parses tool
    calls. If it cannot, the strings are found in the chat template."""
    response_template: Location | None = None
    """A JSON file with a response template in transformers' format. Use it if the model's tool calls are not JSON."""
    workers: PositiveInt | None = None
    """The number of processes that run reward functions that are not `async`. By default one for each core, up to 8."""
    max_processes: PositiveInt = 128
    """The most processes that run tools, environments and agents that are not `async`. Each process serves one call or
    episode at a time."""
    ray: str | None = None
    """The address of a running Ray cluster, such as "auto". The processes for your code then run on that cluster."""
    ray_options: dict[str, Any] = {}
    """Ray's actor options for each of those processes, such as `{num_cpus = 1}`."""

    _accept_single_value = field_validator("tools", mode="before")(as_list)

    @property
    def tool_seconds(self) -> float:
        """`tool_timeout`, or its default."""
        return self.tool_timeout or min(DEFAULT_TOOL_SECONDS, self.timeout / 2)

    def without_rewards(self) -> Self:
        """A copy to send to an agent's worker, which then need not import the rewards."""
        return self.model_copy(update={"reward": {}})

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        kinds_of_agent = [kind for kind in (self.tools, self.env, self.run) if kind]
        if len(kinds_of_agent) > 1:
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
    def _name_reward_parts(cls, value: object) -> object:
        """Turn one reward or a list of them into a table, in which each is named after its function."""
        if isinstance(value, dict) and "fn" not in value:
            return value
        parts: dict[str, object] = {}
        for part in as_list(value):
            name = _function_name(part.get("fn") if isinstance(part, dict) else part)
            if name in parts:
                name = f"{name}_{len(parts) + 1}"
            parts[name] = part
        return parts


def _function_name(function: object) -> str:
    """The name of a function or of "file.py:function", or "reward" for one that has none, such as a lambda."""
    name = function.rpartition(":")[2] if isinstance(function, str) else getattr(function, "__name__", "")
    return name if name.isidentifier() else "reward"
