"""All that a config names, found and checked before any model loads: the quickest checks come first."""

import math
import os
from pathlib import Path

from skerry.agents.rewards import Rewards
from skerry.config import Config
from skerry.data.order import TaskOrder
from skerry.data.tasks import TaskSet
from skerry.errors import UsageError, suggestion
from skerry.rollout.replay import Recording
from skerry.rollout.scheduler import Plan


class Inputs:
    """The rewards and tasks. A replay has none of them."""

    def __init__(self, config: Config, training: bool) -> None:
        _check_model_folder(config.model)
        data = config.data
        if training and not data.train:
            raise UsageError("data.train is required: a JSONL file, a folder or a hub id.")
        if not training and not data.eval:
            raise UsageError("data.eval is required: a JSONL file, a folder or a hub id.")
        self.rewards = Rewards(config.agent)
        needed = self.rewards.columns
        self.train_sets = [TaskSet(source, data, "data.train", needed) for source in data.train if training]
        self.eval_sets = {name: TaskSet(source, data, "data.eval", needed) for name, source in data.eval.items()}
        self._config = config

    def plan(self) -> tuple[Plan, int]:
        """The plan, and the steps that it takes if nothing is dropped."""
        config = self._config
        order = TaskOrder(self.train_sets, config.seed, config.data.shuffle)
        if config.steps:
            return Plan(order.__getitem__, steps=config.steps), config.steps
        positions = (config.epochs or 1) * order.epoch_size
        return Plan(order.__getitem__, positions=positions), math.ceil(positions / config.rollout.groups_per_step)


def recording(config: Config) -> Recording | None:
    if config.replay is None:
        return None
    _check_model_folder(config.model)
    if os.path.abspath(config.replay) == config.output:
        raise UsageError("replay and output are the same folder. Give the replay an output of its own.")
    return Recording(Path(config.replay), config.rollout.temperature)


def _check_model_folder(model: str) -> None:
    path = Path(model)
    if path.is_absolute() and not os.path.isfile(path / "config.json"):
        if os.path.isfile(path / "model" / "config.json"):
            raise UsageError(f'model = "{model}" is a run\'s folder. Its model is in {path / "model"}.')
        if os.path.isdir(path):
            raise UsageError(f'model = "{model}": this folder has no config.json.')
        beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        raise UsageError(f'model = "{model}": there is no such folder.{suggestion(path.name, beside)}')
