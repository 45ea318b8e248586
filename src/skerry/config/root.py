"""The whole config: its top-level settings, its sections, and the checks that span several sections."""

import math
from typing import Any, Literal, Self

from pydantic import PositiveInt, model_validator

from skerry.config.agent import AgentConfig
from skerry.config.algorithm import AlgorithmConfig
from skerry.config.checkpoint import CheckpointConfig
from skerry.config.critic import CriticConfig
from skerry.config.data import DataConfig
from skerry.config.engine import EngineConfig
from skerry.config.eval import EvalConfig
from skerry.config.gateway import GatewayConfig
from skerry.config.islands import IslandsConfig
from skerry.config.lora import LoraConfig
from skerry.config.optimizer import OptimizerConfig
from skerry.config.rollout import RolloutConfig
from skerry.config.sft import SftConfig
from skerry.config.trackers import TrackersConfig
from skerry.config.trainer import TrainerConfig
from skerry.config.types import Device, LocalPath, Location, Section


class Config(Section):
    """The model, the run's folder and its length."""

    model: Location
    """The model to train: a Hugging Face hub id or a local folder."""
    output: LocalPath | None = None
    """The run's folder, for its event log, episodes, checkpoints and final model."""
    steps: PositiveInt | None = None
    """The number of training steps. Give this or `epochs`."""
    epochs: PositiveInt | None = None
    """The number of passes over `data.train`. It is 1 if neither this nor `steps` is given."""
    seed: int = 0
    """The random seed. It decides the order of the tasks and every sampled token."""
    device: Device = "auto"
    """Where the model is trained: "cpu", "cuda" or "cuda:N". "auto" takes a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The precision of matrix products: "fp32" or "bf16". "auto" is bf16 if the hardware supports it. Weights that
    train are always fp32, and frozen ones are held in this precision."""
    kernels: Literal["auto", "torch"] = "auto"
    """With "auto", Skerry uses its own kernels if they pass a check at the start. "torch" turns them all off."""
    export_precision: Literal["fp32", "bf16"] = "fp32"
    """The precision of the final model in `model/`: "fp32" or "bf16". Rounding to bf16 erases most of the small updates
    that full training makes. A merged LoRA adapter keeps its effect."""
    chat_template: Location | None = None
    """A Jinja file to use in place of the model's own chat template."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `{enable_thinking = false}`."""
    vision: bool | None = None
    """Load the model with its vision encoder. By default on if the tasks have images, or if the model has no text-only
    form."""
    processor_kwargs: dict[str, Any] = {}
    """Settings for the image processor, such as `{do_image_splitting = false}`."""
    debug: bool = False
    """Run your rewards, tools and agents in the main process and without time limits, so that breakpoints work."""
    replay: Location | None = None
    """The folder of an earlier run. This run then trains on that run's stored episodes, step by step, and samples
    nothing."""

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
    def _check_combination(self) -> Self:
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
    def _check_algorithm_can_learn(self) -> Self:
        algorithm = self.algorithm
        rollout = self.rollout
        min_group_size = self._min_group_size()
        if algorithm.compares_episodes and min(min_group_size, rollout.group_size) < 2:
            raise ValueError(
                f'algorithm.estimator = "{algorithm.estimator}" compares a group\'s episodes, so '
                'rollout.group_size and min_group_size must be at least 2. "reinforce" and "gae" work with 1'
            )
        if min_group_size > rollout.group_size:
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
        """The number of rounds that a syncer merges, or 0 if neither `islands.rounds` nor `steps` is set."""
        return self.islands.rounds or math.ceil((self.steps or 0) / self.islands.sync_every)

    @property
    def token_limit(self) -> int:
        """The limit on an episode's sampled tokens, or on one reply's if episodes have none."""
        return self.rollout.max_episode_tokens or self.rollout.max_new_tokens

    @property
    def is_scored(self) -> bool:
        """Whether episodes get a reward. Only distillation can do without one."""
        has_reward = bool(self.agent.reward or self.agent.env or self.agent.run)
        return has_reward or self.algorithm.estimator != "distill"

    def for_training(self, supervised: bool) -> Self:
        """A copy with the defaults filled in that depend on other settings, or on whether the command is SFT."""
        sections: dict[str, Section] = {
            "optimizer": self.optimizer.model_copy(update={"lr": self._learning_rate(supervised)}),
            "rollout": self.rollout.model_copy(update={"min_group_size": self._min_group_size()}),
        }
        if supervised:
            sections |= self._supervised_sections()
        return self.model_copy(update=sections)

    def _supervised_sections(self) -> dict[str, Section]:
        """SFT in terms of RL: the same loop on groups of one episode, with the likelihood as the loss."""
        kept = self.rollout.model_dump(include={"max_context_tokens", "stop_ids", "max_tries"})
        return {
            "rollout": RolloutConfig(groups_per_step=self.sft.batch_size, group_size=1, min_group_size=1, **kept),
            "algorithm": AlgorithmConfig(
                estimator="skerry.algorithms.estimators:imitation",
                loss="skerry.algorithms.losses:likelihood",
            ),
            "agent": AgentConfig(),
            "critic": CriticConfig(),
        }

    def _learning_rate(self, supervised: bool) -> float:
        """`optimizer.lr` if the user gave it, or else the default for this kind of training."""
        if "lr" in self.optimizer.model_fields_set:
            return self.optimizer.lr
        if supervised:
            return 1e-4 if self.lora.is_on else 1e-5
        return 1e-5 if self.lora.is_on else 1e-6

    def _min_group_size(self) -> int:
        """`rollout.min_group_size` if the user gave it, or else the least that the estimator can use."""
        if "min_group_size" in self.rollout.model_fields_set:
            return self.rollout.min_group_size
        return 2 if self.algorithm.compares_episodes else 1
