"""Every setting, with its type, default and meaning. `config_file.py` reads them from TOML and flags."""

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

from skerry.config.agent import AgentConfig, GatewayConfig
from skerry.config.algorithm import AlgorithmConfig, CriticConfig, LoraConfig, SftConfig
from skerry.config.data import DataConfig
from skerry.config.engine import EngineConfig, TrainerConfig
from skerry.config.islands import IslandsConfig
from skerry.config.types import Device, Location, Output, Section, as_list

Fraction = Annotated[float, Field(ge=0, lt=1)]


class RolloutConfig(Section):
    groups_per_step: PositiveInt = 4
    """Groups in one step's batch."""
    group_size: PositiveInt = 8
    """Episodes for each task."""
    min_group_size: PositiveInt = 2
    """A group with fewer usable episodes is dropped, and another is drawn. The default is 1 for an estimator that
    does not compare episodes."""
    max_new_tokens: PositiveInt = 1024
    """The most tokens in one turn, as far as the context has room."""
    max_context_tokens: PositiveInt | None = None
    """The most tokens in a prompt and its reply together. By default, the model's limit."""
    max_episode_tokens: PositiveInt | None = None
    """The most tokens that an episode samples in all its turns."""
    temperature: PositiveFloat = 1.0
    """Training always samples from the full distribution at this temperature."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Strings that end a turn. The completion keeps them."""
    stop_ids: list[NonNegativeInt] = []
    """Token ids that end a turn, besides the model's own."""
    max_staleness: NonNegativeInt = 0
    """How many versions old a trained token may be. 0 is synchronous; above 0, rollout overlaps training."""
    patience: NonNegativeFloat = 3.0
    """How long a step waits for a slow group that would go stale, as a multiple of the median group's time."""
    max_concurrent_episodes: PositiveInt = 1024
    """Episodes that run at once."""
    dynamic_sampling: bool = False
    """Drop groups whose episodes all score the same, and draw more."""
    max_tries: PositiveInt = 32
    """Stop the run when one step has dropped this many batches' worth of groups."""

    _one_or_many = field_validator("stop", "stop_ids", mode="before")(as_list)

    @model_validator(mode="before")
    @classmethod
    def _full_distribution(cls, value: Any) -> Any:
        for name in ("top_k", "top_p", "repetition_penalty"):
            if isinstance(value, dict) and name in value:
                raise ValueError(
                    f"rollout.{name} is refused: the gradient is right only for samples from the full distribution. "
                    f"For evaluation, set eval.{name}"
                )
        return value


class EvalConfig(Section):
    every: NonNegativeInt = 0
    """Steps between evaluations. There is always one before training and one after."""
    group_size: PositiveInt = 1
    """Episodes for each task."""
    max_tasks: PositiveInt | None = None
    """Use only the first tasks of each set. In a run without data, evaluate on this many held-out seeds."""
    temperature: NonNegativeFloat | None = None
    """0 is greedy. By default 0 for one episode a task, and rollout.temperature for more."""
    top_k: PositiveInt | None = None
    """Sample among the k likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample among the likeliest tokens that add up to this probability."""
    repetition_penalty: PositiveFloat = 1.0
    """Above 1, tokens that have occurred are less likely."""
    max_new_tokens: PositiveInt | None = None
    """By default, rollout.max_new_tokens."""


class OptimizerConfig(Section):
    lr: NonNegativeFloat = 1e-6
    """AdamW's peak learning rate. The default is ten times this with LoRA, and ten times more in `skerry sft`."""
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """The decay of its two moments."""
    eps: PositiveFloat = 1e-8
    """Added to the root of the second moment."""
    weight_decay: NonNegativeFloat = 0.0
    """For matrices; biases and norms do not decay."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient is scaled down to this norm."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises linearly to its peak."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after that."""
    min_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of the peak that it falls towards."""


class CheckpointConfig(Section):
    every: NonNegativeInt = 10
    """Steps between checkpoints. One is also written when the run ends or is stopped."""
    keep: PositiveInt = 2
    """How many of the newest are kept."""
    keep_best: bool = True
    """Also write and keep the one with the best evaluation score."""


class TrackersConfig(Section):
    tensorboard: bool = False
    """Write curves to tensorboard/ in the run's folder."""
    wandb: Annotated[str, Field(min_length=1)] | None = None
    """The W&B project to send curves to."""

    def chosen(self) -> dict[str, str | None]:
        """Each one's name, and its project."""
        return {
            name: self.wandb if name == "W&B" else None
            for name, is_on in [("TensorBoard", self.tensorboard), ("W&B", self.wandb)]
            if is_on
        }


