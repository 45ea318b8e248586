"""A run's folder: where a run that was there before left off, and whether this start may go on from there."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from skerry import __version__
from skerry.config import Config, credentials, loading
from skerry.errors import UsageError
from skerry.rollout import waiting
from skerry.rollout.ledger import Ledger, untrained
from skerry.rollout.scheduler import Plan
from skerry.run import changes, format_1
from skerry.run.changes import Effect
from skerry.run.ownership import Ownership
from skerry.run.start import Fixed, Start, refuse_changes
from skerry.storage import event_log
from skerry.storage.atomic import write_atomically
from skerry.storage.episode_store import Store
from skerry.telemetry.console import Console
from skerry.training.checkpoints import Checkpoints

LAST_EVENTS = ("run_finished", "run_stopped", "elastic_leave")  # of a start that was not killed


class RunFolder:
    """The folder as one start finds it. Making this only reads, and `open` is the first write.

    `plan` is None for a replay, and `steps` is the run's length if nothing is dropped and no setting has changed.
    """

    def __init__(self, ownership: Ownership, start: Start, plan: Plan | None, steps: int) -> None:
        self.ownership = ownership
        self.path = ownership.path
        self.start = start
        self.steps = steps
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.checkpoint = self.checkpoints.newest
        self.step = self.checkpoint.step if self.checkpoint else 0  # that the run goes on from
        self.history: list[event_log.Event] = []
        self.last_start: event_log.Event = {}
        self.is_finished = False
        self._config = start.config
        self._plan = plan
        self._is_island = bool(start.config.islands.syncer)
        self._state = self.checkpoint.state if self.checkpoint else {}
        self._offset = self._state.get("tape_offset", 0)  # of the event log: what follows it is void
        self._fixed_before: Fixed = {}
        self._changes: changes.Changes = {}
        self._places = 0  # for groups, in the steps so far
        if (self.path / event_log.TAPE_FILE).exists():
            self._look_back()

    def check_model(self, vocabulary: str, sees_images: bool) -> None:
        """Refuse the changes that show only once the model's files have been read."""
        read = {"the model's vocabulary": f"sha256:{vocabulary}", "vision": sees_images}
        refuse_changes(self._fixed_before, read, self.path)
        self._vocabulary = vocabulary
        self._fixed_by_files = read

    @contextmanager
    def open(self, console: Console, facts: dict[str, Any]) -> Iterator[tuple[event_log.EventLog, Ledger, Store]]:
        """The event log, the ledger as of the checkpoint, and the store for evaluations.

        `facts` are more fields for the event that records this start.
        """
        self.ownership.check()
        facts = facts | {
            "format": event_log.FORMAT,
            "skerry": __version__,
            "step": self.step,
            "steps": self.steps,
            "success_threshold": self._config.agent.success_threshold,
            "vocabulary": self._vocabulary,
            "fixed": self.start.fixed | self._fixed_by_files,
            "settings": self.start.settings,
        }
        if self.start.began_in_format_1:
            facts["began_in_format_1"] = True
        with ExitStack() as stack:
            events = stack.enter_context(event_log.EventLog(self.path, console))
            self.ownership.hold(event_log.TAPE_FILE)
            ledger = Ledger(events, stack.enter_context(Store(self.path, "train")))
            self.checkpoints.set_aside_damaged()
            if self.history:
                console.catch_up(self.history)
                events.write("run_resumed", tape_offset=min(self._offset, events.size), changes=self._changes, **facts)
                self._resume(ledger)
            else:
                events.write("run_started", **facts)
            write_settings(self.path, self._config)
            yield events, ledger, stack.enter_context(Store(self.path, "eval"))

    def snapshot(self, ledger: Ledger) -> dict[str, Any]:
        """All that a checkpoint holds besides tensors."""
        return ledger.snapshot() | {
            "fixed": self.start.fixed | self._fixed_by_files,
            "sampling": self.start.sampling,
            "places": self._places + (ledger.step - self.step) * self._config.rollout.groups_per_step,
        }

    def _resume(self, ledger: Ledger) -> None:
        for path, cause in self.checkpoints.damaged.items():
            ledger.notice(f"The checkpoint {path.name} is damaged ({cause}), and was set aside.")
        if self._was_killed:
            ledger.notice("The last start was killed. If memory ran out, lower trainer.micro_batch_tokens.")
        ledger.notice(
            f"Resuming after step {self.step}." if self.step else "No checkpoint to resume from: starting over."
        )
        if self._changes:
            ledger.notice(f"Changed since the last start: {changes.describe(self._changes)}.")
        if self._plan and self._state and not self._is_island:
            ledger.restore(self._state, self.history)
            is_outdated = self._state.get("sampling") != self.start.sampling
            waiting.review(ledger, self._plan, self._config.rollout, is_outdated)
        else:  # an island's tasks have gone back to the syncer, and a replay reads its groups again
            ledger.restore(None, self.history)
            ledger.step = self.step

    def _look_back(self) -> None:
        if not event_log.reaches(self.path, self._offset, self.step):
            raise UsageError(
                f"{self.path / event_log.TAPE_FILE} is shorter than its checkpoint says. Restore the whole file."
            )
        if self._is_island:  # its steps live on in the pool's weights, so a resume voids none
            self._offset = event_log.end(self.path)
        self.history = event_log.read(self.path, void_from=self._offset)
        if self._is_island:
            self.step = max((e["step"] for e in self.history if e["event"] == "step_trained"), default=0)
        self.last_start = event_log.last_start(self.history) if self.history else {}
        settings = earlier_settings(self.path, self.last_start)
        self._changes = changes.compare(settings, self.start.settings)
        self._count_steps(settings.get("rollout.groups_per_step", self._config.rollout.groups_per_step))

        has_model = (self.path / "model").exists()
        has_joined = any(event["event"] == "elastic_join" for event in self.history)
        if self.checkpoint or has_model or has_joined or event_log.is_syncers(self.last_start):
            self._fixed_before = self._earlier_fixed()
            refuse_changes(self._fixed_before, self.start.fixed, self.path)

        last = event_log.last_event(self.path)
        self._was_killed = last.get("event") not in LAST_EVENTS
        if has_model and last.get("event") == "run_finished" and not self._is_extended(last):
            self.is_finished = not self._has_reports_to_redo(last)
        elif not self._is_island:
            self._refuse_impossible(has_model)

    def _earlier_fixed(self) -> Fixed:
        if "fixed" in self._state:
            return self._state["fixed"]
        fixed = self.last_start.get("fixed", {})
        if self.last_start.get("format") != 1:
            return fixed
        old_settings = format_1.read_settings(self.path)
        fixed = format_1.upgrade_fixed(fixed, old_settings, self._config, self.start.fixed, self.start.data)
        if "vocabulary" in self.last_start:
            fixed["the model's vocabulary"] = f"sha256:{self.last_start['vocabulary']}"
        return fixed

    def _count_steps(self, earlier_groups_per_step: int) -> None:
        """The epochs that are left take another number of steps if the batch's size has changed."""
        self._places = self._state.get("places", self.step * earlier_groups_per_step)
        if self._plan and self._plan.positions and self._places != self.step * self._config.rollout.groups_per_step:
            left = max(0, self._plan.positions - self._places)
            self.steps = self.step + math.ceil(left / self._config.rollout.groups_per_step)

    def _has_tasks_left(self) -> bool:
        """Of a run in epochs, whether the checkpoint leaves a task of those epochs to train."""
        assert self._plan is not None
        return min([self._state["next_position"], *untrained(self._state)]) < (self._plan.positions or 0)

    def _is_extended(self, finished: event_log.Event) -> bool:
        if self._plan and self._plan.positions and self._state:
            return self._has_tasks_left()
        return self.steps > finished["steps" if self._is_island or not self._state else "step"]

    def _has_reports_to_redo(self, finished: event_log.Event) -> bool:
        """Whether a finished run is asked to evaluate or export in another way. Any other difference is refused."""
        differences = changes.that_matter(self._changes, self._config, self.last_start)
        if self.steps == finished["steps"]:
            differences = {key: values for key, values in differences.items() if key not in ("steps", "epochs")}
        can_redo = self.checkpoint and self.checkpoint.step == finished["step"] and not self._is_island
        if any(changes.effect_of(key) is not Effect.REPORT or not can_redo for key in differences):
            raise already_finished(self.path, differences, "steps or epochs")
        return bool(differences)

    def _refuse_impossible(self, has_model: bool) -> None:
        config, checkpoint = self._config, self.checkpoint
        if has_model and not checkpoint:
            raise UsageError(f"{self.path} has a model but no whole checkpoint to go on from. Set another output.")
        if checkpoint and config.steps and checkpoint.step > config.steps:
            raise UsageError(f"steps = {config.steps}, but {self.path} has reached step {checkpoint.step}.")
        if checkpoint and self._plan and self._plan.positions and not self._has_tasks_left():
            done = self._state["next_position"] - len(untrained(self._state))
            if done > self._plan.positions:
                raise UsageError(f"epochs = {config.epochs or 1}, but {self.path} has trained more than that already.")


def already_finished(folder: Path, differences: changes.Changes, length: str) -> UsageError:
    return UsageError(
        f"{folder} is finished, and was trained with other settings: {changes.describe(differences)}. "
        f"Set another output for a new run, or raise {length} to go on with these."
    )


def earlier_settings(folder: Path, last_start: event_log.Event) -> changes.Stored:
    """The settings of the last start. Empty if they are lost."""
    return last_start.get("settings") or changes.flatten(format_1.read_settings(folder))


def write_settings(folder: Path, config: Config) -> None:
    write_atomically(folder / "config.toml", tomli_w.dumps(credentials.withhold(loading.plain(config))))


def began_in_format_1(config: Config) -> bool:
    """Whether this start goes on from steps that were trained in format 1, which read the data in another way."""
    folder = Path(config.output or "")
    if not (config.output and event_log.is_run(config.output) and event_log.first_event(folder).get("format") == 1):
        return False
    last_start = event_log.last_start(event_log.read(folder))
    has_steps = bool(config.islands.syncer) or any(folder.glob("checkpoints/step-*"))
    return has_steps and (last_start.get("format") == 1 or last_start.get("began_in_format_1", False))
