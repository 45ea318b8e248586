"""The [eval] section: when the held-out tasks are played, and how they are sampled."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from skerry.config.types import Section


class EvalConfig(Section):
    """When the model is evaluated on the held-out tasks, and how it samples there."""

    every: NonNegativeInt = 0
    """The number of steps between evaluations. There is always one before training and one after, also with 0."""
    group_size: PositiveInt = 1
    """The number of episodes for each task."""
    max_tasks: PositiveInt | None = None
    """Evaluate on only this many tasks, from the start of each set. A run without data evaluates on this many held-out
    seeds."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature, where 0 is greedy. By default 0 if `group_size` is 1, and otherwise
    `rollout.temperature`."""
    top_k: PositiveInt | None = None
    """Sample only among this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only among the likeliest tokens whose probabilities add up to this."""
    repetition_penalty: PositiveFloat = 1.0
    """A value above 1 makes tokens that have already occurred less likely."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens in one reply. By default `rollout.max_new_tokens`."""