class Config(Section):
    model: Location
    """A hub id or a folder."""
    output: Output | None = None
    """The run's folder."""
    steps: PositiveInt | None = None
    """Steps to train for. Give this or epochs."""
    epochs: PositiveInt | None = None
    """Passes over data.train. One, if neither is given."""
    seed: int = 0
    """Decides the order of tasks and every sampled token."""
    device: Device = "auto"
    """One of "cpu", "cuda" or "cuda:N". By default a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of matrix products; "auto" is bf16 where the hardware has it. Weights and optimizer state are always fp32."""
    kernels: Literal["auto", "torch"] = "auto"
    """With "auto", Skerry uses its own kernels where they pass the start-up check. "torch" turns them all off."""
    export_precision: Literal["fp32", "bf16"] = "fp32"
    """Of model/. Rounding to bf16 erases most small updates of full training. A merged adapter keeps its effect."""
    chat_template: Location | None = None
    """A Jinja file to use in place of the model's own template."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the template, such as {enable_thinking = false}."""
    vision: bool | None = None
    """Load the model's image side. By default, if the tasks have images or the model has no text-only form."""
    processor_kwargs: dict[str, Any] = {}
    """Settings for the image processor, such as {do_image_splitting = false}."""
    debug: bool = False
    """Run your code in this process and with no deadlines, so that a breakpoint works."""
    replay: Location | None = None
    """A run's folder: train on its stored episodes, step by step, and generate nothing."""

    data: DataConfig = DataConfig()
    agent: AgentConfig = AgentConfig()
    gateway: GatewayConfig = GatewayConfig()
    rollout: RolloutConfig = RolloutConfig()
    eval: EvalConfig = EvalConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    critic: CriticConfig = CriticConfig()
    lora: LoraConfig = LoraConfig()
    sft: SftConfig = SftConfig()
    trainer: TrainerConfig = TrainerConfig()
    engine: EngineConfig = EngineConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    trackers: TrackersConfig = TrackersConfig()
    islands: IslandsConfig = IslandsConfig()

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        if self.islands.syncer and self.replay:
            raise ValueError("an island trains on the tasks that the syncer gives it, so it cannot replay")
        if self.agent.observations == "inline" and not self.rollout.stop:
            raise ValueError(
                'agent.observations = "inline" needs rollout.stop: the strings that an observation follows'
            )
        if self.algorithm.updates_per_step > self.rollout.groups_per_step:
            raise ValueError(
                "algorithm.updates_per_step is above rollout.groups_per_step, but each update needs a group"
            )
        return self

    @model_validator(mode="after")
    def _algorithm_can_learn(self) -> Self:
        algorithm, rollout, fewest = self.algorithm, self.rollout, self._min_group_size()
        if algorithm.compares_episodes and min(fewest, rollout.group_size) < 2:
            raise ValueError(
                f'algorithm.estimator = "{algorithm.estimator}" compares a group\'s episodes, so '
                'rollout.group_size and min_group_size must be at least 2. "reinforce" and "gae" work with 1'
            )
        if fewest > rollout.group_size:
            raise ValueError("rollout.min_group_size is above group_size, so every group would be dropped")
        if rollout.dynamic_sampling and (rollout.group_size < 2 or not self.is_scored):
            raise ValueError("rollout.dynamic_sampling needs rewards to compare, or every group would be dropped")
        if algorithm.overlong_tokens > min(rollout.max_new_tokens, self.token_limit):
            raise ValueError("algorithm.overlong_tokens is above the token limit that it leads up to")
        if algorithm.estimator != "gae" and self.critic != CriticConfig():
            raise ValueError('[critic] needs algorithm.estimator = "gae": no other has a critic')
        return self

    @property
    def rounds(self) -> int:
        """A syncer's. 0 if they are not set."""
        return self.islands.rounds or -(-(self.steps or 0) // self.islands.sync_every)

    @property
    def token_limit(self) -> int:
        return self.rollout.max_episode_tokens or self.rollout.max_new_tokens

    @property
    def is_scored(self) -> bool:
        """Distillation alone can do without a reward."""
        return self.algorithm.estimator != "distill" or bool(self.agent.reward or self.agent.env or self.agent.run)

    def for_training(self, supervised: bool) -> Self:
        """With the defaults that depend on other settings. Supervised training is the same loop on groups of one."""
        lr = {0: 1e-6, 1: 1e-5, 2: 1e-4}[self.lora.is_on + supervised]
        sections: dict[str, Section] = {
            "optimizer": self.optimizer.model_copy(update={"lr": self._given("optimizer", "lr", lr)}),
            "rollout": self.rollout.model_copy(update={"min_group_size": self._min_group_size()}),
        }
        if supervised:
            kept = self.rollout.model_dump(include={"max_context_tokens", "stop_ids", "max_tries"})
            sections |= {
                "rollout": RolloutConfig(groups_per_step=self.sft.batch_size, group_size=1, min_group_size=1, **kept),
                "algorithm": AlgorithmConfig(
                    estimator="skerry.algorithms.estimators:imitation", loss="skerry.algorithms.losses:likelihood"
                ),
                "agent": AgentConfig(),
                "critic": CriticConfig(),
            }
        return self.model_copy(update=sections)

    def _min_group_size(self) -> int:
        return self._given("rollout", "min_group_size", 2 if self.algorithm.compares_episodes else 1)

    def _given(self, section: str, name: str, default: Any) -> Any:
        settings = getattr(self, section)
        return getattr(settings, name) if name in settings.model_fields_set else default
