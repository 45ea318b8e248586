"""One reward function: which arguments it gets, and what its result means."""

import inspect
import json
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from skerry.agents.functions import reraise_if_stopping, resolve, user_traceback
from skerry.agents.graders import BUILT_IN
from skerry.config import AgentConfig, RewardConfig
from skerry.errors import UsageError, suggestion

EPISODE_ARGUMENTS = {"task", "prompt", "completion", "messages", "truncated", "seed"}
GROUP_ARGUMENTS = {"prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"}


@dataclass
class Score:
    """One function's verdict on one episode."""

    value: float | None = None
    curves: dict[str, float] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


class RewardPart:
    def __init__(self, name: str, config: RewardConfig, shared_args: Mapping[str, Any]) -> None:
        self.name, self.weight = name, config.weight
        self._function = resolve(config.fn, "agent.reward", BUILT_IN)
        try:
            parameters = list(inspect.signature(self._function).parameters.values())
        except ValueError:
            raise UsageError(f'The reward "{name}" has no signature to fill by name. Wrap it in a function.') from None
        if positional := [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY and p.default is p.empty]:
            raise UsageError(f'The reward "{name}" takes "{positional[0]}" by position, but arguments go by name.')
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._names = {p.name for p in named}
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        if unknown := [key for key in config.args if not self.takes(key)]:
            raise UsageError(
                f'agent.reward.{name}.args: the function takes no "{unknown[0]}".{suggestion(unknown[0], self._names)}'
            )
        self._args = {key: value for key, value in shared_args.items() if self.takes(key)} | config.args
        self.per_group = bool(self._names & {"completions", "completion_ids"})
        self.is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))
        given = self._args.keys() | (GROUP_ARGUMENTS if self.per_group else EPISODE_ARGUMENTS)
        self.columns = [p.name for p in named if p.default is p.empty and p.name not in given]

    def takes(self, name: str) -> bool:
        return self._takes_all or name in self._names

    def score(self, arguments: dict[str, Any], count: int) -> list[Score]:
        scores = [Score() for _ in range(count)]
        try:
            return self._read(self._call(arguments, scores), scores)
        except (Exception, SystemExit) as error:
            return self.failed(user_traceback(error), count)

    async def score_async(self, arguments: dict[str, Any], count: int) -> list[Score]:
        scores = [Score() for _ in range(count)]
        try:
            return self._read(await self._call(arguments, scores), scores)
        except BaseException as error:
            reraise_if_stopping(error)
            return self.failed(user_traceback(error), count)

    def failed(self, cause: str, count: int) -> list[Score]:
        return [Score(error=f'The reward "{self.name}" failed: {cause}') for _ in range(count)]

    def _call(self, arguments: dict[str, Any], scores: list[Score]) -> Any:
        def log_extra(column: str, values: list[Any]) -> None:
            for score, value in zip(scores, values, strict=True):
                score.info[column] = _storable(value)

        def log_metric(name: str, value: float) -> None:
            for score in scores:
                _note(score, name, value)

        if self.per_group:
            state = SimpleNamespace(**arguments.get("trainer_state", {}))
            arguments = arguments | {"trainer_state": state, "log_extra": log_extra, "log_metric": log_metric}
        return self._function(**{key: value for key, value in arguments.items() if self.takes(key)} | self._args)

    def _read(self, result: Any, scores: list[Score]) -> list[Score]:
        if self.per_group and (
            not hasattr(result, "__len__") or isinstance(result, Mapping) or len(result) != len(scores)
        ):
            raise TypeError(f"it must return a list of {len(scores)} rewards, one a completion, not {result!r:.80}")
        for score, verdict in zip(scores, result if self.per_group else [result], strict=True):
            try:
                _read_verdict(verdict, score)
            except (TypeError, ValueError) as error:
                score.error = self.failed(str(error), 1)[0].error
        return scores


def _read_verdict(verdict: Any, score: Score) -> None:
    if isinstance(verdict, Mapping):
        key = next((key for key in ("reward", "score") if key in verdict), None)
        if key is None:
            raise ValueError(f'its dict has no "reward" or "score" (found: {", ".join(map(str, verdict))})')
        for name, value in verdict.items():
            if name != key:
                _note(score, str(name), value)
        verdict = verdict[key]
    if verdict is not None:
        score.value = _finite(verdict)
        if score.value is None:
            raise ValueError(f"it returned {verdict!r:.80}, which is not a finite number")


def _note(score: Score, name: str, value: Any) -> None:
    if (number := _finite(value)) is not None:
        score.curves[name] = number
    else:
        score.info[name] = _storable(value)


def _finite(value: Any) -> float | None:
    """Python's, NumPy's and torch's scalars count. Text does not."""
    is_number = isinstance(value, numbers.Number) or (getattr(value, "ndim", None) == 0 and not isinstance(value, str))
    return float(value) if is_number and math.isfinite(value) else None


def _storable(value: Any) -> Any:
    return json.loads(json.dumps(value, default=repr, skipkeys=True), parse_constant=str)


class RewardParts(dict[str, RewardPart]):
    """All of a run's reward functions by name. Each worker process builds its own."""

    def __init__(self, config: AgentConfig) -> None:
        if not config.reward:
            raise UsageError('agent.reward is required: "math", "exact", "file.py:function" or "module:function".')
        super().__init__({name: RewardPart(name, part, config.args) for name, part in config.reward.items()})
        for key in config.args:
            if not any(part.takes(key) for part in self.values()):
                raise UsageError(f'agent.args.{key}: none of your functions takes "{key}".')

    @property
    def columns(self) -> dict[str, str]:
        """The arguments that must come from the data, and who needs each."""
        return {column: f'the reward "{part.name}"' for part in self.values() for column in part.columns}

    def score(self, name: str, arguments: dict[str, Any], count: int) -> list[Score]:
        return self[name].score(arguments, count)
