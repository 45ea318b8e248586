"""The settings of what is learnt and how: the algorithm, the critic, LoRA and supervised training."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from skerry.config.types import Function, Location, Section, as_list
from skerry.errors import suggestion

GROUP_ESTIMATORS = ("grpo", "dr_grpo", "rloo", "reinforce_baseline")
RETURN_ESTIMATORS = ("reinforce", "gae")  # these work on each token's reward
BUILT_IN = {"estimator": (*GROUP_ESTIMATORS, *RETURN_ESTIMATORS, "distill"), "loss": ("ppo", "gspo", "cispo")}

Bounds = Annotated[list[NonNegativeFloat], Field(min_length=2, max_length=2)]
Share = Annotated[float, Field(ge=0, le=1)]


class AlgorithmConfig(Section):
    estimator: Function = "grpo"
    """How rewards become advantages: "grpo", "dr_grpo", "rloo", "reinforce_baseline", "reinforce", "gae", "distill"
    or "file.py:function"."""
    whiten: bool | None = None
    """Give the step's advantages a mean of 0 and a variance of 1. By default for the two reinforce estimators."""
    gamma: Share = 1.0
    """The discount from one sampled token to the next, for "reinforce" and "gae"."""
    gae_lambda: Share = 1.0
    """Lower values make "gae" trust the critic more, and the reward less."""
    loss: Function = "ppo"
    """One of "ppo", "gspo", "cispo" or "file.py:function"."""
    clip_ratio: Bounds = [0.8, 1.28]
    """The lower and upper bound on policy / old policy."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """A bound on that ratio where the advantage is negative, such as 3."""
    aggregation: Literal["token", "episode", "constant"] = "token"
    """The loss is the mean over tokens, the mean of the episodes' means, or the sum over episodes * the token limit."""
    correction: Literal["token", "sequence", "geometric", "off"] = "token"
    """A token's weight is old policy / sampler: its own, their product over its episode, or their geometric mean."""
    correction_mode: Literal["truncate", "clip", "mask"] = "truncate"
    """That weight is capped at the upper bound, clipped to both bounds, or set to 0 outside them."""
    correction_bounds: Bounds = [0.5, 2.0]
    """The bounds on that weight."""
    updates_per_step: PositiveInt = 1
    """Optimizer updates for each pass over a batch, which is cut by group."""
    epochs_per_step: PositiveInt = 1
    """Passes over each batch."""
    kl_loss_coef: NonNegativeFloat = 0.0
    """The weight in the loss of the KL divergence to the starting model. Without LoRA, that loads a second copy."""
    kl_reward_coef: NonNegativeFloat = 0.0
    """Its weight as a penalty on each token's reward, for "reinforce" and "gae"."""
    kl_estimator: Literal["k1", "k2", "k3"] | None = None
    """How that divergence is estimated. By default "k3" in the loss and "k1" in the reward."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""
    teacher: Location | None = None
    """A model with the same vocabulary. Its log-prob minus the policy's is added to each token's advantage."""
    distill_coef: PositiveFloat = 1.0
    """The factor on that difference."""
    length_penalty: NonNegativeFloat = 0.0
    """Taken off the reward for each sampled token."""
    overlong_tokens: NonNegativeInt = 0
    """Over this many tokens before a limit, a penalty rises from 0 to overlong_penalty."""
    overlong_penalty: PositiveFloat = 1.0
    """What is taken off the reward at the limit."""
    mask_truncated: bool = False
    """Leave truncated episodes out of the loss. They stay in the baseline and the denominator."""

    @property
    def compares_episodes(self) -> bool:
        return self.estimator in GROUP_ESTIMATORS

    @field_validator("estimator", "loss")
    @classmethod
    def _is_known(cls, value: Any, info: Any) -> Any:
        known = BUILT_IN[info.field_name]
        if isinstance(value, str) and ":" not in value and value not in known:
            choices = ", ".join(f'"{name}"' for name in known)
            raise ValueError(f'give {choices} or "file.py:function".{suggestion(value, known)}'.rstrip("."))
        return value

    @field_validator("clip_ratio", "correction_bounds")
    @classmethod
    def _brackets_one(cls, bounds: list[float]) -> list[float]:
        if not bounds[0] < 1 < bounds[1]:
            raise ValueError("these are bounds on a ratio and must bracket 1, such as [0.8, 1.28]")
        return bounds

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        steps_back, distills = self.estimator in RETURN_ESTIMATORS, self.estimator == "distill"
        refusals = {
            'estimator = "distill" needs algorithm.teacher': distills and not self.teacher,
            "distill_coef needs algorithm.teacher": self.distill_coef != 1 and not self.teacher,
            'estimator = "distill" ignores rewards, so whiten and length penalties would do nothing': (
                distills and (self.whiten or self.length_penalty or self.overlong_tokens)
            ),
            'kl_estimator = "k1" has an expected gradient of zero, so as a loss it does nothing. Take "k2" or "k3"': (
                self.kl_loss_coef and self.kl_estimator == "k1"
            ),
            'kl_reward_coef needs estimator = "reinforce" or "gae", which have a reward for each token. '
            "For the others, set kl_loss_coef": self.kl_reward_coef and not steps_back,
            'gamma needs estimator = "reinforce" or "gae": the others do not discount': (
                self.gamma != 1 and not steps_back
            ),
            'gae_lambda needs estimator = "gae"': self.gae_lambda != 1 and self.estimator != "gae",
            'dual_clip needs loss = "ppo" or "gspo"': self.dual_clip and self.loss not in ("ppo", "gspo"),
            "overlong_penalty needs overlong_tokens": self.overlong_penalty != 1 and not self.overlong_tokens,
        }
        if reason := next((reason for reason, applies in refusals.items() if applies), None):
            raise ValueError(reason)
        return self


class CriticConfig(Section):
    model: Location | None = None
    """The model under the value head, for estimator = "gae". By default a copy of the starting policy, with its
    own adapter if that has one. Another model needs the same vocabulary, and is trained in full."""
    lr: NonNegativeFloat = 1e-5
    """Its peak learning rate. Its optimizer takes all else from [optimizer]."""
    warmup_steps: NonNegativeInt = 0
    """The first steps, in which only the critic learns. The policy's schedule starts after them."""
    clip: PositiveFloat = 0.2
    """How far a value may move from the step's first estimate before its loss is clipped."""


