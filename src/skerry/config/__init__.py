"""Every setting, with its type, default and meaning.

Each section of the config file has a module of its name, and `root.py` holds the top level. `loading.py` reads a file
and flags. The settings' docstrings become docs/settings.md and the text of `skerry train --help`.
"""

from skerry.config.agent import AgentConfig, RewardConfig
from skerry.config.algorithm import RETURN_ESTIMATORS, AlgorithmConfig
from skerry.config.checkpoint import CheckpointConfig
from skerry.config.critic import CriticConfig
from skerry.config.data import DataConfig, GivenRows, Source
from skerry.config.engine import EngineConfig
from skerry.config.eval import EvalConfig
from skerry.config.gateway import GatewayConfig
from skerry.config.islands import IslandsConfig
from skerry.config.lora import LoraConfig
from skerry.config.optimizer import OptimizerConfig
from skerry.config.rollout import RolloutConfig
from skerry.config.root import Config
from skerry.config.sft import SftConfig
from skerry.config.trackers import TrackersConfig
from skerry.config.trainer import TrainerConfig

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
