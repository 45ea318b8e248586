"""The agents, rewards and tasks that a config names, found and checked before any model loads."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

from skerry.agents.setup import AgentSetup
from skerry.config import AgentConfig, Config, Source
from skerry.data import holdout
from skerry.data.order import TaskOrder, Tasks
from skerry.data.tasks import TaskSet
from skerry.errors import UsageError, suggestion
from skerry.rollout.plan import Plan
from skerry.rollout.replay import Recording
from skerry.run.column_checks import ColumnChecks

# A source of rows, or else a number of blank tasks, for an agent that makes its own from the seed.
TaskSource = Source | int


class Inputs:
    """The task sets of an RL run or an evaluation, and the agent setups that play them.

    A run that `began_in_format_1` keeps its data: its held-out rows, which were drawn without regard to their prompts,
    and rows that a new run would refuse, which are dropped when they are drawn.
    """

    def __init__(self, config: Config, training: bool, began_in_format_1: bool = False) -> None:
        check_model_folder(config.model)
        self._config = config
        self._began_in_format_1 = began_in_format_1
        self._sections: list[AgentConfig] = []  # of the setups
        self.setups: list[AgentSetup] = []  # a task's `setup` is an index into this

        train, evals = _task_sources(config, training)
        needs_train_sets = training or config.data.holdout
        self.train_sets = [self._task_set(source, "data.train") for source in train if needs_train_sets]
        self.eval_sets = {name: self._task_set(source, "data.eval") for name, source in evals.items()}
        self.eval_sets |= held_out(self.train_sets, config.data.holdout, holdout_by_row=began_in_format_1)
        self.has_images = any(tasks.has_images for tasks in [*self.train_sets, *self.eval_sets.values()])

    def _task_set(self, source: TaskSource, setting: str) -> TaskSet:
        config = self._config
        section = _own_agent(source) or config.agent
        # The metrics know one threshold, and a failure must stay below it.
        section = section.model_copy(update={"success_threshold": config.agent.success_threshold})
        if section not in self._sections:
            self._sections.append(section)
            self.setups.append(AgentSetup(section, config.data.system, config.debug, config.is_scored))

        index = self._sections.index(section)
        setup = self.setups[index]
        check = ColumnChecks(section, config.data).problem
        return TaskSet(
            source, config.data, setting, setup.columns, setup.agent.needs_prompt, index, check, self._began_in_format_1
        )


def held_out[Set: Tasks](sets: Sequence[Set], share: float, holdout_by_row: bool = False) -> dict[str, Set]:
    """Take `share` of its rows away from each training set, and return those as evaluation sets by name."""
    if not share:
        return {}
    task_sets = [tasks for tasks in sets if isinstance(tasks, TaskSet)]
    if len(task_sets) < len(sets):
        raise UsageError("data.holdout does not work on a run's episodes. Give data.eval.")
    if holdout_by_row:
        chosen = [holdout.by_row(len(tasks), share) for tasks in task_sets]
    else:
        chosen = holdout.by_prompt([tasks.prompt_keys() for tasks in task_sets], share)
    names = ["test"] if len(sets) == 1 else [f"test-{number}" for number in range(1, len(sets) + 1)]
    return {name: tasks.hold_out(indices) for name, tasks, indices in zip(names, task_sets, chosen, strict=True)}


def make_plan(config: Config, sets: Sequence[Tasks]) -> tuple[Plan, int]:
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


def open_recording(config: Config) -> Recording | None:
    """The run that is to be replayed, if there is one."""
    if config.replay is None:
        return None
    check_model_folder(config.model)
    if os.path.abspath(config.replay) == config.output:
        raise UsageError("replay and output are the same folder. Give the replay an output of its own.")
    return Recording(Path(config.replay), config.rollout.temperature, config.steps)


def check_model_folder(model: str) -> None:
    """Refuse a path that is no model's folder, and say what it is. A hub id passes."""
    path = Path(model)
    if not path.is_absolute() or os.path.isfile(path / "config.json"):
        return
    if os.path.isfile(path / "model" / "config.json"):
        raise UsageError(f'model = "{model}" is a run\'s folder. Its model is in {path / "model"}.')
    if os.path.isfile(path / "adapter_config.json"):
        raise UsageError(f'model = "{model}" is an adapter. Give it as lora.adapter, and its base as model.')
    if os.path.isdir(path):
        raise UsageError(f'model = "{model}": this folder has no config.json.')
    beside = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    raise UsageError(f'model = "{model}": there is no such folder.{suggestion(path.name, beside)}')


def _task_sources(config: Config, training: bool) -> tuple[list[TaskSource], dict[str, TaskSource]]:
    """The sources for training and for evaluation. Raises if the command lacks one that it needs."""
    data = config.data
    agent_makes_tasks = not data.train and bool(config.agent.env or config.agent.run)
    train: list[TaskSource] = [1] if agent_makes_tasks else [*data.train]
    evals: dict[str, TaskSource] = {**data.eval}
    if agent_makes_tasks and not evals and config.eval.max_tasks:
        evals["test"] = config.eval.max_tasks

    if training and not train:
        raise UsageError("data.train is required: a file, a folder or a hub id.")
    if training and agent_makes_tasks and not (config.steps or config.islands.syncer):
        raise UsageError("steps is required, since without data.train there are no epochs.")
    if not training and not evals and not data.holdout:
        advice = "or else eval.max_tasks" if agent_makes_tasks else "a file, a folder or a hub id"
        raise UsageError(f"data.eval is required: {advice}.")
    evaluated = train if data.holdout else evals.values()
    if not config.is_scored and not all(map(_own_agent, evaluated)):
        raise UsageError("data.eval needs agent.reward, to score the model by.")
    return train, evals


def _own_agent(source: TaskSource) -> AgentConfig | None:
    return source.agent if isinstance(source, Source) else None
