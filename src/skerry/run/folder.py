"""A run's folder: who may write it, and where a run that was there before left off."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock

from skerry import __version__, config_file
from skerry.config import Config
from skerry.errors import UsageError
from skerry.rollout.ledger import Ledger
from skerry.telemetry import tape
from skerry.telemetry.console import Console
from skerry.telemetry.store import Store
from skerry.training.checkpoints import Checkpoints, write_atomically

# What decides which tasks come, what a reward means, and whether saved episodes may still be trained.
FIXED = (
    *("command", "sft.batch_size", "sft.messages", "sft.completion", "sft.min_reward"),
    *("model", "seed", "replay", "chat_template", "chat_template_kwargs"),
    *("data.train", "data.prompt", "data.answer", "data.system", "data.shuffle", "data.holdout", "data.template"),
    *("agent.reward", "agent.args", "agent.success", "agent.success_threshold"),
    *("agent.tools", "agent.env", "agent.run", "data.images", "vision", "processor_kwargs"),
    *("rollout.groups_per_step", "rollout.group_size", "rollout.temperature", "rollout.max_staleness"),
    *("algorithm.estimator", "critic.model", "trainer.freeze_router"),
    *("lora.rank", "lora.alpha", "lora.targets", "lora.adapter", "islands.name"),
)
OURS = ("config.toml", "episodes", "checkpoints", "model", "adapter", "island")


@contextmanager
def locked(output: str | None) -> Iterator[Path]:
    if output is None:
        raise UsageError('output is required: the run\'s folder, such as "runs/first".')
    path = Path(output)
    with ExitStack() as stack:
        try:
            if not (path / tape.TAPE_FILE).exists() and (taken := [name for name in OURS if (path / name).exists()]):
                raise UsageError(f"output: {path} is not a run's folder, and its {taken[0]} would be overwritten.")
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path / ".lock", timeout=0))
        except filelock.Timeout:
            raise UsageError(f"output: another run is writing {path}. Each needs a folder of its own.") from None
        except OSError as error:
            raise UsageError(f"output: cannot write {path}: {error.strerror}.") from None
        yield path


@contextmanager
def claim(config: Config, command: str, data_fingerprints: Sequence[str], steps: int) -> Iterator["RunFolder"]:
    with locked(config.output) as path:
        yield RunFolder(path, config, fixed_settings(config, command, data_fingerprints), steps)


class RunFolder:
    """Making one only reads. `open` is the first write."""

    def __init__(self, path: Path, config: Config, fixed: dict[str, Any], steps: int) -> None:
        self.path, self._config, self.fixed, self.steps = path, config, fixed, steps
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.checkpoint = self.checkpoints.newest
        self._offset = self.checkpoint.state["tape_offset"] if self.checkpoint else 0
        self.step = self.checkpoint.step if self.checkpoint else 0  # that the run goes on from
        self.history: list[tape.Event] = []
        self.is_finished, self._is_island = False, bool(config.islands.syncer)
        if (path / tape.TAPE_FILE).exists():
            self._look_back()

    @contextmanager
    def open(self, console: Console, vocabulary: str) -> Iterator[tuple[tape.Tape, Ledger, Store]]:
        """The tape, the ledger as of the checkpoint, and the store for evaluations."""
        with ExitStack() as stack:
            events = stack.enter_context(tape.Tape(self.path, console))
            ledger = Ledger(events, stack.enter_context(Store(self.path, "train")))
            write_atomically(self.path / "config.toml", config_file.dumps(self._config))
            self.checkpoints.set_aside_damaged()
            step = self.step
            facts = {"format": tape.FORMAT, "skerry": __version__, "step": step, "steps": self.steps}
            facts |= {"success_threshold": self._config.agent.success_threshold, "fixed": self.fixed}
            facts |= {"vocabulary": vocabulary}
            if self.history:
                console.catch_up(self.history)
                events.write("run_resumed", tape_offset=min(self._offset, events.size), **facts)
                ledger.restore(self.checkpoint.state if self.checkpoint and not self._is_island else None, self.history)
                ledger.step = step
                for path, cause in self.checkpoints.damaged.items():
                    ledger.notice(f"The checkpoint {path.name} is damaged ({cause}), and was set aside.")
                if self._was_killed:
                    ledger.notice("The last start was killed. If memory ran out, lower trainer.micro_batch_tokens.")
                ledger.notice(
                    f"Resuming after step {step}." if step else "No checkpoint to resume from: starting over."
                )
            else:
                events.write("run_started", **facts)
            yield events, ledger, stack.enter_context(Store(self.path, "eval"))

    def _look_back(self) -> None:
        if self._offset > (self.path / tape.TAPE_FILE).stat().st_size:
            raise UsageError(
                f"{self.path / tape.TAPE_FILE} is shorter than its checkpoint says. Restore the whole file."
            )
        if self._is_island:  # its steps live on in the pool's weights, so a resume voids none
            self._offset = (self.path / tape.TAPE_FILE).stat().st_size
        self.history = tape.read(self.path, void_from=self._offset)
        self.step = max((event["step"] for event in self.history if event["event"] == "step_trained"), default=0)
        has_model, was = (self.path / "model").exists(), tape.last_start(self.history)["fixed"] if self.history else {}
        has_joined = any(event["event"] == "elastic_join" for event in self.history)
        if self.checkpoint or has_model or has_joined or was.get("command") == "syncer":
            refuse_changes(self.fixed, was, self.path)
        last = tape.last_event(self.path)
        self._was_killed = last.get("event") not in ("run_finished", "run_stopped", "elastic_leave")
        self.is_finished = has_model and last.get("event") == "run_finished" and last["steps"] >= self.steps
        if self.is_finished or self._is_island:
            return
        if has_model and not self.checkpoint:
            raise UsageError(f"{self.path} has a model but no whole checkpoint to go on from. Set another output.")
        if self.checkpoint and self._config.steps and self.checkpoint.step > self._config.steps:
            raise UsageError(f"steps = {self._config.steps}, but {self.path} has reached step {self.checkpoint.step}.")


def refuse_changes(fixed: dict[str, Any], before: dict[str, Any], path: Path) -> None:
    for key, value in fixed.items():
        if key in before and before[key] != value:
            was = "" if str(before[key]).startswith("sha256:") else f" (it was {json.dumps(before[key])})"
            raise UsageError(
                f"{key} has changed{was}, which would corrupt the run in {path}. "
                "Change it back to resume, or set another output for a new run."
            )


def fixed_settings(config: Config, command: str, data_fingerprints: Sequence[str]) -> dict[str, Any]:
    """Paths count by their content or their last names, so that a project can be moved."""
    settings = config_file.plain(config)
    settings.update(command=command, sft=settings["sft"] if command == "sft" else {})
    fixed: dict[str, Any] = {}
    for key in FIXED:
        section, _, name = key.rpartition(".")
        fixed[key] = (settings[section] if section else settings).get(name)
    for key in ("model", "critic.model", "lora.adapter"):
        fixed[key] = fixed[key] and "/".join(Path(fixed[key]).parts[-2:])
    fixed["replay"] = config.replay and Path(config.replay).name
    if config.chat_template and os.path.isfile(config.chat_template):
        fixed["chat_template"] = Path(config.chat_template).read_bytes().hex()
    fixed["data.train"] = [*data_fingerprints, *(source.weight for source in config.data.train)]
    own_agents = (source["agent"] for source in settings["data"]["train"] if "agent" in source)
    fixed["data.train"] += [
        {key: agent.get(key) for key in ("reward", "tools", "env", "run", "args")} for agent in own_agents
    ]
    for key in ("data.train", "agent.reward", "agent.tools", "agent.env", "agent.run", "algorithm.estimator"):
        fixed[key] = json.loads(re.sub(r'"/[^"]*/([^"/]+\.py:)', r'"\1', json.dumps(fixed[key])))
    # Digests, because these are long and arguments may hold a secret.
    for key in ("chat_template", "data.train", "data.system", "agent.reward", "agent.args"):
        fixed[key] = "sha256:" + hashlib.sha256(json.dumps(fixed[key], sort_keys=True).encode()).hexdigest()[:16]
    return fixed
