"""All that a config names, found and checked before any model loads: the quickest checks come first."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from skerry.agents.setup import AgentSetup
from skerry.config import AgentConfig, Config, Source
from skerry.data import holdout
from skerry.data.order import TaskOrder, Tasks
from skerry.data.tasks import TaskSet
from skerry.errors import UsageError, suggestion
from skerry.rollout.replay import Recording
from skerry.rollout.scheduler import Plan
from skerry.run.column_checks import ColumnChecks


class Inputs:
    """The agents, rewards and tasks. A replay has none of them.

    A run that `began_in_format_1` keeps its data: its held-out rows, which were drawn without regard to their prompts,
    and rows that a new run would refuse, which are dropped when they are drawn.
    """

    def __init__(self, config: Config, training: bool, began_in_format_1: bool = False) -> None:
        check_model_folder(config.model)
        self._began_in_format_1 = began_in_format_1
        self._config, data = config, config.data
        self.casts: list[AgentSetup] = []
        self._sections: list[AgentConfig] = []
        is_blank = not data.train and bool(config.agent.env or config.agent.run)
        train: list[Source | int] = [1] if is_blank else [*data.train]
        evals: dict[str, Source | int] = {**data.eval}
        if is_blank and not evals and config.eval.max_tasks:
            evals["test"] = config.eval.max_tasks
        if training and not train:
            raise UsageError("data.train is required: a file, a folder or a hub id.")
        if training and is_blank and not (config.steps or config.islands.syncer):
            raise UsageError("steps is required, since without data.train there are no epochs.")
        if not training and not evals and not data.holdout:
            advice = "or else eval.max_tasks" if is_blank else "a file, a folder or a hub id"
            raise UsageError(f"data.eval is required: {advice}.")
        scored = train if data.holdout else evals.values()
        if not config.is_scored and any(not getattr(source, "agent", None) for source in scored):
            raise UsageError("data.eval needs agent.reward, to score the model by.")
        self.train_sets = [self._tasks(source, "data.train") for source in train if training or data.holdout]
        self.eval_sets = {name: self._tasks(source, "data.eval") for name, source in evals.items()}
        self.eval_sets |= held_out(self.train_sets, data.holdout, holdout_by_row=began_in_format_1)
        self.has_images = any(tasks.has_images for tasks in [*self.train_sets, *self.eval_sets.values()])

    def _tasks(self, source: Source | int, setting: str) -> TaskSet:
        config = self._config
        section = getattr(source, "agent", None) or config.agent
        # The metrics know one threshold, and a failure must stay below it.
        section = section.model_copy(update={"success_threshold": config.agent.success_threshold})
        if section not in self._sections:
            self._sections.append(section)
            self.casts.append(AgentSetup(section, config.data.system, config.debug, config.is_scored))
        index = self._sections.index(section)
        cast = self.casts[index]
        check = ColumnChecks(section, config.data).problem
        return TaskSet(
            source, config.data, setting, cast.columns, cast.agent.needs_prompt, index, check, self._began_in_format_1
        )


def held_out(sets: Sequence[Any], share: float, holdout_by_row: bool = False) -> dict[str, Any]:
    """Takes `share` of its rows away from each training set, and returns those as evaluation sets by name."""
    if not share:
        return {}
    if not all(isinstance(tasks, TaskSet) for tasks in sets):
        raise UsageError("data.holdout does not work on a run's episodes. Give data.eval.")
    if holdout_by_row:
        chosen = [holdout.by_row(len(tasks), share) for tasks in sets]
    else:
        chosen = holdout.by_prompt([tasks.prompt_keys() for tasks in sets], share)
    names = ["test"] if len(sets) == 1 else [f"test-{number}" for number in range(1, len(sets) + 1)]
    return {name: tasks.hold_out(indices) for name, tasks, indices in zip(names, sets, chosen, strict=True)}


def plan(config: Config, sets: Sequence[Tasks]) -> tuple[Plan, int]:
    """The plan, and the steps that it takes if nothing is dropped."""
    order = TaskOrder(sets, config.seed, config.data.shuffle)
    if config.islands.syncer:
        return Plan(order.__getitem__, positions=0, is_leased=True), config.rounds * config.islands.sync_every
    positions = (config.epochs or 1) * order.epoch_size
    steps = config.steps or math.ceil(positions / config.rollout.groups_per_step)
    if config.critic.warmup_steps >= steps:
        raise UsageError(
            f"critic.warmup_steps takes all the run's {steps} steps, so the policy would never be trained."
        )
    return Plan(order.__getitem__, config.steps, None if config.steps else positions), steps


def recording(config: Config) -> Recording | None:
    if config.replay is None:
        return None
    check_model_folder(config.model)
    if os.path.abspath(config.replay) == config.output:
        raise UsageError("replay and output are the same folder. Give the replay an output of its own.")
    return Recording(Path(config.replay), config.rollout.temperature, config.steps)


def check_model_folder(model: str) -> None:
    path = Path(model)
    if path.is_absolute() and not os.path.isfile(path / "config.json"):
        if os.path.isfile(path / "model" / "config.json"):
            raise UsageError(f'model = "{model}" is a run\'s folder. Its model is in {path / "model"}.')
        if os.path.isfile(path / "adapter_config.json"):
            raise UsageError(f'model = "{model}" is an adapter. Give it as lora.adapter, and its base as model.')
        if os.path.isdir(path):
            raise UsageError(f'model = "{model}": this folder has no config.json.')
        beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []
        raise UsageError(f'model = "{model}": there is no such folder.{suggestion(path.name, beside)}')
