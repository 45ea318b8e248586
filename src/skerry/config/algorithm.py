"""The [algorithm] section: how rewards become advantages, and advantages a loss."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from skerry.config.types import Function, Location, Section, ZeroToOne
from skerry.errors import suggestion

GROUP_ESTIMATORS = ("grpo", "dr_grpo", "rloo", "reinforce_baseline")  # these compare the episodes of a group
RETURN_ESTIMATORS = ("reinforce", "gae")  # these sum each token's later rewards
BUILT_IN_ESTIMATORS = (*GROUP_ESTIMATORS, *RETURN_ESTIMATORS, "distill")
BUILT_IN_LOSSES = ("ppo", "gspo", "cispo")

Bounds = Annotated[list[NonNegativeFloat], Field(min_length=2, max_length=2)]


class AlgorithmConfig(Section):
    """How rewards become advantages, and advantages a loss. The "old policy" is the policy at the start of the step."""

    estimator: Function = "grpo"
    """How rewards become advantages: "grpo", "dr_grpo", "rloo", "reinforce_baseline", "reinforce", "gae" (PPO with a
    critic), "distill" or "file.py:function"."""
    whiten: bool | None = None
    """Normalize a step's advantages to mean 0 and variance 1. By default on for "reinforce" and "reinforce_baseline",
    and off for the others."""
    gamma: ZeroToOne = 1.0
    """The discount factor for each sampled token, for "reinforce" and "gae"."""
    gae_lambda: ZeroToOne = 1.0
    """GAE's lambda. Lower values rely more on the critic, and less on the observed reward."""
    loss: Function = "ppo"
    """The policy loss: "ppo", "gspo", "cispo" or "file.py:function"."""
    clip_ratio: Bounds = [0.8, 1.28]
    """The lower and upper bound to which the probability ratio, policy / old policy, is clipped. In TRL's terms,
    `[1 - epsilon, 1 + epsilon_high]`."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """An upper bound on that ratio for tokens with a negative advantage (dual-clip PPO), such as 3."""
    aggregation: Literal["token", "episode", "constant"] = "token"
    """How the tokens' losses are averaged. "token" takes the mean over all tokens (DAPO). "episode" takes the mean of
    each episode's mean (GRPO). "constant" divides their sum by the number of episodes and by the token limit (Dr.
    GRPO)."""
    correction: Literal["token", "sequence", "geometric", "off"] = "token"
    """The importance weight that corrects for the difference between the sampler and the old policy. "token" uses each
    token's own ratio, old policy / sampler. "sequence" uses the product of the episode's ratios, and "geometric" their
    geometric mean. "off" uses no weight."""
    correction_mode: Literal["truncate", "clip", "mask"] = "truncate"
    """What happens to an importance weight outside `correction_bounds`. "truncate" caps it at the upper bound, "clip"
    clips it to both bounds, and "mask" sets it to 0."""
    correction_bounds: Bounds = [0.5, 2.0]
    """The lower and upper bound on the importance weight."""
    updates_per_step: PositiveInt = 1
    """The number of mini-batches that a step's batch is split into, each with its own optimizer update. A group is
    never split."""
    epochs_per_step: PositiveInt = 1
    """The number of passes over each step's batch (TRL's `num_iterations`)."""
    kl_loss_coef: NonNegativeFloat = 0.0
    """The weight in the loss of the KL divergence from the starting model (TRL's `beta`). Without LoRA, a value above 0
    loads a second copy of the model."""
    kl_reward_coef: NonNegativeFloat = 0.0
    """The weight of that KL divergence as a penalty on each token's reward, for "reinforce" and "gae"."""
    kl_estimator: Literal["k1", "k2", "k3"] | None = None
    """The estimator of the KL divergence: "k1", "k2" or "k3". By default "k3" in the loss and "k1" in the reward."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of the entropy bonus in the loss."""
    teacher: Location | None = None
    """A model to distill from, with the policy's vocabulary. Each token's advantage gains the teacher's log-prob minus
    the policy's."""
    distill_coef: PositiveFloat = 1.0
    """The weight of the teacher's term in the advantage."""
    length_penalty: NonNegativeFloat = 0.0
    """The amount that each sampled token takes off the reward."""
    overlong_tokens: NonNegativeInt = 0
    """The length of DAPO's soft penalty for overlong episodes. The penalty starts this many tokens before a token
    limit, and rises linearly to `overlong_penalty`."""
    overlong_penalty: PositiveFloat = 1.0
    """The amount that the overlong penalty takes off the reward at the token limit."""
    mask_truncated: bool = False
    """Leave truncated episodes out of the loss. They still count in their group's baseline and in the loss's
    denominator."""

    @property
    def compares_episodes(self) -> bool:
        """Whether the estimator needs at least two episodes in a group."""
        return self.estimator in GROUP_ESTIMATORS

    @field_validator("estimator", "loss")
    @classmethod
    def _check_built_in_name(cls, value: object, info: ValidationInfo) -> object:
        known = BUILT_IN_ESTIMATORS if info.field_name == "estimator" else BUILT_IN_LOSSES
        if isinstance(value, str) and ":" not in value and value not in known:
            choices = ", ".join(f'"{name}"' for name in known)
            message = f'give {choices} or "file.py:function".{suggestion(value, known)}'
            raise ValueError(message.rstrip("."))  # the loader adds the full stop
        return value

    @field_validator("clip_ratio", "correction_bounds")
    @classmethod
    def _check_bounds(cls, bounds: list[float]) -> list[float]:
        if not bounds[0] < 1 < bounds[1]:
            raise ValueError("these are bounds on a ratio and must bracket 1, such as [0.8, 1.28]")
        return bounds

    @model_validator(mode="after")
    def _refuse_settings_without_effect(self) -> Self:
        uses_returns = self.estimator in RETURN_ESTIMATORS
        only_distills = self.estimator == "distill"
        if only_distills and not self.teacher:
            raise ValueError('estimator = "distill" needs algorithm.teacher')
        if self.differs_from_default("distill_coef") and not self.teacher:
            raise ValueError("distill_coef needs algorithm.teacher")
        if only_distills and (self.whiten or self.length_penalty or self.overlong_tokens):
            raise ValueError('estimator = "distill" ignores rewards, so whiten and length penalties would do nothing')
        if self.kl_loss_coef and self.kl_estimator == "k1":
            raise ValueError(
                'kl_estimator = "k1" has an expected gradient of zero, so as a loss it does nothing. Take "k2" or "k3"'
            )
        if self.kl_reward_coef and not uses_returns:
            raise ValueError(
                'kl_reward_coef needs estimator = "reinforce" or "gae", which have a reward for each token. '
                "For the others, set kl_loss_coef"
            )
        if self.differs_from_default("gamma") and not uses_returns:
            raise ValueError('gamma needs estimator = "reinforce" or "gae": the others do not discount')
        if self.differs_from_default("gae_lambda") and self.estimator != "gae":
            raise ValueError('gae_lambda needs estimator = "gae"')
        if self.dual_clip and self.loss not in ("ppo", "gspo"):
            raise ValueError('dual_clip needs loss = "ppo" or "gspo"')
        if self.differs_from_default("overlong_penalty") and not self.overlong_tokens:
            raise ValueError("overlong_penalty needs overlong_tokens")
        return self
