"""What a reward function, an environment or an agent returned, as plain data."""

import json
import math
import numbers
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from skerry.records import Episode


@dataclass
class Score:
    """One verdict on one episode."""

    value: float | None = None
    curves: dict[str, float] = field(default_factory=dict)  # further numbers, which become metrics
    info: dict[str, Any] = field(default_factory=dict)  # all else, which is only stored
    error: str | None = None

    def note(self, name: str, value: object) -> None:
        """Keep a further value that the function has reported."""
        if (number := _finite(value)) is not None:
            self.curves[name] = number
        else:
            self.info[name] = storable(value)


def read_verdict(verdict: Any, score: Score | None = None) -> Score:
    """A function's result, which is a number, None or a dict, as a score. It fills in `score`, if given."""
    score = score or Score()
    if isinstance(verdict, Mapping):
        key = next((key for key in ("reward", "score") if key in verdict), None)
        if key is None:
            score.error = f'its dict has no "reward" or "score" (found: {", ".join(map(str, verdict))})'
            return score
        for name, value in verdict.items():
            if name != key:
                score.note(str(name), value)
        verdict = verdict[key]
    if verdict is not None:
        score.value = _finite(verdict)
        if score.value is None:
            score.error = f"it returned {verdict!r:.80}, which is not a finite number"
    return score


def record(episode: Episode, name: str, score: Score, taken: Container[str], replace: bool = False) -> None:
    """Add a score to an episode, as the reward's part `name`.

    A further number gets that name in front if its own is `taken`, or if the episode has it and `replace` is off.
    """
    if score.value is not None:
        episode.parts[name] = score.value
    for curve, value in score.curves.items():
        clashes = curve in taken or (curve in episode.parts and not replace)
        episode.parts[f"{name}/{curve}" if clashes else curve] = value
    episode.info |= score.info
    if score.error is not None:
        episode.drop("reward_error", f'The reward "{name}" failed: {score.error}')


def storable(value: object) -> object:
    """The value as JSON can hold it."""
    return json.loads(json.dumps(value, default=repr, skipkeys=True), parse_constant=str)


def _finite(value: Any) -> float | None:
    """The value as a float, if it is a finite scalar of Python, NumPy or torch. Text never is."""
    is_number = isinstance(value, numbers.Number) or (getattr(value, "ndim", None) == 0 and not isinstance(value, str))
    return float(value) if is_number and not isinstance(value, complex) and math.isfinite(value) else None
