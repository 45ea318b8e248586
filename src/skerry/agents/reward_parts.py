"""A reward function: one that scores an episode, or one in TRL's form, which scores a list of completions."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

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
    "messages",
    "truncated",
    "unfinished_thinking",
    "seed",
}
GROUP_ARGUMENTS = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}
JUDGE_SHARE_OF_TIMEOUT = 0.9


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

    def __init__(self, name: str, config: RewardConfig, shared_args: Mapping[str, Any], timeout: float) -> None:
        self.name = name
        self.weight = config.weight
        self.function = resolve(config.fn, "agent.reward", BUILT_IN)
        origin = f"{getattr(self.function, '__module__', '')}:{getattr(self.function, '__name__', '')}"
        if origin.startswith("trl.") and ":get_" in origin:
            self.function = _made_by(self.function, name, config.args)
            config = config.model_copy(update={"args": {}})
        self.signature = RewardSignature(self.function, f'the reward "{name}"', {**shared_args, **config.args})
        if unknown := [key for key in config.args if not self.signature.takes(key)]:
            hint = suggestion(unknown[0], self.signature.names)
            raise UsageError(f'agent.reward.{name}.args: the function takes no "{unknown[0]}".{hint}')
        if origin == BUILT_IN["judge"]:  # a slow judge must fail by itself: a timeout is held against the model
            self.signature.defaults = {"give_up_after": JUDGE_SHARE_OF_TIMEOUT * timeout}
        self.per_group = bool(self.signature.names & {"completions", "completion_ids"})
        self.is_async = is_async(self.function)
        given = GROUP_ARGUMENTS if self.per_group else EPISODE_ARGUMENTS
        self.columns = self.signature.required - given
        # A built-in reward never means a column by these names.
        asked = set() if origin in BUILT_IN.values() else self.signature.names - self.signature.args.keys()
        self.hides = sorted(asked & (given | {"answer"}) - {"seed"})

    def score(self, arguments: dict[str, Any], count: int) -> list[Score]:
        """The scores of `count` episodes. An error in the function becomes theirs."""
        scores = [Score() for _ in range(count)]
        try:
            return self._read(self._call(arguments, scores), scores)
        except (Exception, SystemExit) as error:
            return failed(user_traceback(error), count)

    async def score_async(self, arguments: dict[str, Any], count: int) -> list[Score]:
        scores = [Score() for _ in range(count)]
        try:
            return self._read(await self._call(arguments, scores), scores)
        except BaseException as error:
            reraise_if_stopping(error)
            return failed(user_traceback(error), count)

    def _call(self, arguments: dict[str, Any], scores: list[Score]) -> Any:
        def log_extra(column: str, values: list[Any]) -> None:
            for score, value in zip(scores, values, strict=True):
                score.info[column] = storable(value)

        def log_metric(name: str, value: float) -> None:
            for score in scores:
                score.note(name, value)

        if self.per_group:
            state = SimpleNamespace(**arguments.get("trainer_state", {}))
            arguments = arguments | {"trainer_state": state, "log_extra": log_extra, "log_metric": log_metric}
        return self.function(**self.signature.fill(arguments))

    def _read(self, result: Any, scores: list[Score]) -> list[Score]:
        is_list = hasattr(result, "__len__") and not isinstance(result, Mapping)
        if self.per_group and not (is_list and len(result) == len(scores)):
            raise TypeError(f"it must return a list of {len(scores)} rewards, one a completion, not {result!r:.80}")
        return list(map(read_verdict, result if self.per_group else [result], scores))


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
            self[name] = RewardPart(name, part, config.args, config.timeout)

    def score(self, name: str, arguments: dict[str, Any], count: int) -> list[Score]:
        return self[name].score(arguments, count)

    async def score_async(self, name: str, arguments: dict[str, Any], count: int) -> list[Score]:
        return await self[name].score_async(arguments, count)