class LoraConfig(Section):
    rank: PositiveInt | None = None
    """Train a new adapter of this rank, and leave the model's own weights as they are."""
    alpha: PositiveInt = 32
    """The adapter's output is scaled by alpha / rank."""
    targets: list[str] = []
    """The names of the linear layers to adapt, such as "q_proj". By default all in the decoder."""
    adapter: Location | None = None
    """A peft adapter's folder or hub id, to go on from. It brings its own rank, alpha and targets."""

    _one_or_many = field_validator("targets", mode="before")(as_list)

    @property
    def is_on(self) -> bool:
        return bool(self.rank or self.adapter)

    @model_validator(mode="after")
    def _has_rank_or_adapter(self) -> Self:
        if not self.is_on and (self.targets or self.alpha != 32):
            raise ValueError("give lora.rank too, or the whole model would be trained")
        return self


class SftConfig(Section):
    batch_size: PositiveInt = 16
    """Rows in one step of `skerry sft`."""
    messages: str = "messages"
    """The column of whole chats. Their assistant turns are trained."""
    completion: str | None = None
    """For rows without one: the column that follows data.prompt. By default "completion", or else data.answer."""
    min_reward: float | None = None
    """Of a run's episodes, or of rows with a "reward" column, take those with at least this reward. By default a
    run's correct episodes, and all rows."""
