"""The [rollout] section: how the episodes for training are sampled."""

from typing import Annotated

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from skerry.config.types import Section, as_list

EVALUATION_ONLY = ("top_k", "top_p", "repetition_penalty")


class RolloutConfig(Section):
    """How the training episodes are sampled. An episode is one attempt at a task, and a group is all attempts at it."""

    groups_per_step: PositiveInt = 4
    """The number of tasks (prompts) in one step's batch."""
    group_size: PositiveInt = 8
    """The number of episodes for each task (TRL's `num_generations`)."""
    min_group_size: PositiveInt = 2
    """A group with fewer usable episodes than this is dropped, and another task takes its place. The default is 1 for
    an estimator that does not compare a group's episodes."""
    max_new_tokens: PositiveInt = 1024
    """The most tokens in one reply (TRL's `max_completion_length`). A reply also ends when the context is full."""
    max_context_tokens: PositiveInt | None = None
    """The most tokens in a prompt and its reply together. By default the model's own limit."""
    max_episode_tokens: PositiveInt | None = None
    """The most tokens that the model samples in one episode, over all its turns."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature. Training samples from the full distribution, with no top-k or top-p."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Strings that end a reply. The string stays in the completion."""
    stop_ids: list[NonNegativeInt] = []
    """Token ids that end a reply, besides the model's own end-of-sequence tokens."""
    max_staleness: NonNegativeInt = 0
    """How many steps old the weights that sampled a trained token may be. With 0, each step samples and then trains.
    Above 0, sampling goes on during training."""
    patience: NonNegativeFloat = 3.0
    """How long a step waits for a slow group that would otherwise exceed `max_staleness`, as a multiple of the time
    that the median group takes."""
    max_concurrent_episodes: PositiveInt = 1024
    """The most episodes that run at once."""
    dynamic_sampling: bool = False
    """Drop each group whose episodes all have the same score, and sample another in its place (as in DAPO)."""
    max_tries: PositiveInt = 32
    """The run stops if it drops `max_tries * groups_per_step` groups without filling one batch."""

    _accept_single_value = field_validator("stop", "stop_ids", mode="before")(as_list)

    @model_validator(mode="before")
    @classmethod
    def _refuse_truncated_sampling(cls, value: object) -> object:
        for name in EVALUATION_ONLY:
            if isinstance(value, dict) and name in value:
                raise ValueError(
                    f"rollout.{name} is refused: the gradient is right only for samples from the full distribution. "
                    f"For evaluation, set eval.{name}"
                )
        return value
