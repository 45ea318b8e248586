"""A reward function: one that scores an episode, or one in TRL's form, which scores a list of completions."""

import functools
import re
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from skerry.agents import snapshots
from skerry.agents.graders import BUILT_IN
from skerry.agents.scores import Score, read_verdict, storable
from skerry.config import AgentConfig, RewardConfig
from skerry.errors import UsageError, suggestion
from skerry.workers.functions import Signature, is_async, reraise_if_stopping, resolve, user_traceback

EPISODE_ARGUMENTS = {
    "task",
    "prompt",
    "completion",
    "solution_str",
    "reasoning",
    "content",
    "messages",
    "truncated",
    "unfinished_thinking",
    "seed",
}
GROUP_ARGUMENTS = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}
JUDGE_SHARE_OF_TIMEOUT = 0.9

AS_CHATS = "<as chats>"  # among the arguments for a prompt of plain text: `prompts` and `completions` as messages
# How Python complains when a function takes text for a list of messages.
TEXT_FOR_MESSAGES = re.compile("string indices must be integers|'str' object has no attribute")


class RewardSignature(Signature):
    """A reward's signature. `defaults` are arguments that only the process with the run's settings can work out."""

    defaults: Mapping[str, Any] = {}

    def select(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the arguments that the function takes. A row's own `seed` goes before the group's."""
        row = given.get("task")
        own_seed = {"seed": row["seed"]} if isinstance(row, Mapping) and "seed" in row else {}
        return super().select({**self.defaults, **given, **own_seed})


class RewardPart:
    """One reward function. `columns` must come from the data, and columns named in `hides` could not reach it."""

    def __init__(self, name: str, config: RewardConfig, agent: AgentConfig) -> None:
        self.name = name
        self.weight = config.weight
        self.function = resolve(config.fn, "agent.reward", BUILT_IN)
        origin = f"{getattr(self.function, '__module__', '')}:{getattr(self.function, '__name__', '')}"
        if origin.startswith("trl.") and ":get_" in origin:
            self.function = _made_by(self.function, name, config.args)
            config = config.model_copy(update={"args": {}})
        self.signature = RewardSignature(self.function, f'the reward "{name}"', {**agent.args, **config.args})
        if unknown := [key for key in config.args if not self.signature.takes(key)]:
            hint = suggestion(unknown[0], self.signature.names)
            raise UsageError(f'agent.reward.{name}.args: the function takes no "{unknown[0]}".{hint}')
        if origin == BUILT_IN["judge"]:  # a slow judge must fail by itself: a timeout is held against the model
            self.signature.defaults = {"give_up_after": JUDGE_SHARE_OF_TIMEOUT * agent.timeout}
        self.per_group = bool(self.signature.names & {"completions", "completion_ids"})
        self.per_group |= bool(agent.env) and "environments" in self.signature.names
        self.is_async = is_async(self.function)
        self.is_built_in = origin in BUILT_IN.values()
        takes_environments = self.per_group and _asks_for("environments", self.function, self.signature)
        self.environment_class = resolve(agent.env, "agent.env", {}) if takes_environments and agent.env else None
        self._needs_messages = False

        given = GROUP_ARGUMENTS if self.per_group else EPISODE_ARGUMENTS
        if self.environment_class:
            given = given | {"environments"}
        self.columns = self.signature.required - given
        # A built-in reward never means a column by these names.
        asked = set() if self.is_built_in else self.signature.names - self.signature.args.keys()
        self.hides = sorted(asked & (given | {"answer"}) - {"seed"})

    def score(self, arguments: dict[str, Any], count: int) -> list[Score]:
        """The scores of `count` episodes. An error in the function becomes theirs."""
        scores = [Score() for _ in range(count)]
        try:
            return self._read(self._call(arguments, scores), scores)
        except (Exception, SystemExit) as error:
            if self._may_need_messages(error, arguments):
                return self._note_success(self.score(_as_chats(arguments), count))
            return failed(user_traceback(error), count)

    async def score_async(self, arguments: dict[str, Any], count: int) -> list[Score]:
        scores = [Score() for _ in range(count)]
        try:
            return self._read(await self._call(arguments, scores), scores)
        except BaseException as error:
            reraise_if_stopping(error)
            if self._may_need_messages(error, arguments):
                return self._note_success(await self.score_async(_as_chats(arguments), count))
            return failed(user_traceback(error), count)

    def _may_need_messages(self, error: BaseException, arguments: dict[str, Any]) -> bool:
        """Whether the function was given text, as TRL gives for a prompt of plain text, and was written for chats."""
        was_given_text = AS_CHATS in arguments and not self._needs_messages
        return was_given_text and bool(TEXT_FOR_MESSAGES.search(str(error)))

    def _note_success(self, scores: list[Score]) -> list[Score]:
        """If a call with messages went well, give the function messages from now on."""
        self._needs_messages = not any(score.error for score in scores)
        return scores

    def _call(self, arguments: dict[str, Any], scores: list[Score]) -> Any:
        def log_extra(column: str, values: list[Any]) -> None:
            for score, value in zip(scores, values, strict=True):
                score.info[column] = storable(value)

        def log_metric(name: str, value: float) -> None:
            for score in scores:
                score.note(name, value)

        arguments = _as_chats(arguments) if self._needs_messages else _as_given(arguments)
        if self.environment_class:
            restore = functools.partial(snapshots.restore, self.environment_class)
            arguments["environments"] = list(map(restore, arguments["environments"]))
        if self.per_group:
            state = SimpleNamespace(**arguments.get("trainer_state", {}))
            arguments = arguments | {"trainer_state": state, "log_extra": log_extra, "log_metric": log_metric}
        return self.function(**self.signature.fill(arguments))

    def _read(self, result: Any, scores: list[Score]) -> list[Score]:
        is_list = hasattr(result, "__len__") and not isinstance(result, Mapping)
        if self.per_group and not (is_list and len(result) == len(scores)):
            raise TypeError(f"it must return a list of {len(scores)} rewards, one a completion, not {result!r:.80}")
        return list(map(read_verdict, result if self.per_group else [result], scores, strict=True))


def _as_given(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name != AS_CHATS}


def _as_chats(arguments: dict[str, Any]) -> dict[str, Any]:
    return _as_given(arguments) | arguments.get(AS_CHATS, {})


def _asks_for(name: str, function: Callable[..., Any], signature: Signature) -> bool:
    """Whether a function has this parameter, or looks the name up in its **kwargs."""
    constants = getattr(getattr(function, "__code__", None), "co_consts", ())
    return name in signature.names or (signature.takes(name) and name in constants)


def failed(cause: str, count: int) -> list[Score]:
    return [Score(error=cause) for _ in range(count)]


def _made_by(factory: Any, name: str, args: dict[str, Any]) -> Any:
    """The reward that one of TRL's `get_...` functions makes of these settings."""
    try:
        return factory(**args)
    except (TypeError, ValueError) as error:
        raise UsageError(f"agent.reward.{name}.args: {error}.") from None


class RewardParts(dict[str, RewardPart]):
    """All of an agent's reward functions by name. Each worker process builds its own."""

    def __init__(self, config: AgentConfig) -> None:
        for name, part in config.reward.items():
            self[name] = RewardPart(name, part, config)

    def score(self, name: str, arguments: dict[str, Any], count: int) -> list[Score]:
        return self[name].score(arguments, count)

    async def score_async(self, name: str, arguments: dict[str, Any], count: int) -> list[Score]:
        return await self[name].score_async(arguments, count)
