"""One start of a run: the settings that it records, and the few things that no later start may change."""

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from skerry import __version__
from skerry.config import Config, loading
from skerry.data.tasks import TaskSet
from skerry.errors import UsageError
from skerry.rollout.best_episodes import BestEpisodes
from skerry.rollout.replay import Recording
from skerry.run import changes
from skerry.run.changes import Effect, digest_of
from skerry.run.inputs import Inputs
from skerry.run.model_digest import model_digest
from skerry.run.sft_data import SftData
from skerry.storage import event_log

Fixed = dict[str, Any]  # JSON values, by a setting's key or by a name for something that settings lead to

HELD_OUT = "the choice of held-out rows"
SAVED_ROWS = "data.train as saved"
ORDER = "It decides which task comes at each place in the run, so some would be trained twice and others never."
WEIGHTS = "The run's checkpoints hold weights that were trained with the earlier one."
REASONS = {
    **dict.fromkeys(("data.train", "data.shuffle", "data.holdout", "seed", "replay"), ORDER),
    "command": "A run's steps are all of one kind.",
    "islands.name": "The pool knows this run's steps by its name.",
    HELD_OUT: "Some that were held out would be trained, or the other way round.",
}


class RunStart:
    """What a start of `skerry train` or `skerry sft` was given, in the forms that a resume compares."""

    def __init__(self, config: Config, inputs: Inputs | SftData | Recording, began_in_format_1: bool) -> None:
        self.config = config
        self.began_in_format_1 = began_in_format_1
        self._inputs = inputs
        self.train_sets = [] if isinstance(inputs, Recording) else inputs.train_sets
        eval_sets = {} if isinstance(inputs, Recording) else inputs.eval_sets
        self._eval_contents = {name: _content(tasks) for name, tasks in eval_sets.items()}
        setups = inputs.setups if isinstance(inputs, Inputs) else []
        self.settings = changes.flatten(loading.plain(config)) | {
            changes.CODE: digest_of([setup.code_digest for setup in setups]),
            changes.TEMPLATE: template_digest(config),
            changes.TRAIN_TASKS: digest_of(self.data),
            changes.EVAL_TASKS: digest_of(self._eval_contents),
        }

    @functools.cached_property
    def fixed(self) -> Fixed:
        """What would corrupt the run if it changed. It reads the model's weights, so ask only when it is needed."""
        config = self.config
        fixed = {
            "command": "sft" if isinstance(self._inputs, SftData) else "train",
            **fixed_weights(config),
            "islands.name": config.islands.name,
            "replay": config.replay and digest_of(event_log.read_first_start(Path(config.replay)).time),
            "data.train": digest_of(self.data),
            "data.holdout": config.data.holdout,
        }
        if tasks := [tasks for tasks in self.train_sets if isinstance(tasks, TaskSet)]:
            fixed[HELD_OUT] = digest_of([each.held_out for each in tasks])
        if tasks and len(tasks) == len(self.train_sets):
            fixed[SAVED_ROWS] = digest_of([[each.saved_fingerprint, each.weight] for each in tasks])
        if config.data.train:
            fixed["data.shuffle"] = config.data.shuffle
        if config.data.train and config.data.shuffle:
            fixed["seed"] = config.seed
        return fixed

    @property
    def data(self) -> list[Any]:
        """What the order of tasks is made from."""
        fingerprints = [tasks.fingerprint for tasks in self.train_sets]
        return [*fingerprints, *(source.weight for source in self.config.data.train)]

    @property
    def sampling(self) -> str:
        """A digest of all that a finished group depends on. A group that waits under another one is drawn again."""
        return digest_of([__version__, changes.digest(self.settings, Effect.EPISODE, Effect.GROUP)])

    @property
    def scoring(self) -> dict[str, str]:
        """A digest for each evaluation set of all that its score depends on. Only equal ones can be compared."""
        episodes = changes.digest(self.settings, Effect.EPISODE)
        sampling = self.config.eval.model_dump(exclude={"every"})
        return {
            name: digest_of([episodes, sampling, content, self._own_agent(name)])
            for name, content in self._eval_contents.items()
        }

    def _own_agent(self, eval_set: str) -> str:
        """A digest of the agent that an evaluation set has for itself."""
        prefix = f"data.eval.{eval_set}."
        own = {key.removeprefix(prefix): value for key, value in self.settings.items() if key.startswith(prefix)}
        return changes.digest({key: value for key, value in own.items() if key.startswith("agent.")}, Effect.EPISODE)


def _content(tasks: TaskSet | BestEpisodes) -> str:
    return tasks.content if isinstance(tasks, TaskSet) else tasks.fingerprint


def fixed_weights(config: Config) -> Fixed:
    """What the trained tensors belong to. A model counts by its content, wherever it is kept."""
    lora = config.lora
    fixed = {
        "model": model_digest(config.model),
        "lora.rank": lora.rank,
        "lora.alpha": lora.alpha,
        "lora.targets": sorted(lora.targets),
        "lora.experts": lora.experts,
        "lora.adapter": lora.adapter and model_digest(lora.adapter, "lora.adapter"),
    }
    if lora.is_on:  # it decides which layers have an adapter
        fixed["trainer.train_vision"] = config.trainer.train_vision
    if config.algorithm.estimator == "gae":  # a critic may be added or dropped, but not exchanged
        fixed["critic.model"] = config.critic.model and model_digest(config.critic.model, "critic.model")
    return fixed


def template_digest(config: Config) -> str | None:
    """A digest of the file that `chat_template` names, if it names one."""
    path = config.chat_template
    return digest_of(Path(path).read_bytes().hex()) if path and os.path.isfile(path) else None


def refuse_changes(before: Mapping[str, Any], now: Mapping[str, Any], folder: Path) -> None:
    """Raise if something that both have has changed."""
    has_same_rows = SAVED_ROWS in now and before.get(SAVED_ROWS) == now[SAVED_ROWS]
    for key, value in now.items():
        if key == SAVED_ROWS or (key == "data.train" and has_same_rows):  # one of the two digests is enough
            continue
        if key in before and before[key] != value:
            was = "" if str(before[key]).startswith("sha256:") else f" (it was {json.dumps(before[key])})"
            raise UsageError(
                f"{key} has changed{was}, which would corrupt the run in {folder}. {REASONS.get(key, WEIGHTS)} "
                "Change it back to resume, or set another output for a new run."
            )
