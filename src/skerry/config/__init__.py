"""Every setting, with its type, default and meaning. Each section has a module of its name."""

from skerry.config.agent import AgentConfig, GatewayConfig, RewardConfig
from skerry.config.algorithm import RETURN_ESTIMATORS, AlgorithmConfig, CriticConfig, LoraConfig, SftConfig
from skerry.config.data import DataConfig, GivenRows, Source
from skerry.config.engine import EngineConfig, TrainerConfig
from skerry.config.islands import IslandsConfig
from skerry.config.root import CheckpointConfig, Config, EvalConfig, OptimizerConfig, RolloutConfig, TrackersConfig

__all__ = [
    "RETURN_ESTIMATORS",
    "AgentConfig",
    "AlgorithmConfig",
    "CheckpointConfig",
    "Config",
    "CriticConfig",
    "DataConfig",
    "EngineConfig",
    "EvalConfig",
    "GatewayConfig",
    "GivenRows",
    "IslandsConfig",
    "LoraConfig",
    "OptimizerConfig",
    "RewardConfig",
    "RolloutConfig",
    "SftConfig",
    "Source",
    "TrackersConfig",
    "TrainerConfig",
]
