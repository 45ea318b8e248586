"""A run's folder: where an earlier start left off, and whether this start may go on from there."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, NotRequired, cast

import tomli_w

from skerry import __version__
from skerry.config import Config, credentials, loading
from skerry.errors import UsageError
from skerry.rollout.ledger import Ledger, LedgerSnapshot, untrained_positions
from skerry.rollout.plan import Plan
from skerry.rollout.resumed_groups import review_resumed_groups
from skerry.run import changes, format_1
from skerry.run.changes import Effect
from skerry.run.ownership import Ownership
from skerry.run.start import Fixed, RunStart, refuse_changes
from skerry.storage import event_log
from skerry.storage.atomic import write_atomically
from skerry.storage.episode_store import Store
from skerry.storage.event_lines import FORMAT
from skerry.storage.event_log import EventLog, Listener
from skerry.storage.event_reader import LOG_FILE
from skerry.storage.events import (
    ElasticJoin,
    ElasticLeave,
    Event,
    RunFinished,
    RunStarted,
    RunStopped,
    Start,
    StepTrained,
)
from skerry.training.checkpoints import Checkpoints

CleanEnding = RunFinished | RunStopped | ElasticLeave  # the last event of a start that was not killed


class CheckpointState(LedgerSnapshot):
    """All that a checkpoint holds besides tensors. Format 1 has only the ledger's part."""

    fixed: NotRequired[Fixed]
    sampling: NotRequired[str]  # see `RunStart.sampling`
    places: NotRequired[int]  # for groups, in all steps so far


class OpenRun(NamedTuple):
    """The files that a run writes while it goes on."""

    log: EventLog
    ledger: Ledger
    evaluations: Store


class RunFolder:
    """The folder as one start finds it. Making this only reads, and `open` is the first write.

    `plan` is None for a replay. `steps` is the run's length, if nothing is dropped and no setting has changed.
    """

    def __init__(self, ownership: Ownership, start: RunStart, plan: Plan | None, steps: int) -> None:
        self.ownership = ownership
        self.path = ownership.path
        self.start = start
        self.plan = plan
        self.steps = steps
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.checkpoint = self.checkpoints.newest
        self.step = self.checkpoint.step if self.checkpoint else 0  # that the run goes on from
        self.history: list[Event] = []
        self.last_start: Start | None = None
        self.is_finished = False

        self._config = start.config
        self._is_island = bool(start.config.islands.syncer)
        self._state = cast(CheckpointState, self.checkpoint.state) if self.checkpoint else None
        self._log_offset = self._state["tape_offset"] if self._state else 0  # what follows it is void
        self._fixed_before: Fixed = {}
        self._changes: changes.Changes = {}
        self._places = 0
        self._was_killed = False
        if (self.path / LOG_FILE).exists():
            self._read_history()

    def check_model(self, vocabulary: str, sees_images: bool) -> None:
        """Refuse the changes that show only once the model's files have been read."""
        self._vocabulary = vocabulary
        self._fixed_by_files = {"the model's vocabulary": f"sha256:{vocabulary}", "vision": sees_images}
        refuse_changes(self._fixed_before, self._fixed_by_files, self.path)

    @contextmanager
    def open(self, listeners: Sequence[Listener], former_best: list[int]) -> Iterator[OpenRun]:
        """Record this start, and take the ledger back to the checkpoint. `listeners` get each new event."""
        self.ownership.check()
        started = RunStarted(
            format=FORMAT,
            skerry=__version__,
            step=self.step,
            steps=self.steps,
            success_threshold=self._config.agent.success_threshold,
            vocabulary=self._vocabulary,
            fixed=self.start.fixed | self._fixed_by_files,
            settings=self.start.settings,
            former_best=former_best,
            began_in_format_1=self.start.began_in_format_1,
        )
        with ExitStack() as stack:
            log = stack.enter_context(EventLog(self.path, *listeners))
            self.ownership.hold(LOG_FILE)
            ledger = Ledger(log, stack.enter_context(Store(self.path, "train")))
            self.checkpoints.set_aside_damaged()
            if self.history:
                log.write(started.as_resume(min(self._log_offset, log.size), self._changes))
                self._announce_resume(ledger)
                self._restore(ledger)
            else:
                log.write(started)
            write_settings(self.path, self._config)
            yield OpenRun(log, ledger, stack.enter_context(Store(self.path, "eval")))

    def snapshot(self, ledger: Ledger) -> CheckpointState:
        """The state for a checkpoint of the ledger's present step."""
        return CheckpointState(
            **ledger.snapshot(),
            fixed=self.start.fixed | self._fixed_by_files,
            sampling=self.start.sampling,
            places=self._places + (ledger.step - self.step) * self._config.rollout.groups_per_step,
        )

    # Resuming

    def _announce_resume(self, ledger: Ledger) -> None:
        for path, cause in self.checkpoints.damaged.items():
            ledger.notice(f"The checkpoint {path.name} is damaged ({cause}), and was set aside.")
        if self._was_killed:
            ledger.notice("The last start was killed. If memory ran out, lower trainer.micro_batch_tokens.")
        if self.step:
            ledger.notice(f"Resuming after step {self.step}.")
        else:
            ledger.notice("No checkpoint to resume from: starting over.")
        if self._changes:
            ledger.notice(f"Changed since the last start: {changes.describe(self._changes)}.")

    def _restore(self, ledger: Ledger) -> None:
        if self.plan and self._state and not self._is_island:
            ledger.restore(self._state, self.history)
            is_outdated = self._state.get("sampling") != self.start.sampling
            review_resumed_groups(ledger, self.plan, self._config.rollout, is_outdated)
        else:  # an island's tasks have gone back to the syncer, and a replay reads its groups again
            ledger.restore(None, self.history)
            ledger.step = self.step

    # Reading what earlier starts left

    def _read_history(self) -> None:
        """Find the step to go on from and what has changed, and refuse a start that cannot go on."""
        if not event_log.reaches(self.path, self._log_offset, self.step):
            raise UsageError(f"{self.path / LOG_FILE} is shorter than its checkpoint says. Restore the whole file.")
        if self._is_island:  # its steps live on in the pool's weights, so a resume voids none
            self._log_offset = event_log.end(self.path)
        self.history = event_log.read_events(self.path, void_from=self._log_offset)
        if self._is_island:
            self.step = max((event.step for event in self.history if isinstance(event, StepTrained)), default=0)

        self.last_start = event_log.latest_start(self.history) if self.history else None
        settings = earlier_settings(self.path, self.last_start)
        self._changes = changes.compare(settings, self.start.settings)
        self._count_steps(settings.get("rollout.groups_per_step", self._config.rollout.groups_per_step))

        has_model = (self.path / "model").exists()
        has_joined = any(isinstance(event, ElasticJoin) for event in self.history)
        is_syncer = self.last_start is not None and self.last_start.is_syncer
        if self.checkpoint or has_model or has_joined or is_syncer:  # otherwise nothing could be corrupted
            self._fixed_before = self._earlier_fixed()
            refuse_changes(self._fixed_before, self.start.fixed, self.path)

        last = event_log.read_last_event(self.path)
        self._was_killed = not isinstance(last, CleanEnding)
        if has_model and isinstance(last, RunFinished) and not self._is_extended(last):
            self.is_finished = not self._has_reports_to_redo(last)
        elif not self._is_island:
            self._refuse_impossible(has_model)

    def _earlier_fixed(self) -> Fixed:
        if self._state and "fixed" in self._state:
            return self._state["fixed"]
        start = self.last_start
        if start is None:
            return {}
        if start.format != 1:
            return start.fixed
        old_settings = format_1.read_settings(self.path)
        fixed = format_1.upgrade_fixed(start.fixed, old_settings, self._config, self.start.fixed, self.start.data)
        if start.vocabulary:
            fixed["the model's vocabulary"] = f"sha256:{start.vocabulary}"
        return fixed

    def _count_steps(self, earlier_groups_per_step: int) -> None:
        """Correct `steps` for a run in epochs whose batch size has changed."""
        groups_per_step = self._config.rollout.groups_per_step
        self._places = self.step * earlier_groups_per_step
        if self._state and "places" in self._state:
            self._places = self._state["places"]
        if self._task_count and self._places != self.step * groups_per_step:
            tasks_left = max(0, self._task_count - self._places)
            self.steps = self.step + math.ceil(tasks_left / groups_per_step)

    @property
    def _task_count(self) -> int | None:
        """How many tasks the run is to train, if its length is given in epochs."""
        return self.plan.positions if self.plan else None

    def _is_extended(self, finished: RunFinished) -> bool:
        """Whether the settings now ask for more than the finished run has done."""
        if self._task_count and self._state:
            return _has_tasks_left(self._state, self._task_count)
        return self.steps > (finished.steps if self._is_island or not self._state else finished.step)

    def _has_reports_to_redo(self, finished: RunFinished) -> bool:
        """Whether a finished run is asked to evaluate or export in another way. Any other difference is refused."""
        differences = changes.that_matter(self._changes, self._config, self.last_start)
        if self.steps == finished.steps:
            differences = {key: values for key, values in differences.items() if key not in ("steps", "epochs")}
        can_redo = self.checkpoint and self.checkpoint.step == finished.step and not self._is_island
        if any(changes.effect_of(key) is not Effect.REPORT or not can_redo for key in differences):
            raise already_finished(self.path, differences, "steps or epochs")
        return bool(differences)

    def _refuse_impossible(self, has_model: bool) -> None:
        config = self._config
        if self._state is None:
            if has_model:
                raise UsageError(f"{self.path} has a model but no whole checkpoint to go on from. Set another output.")
            return
        if config.steps and self.step > config.steps:
            raise UsageError(f"steps = {config.steps}, but {self.path} has reached step {self.step}.")
        if self._task_count and not _has_tasks_left(self._state, self._task_count):
            done = self._state["next_position"] - len(untrained_positions(self._state))
            if done > self._task_count:
                raise UsageError(f"epochs = {config.epochs or 1}, but {self.path} has trained more than that already.")


def already_finished(folder: Path, differences: changes.Changes, length_setting: str) -> UsageError:
    """The error for other settings on a finished run."""
    return UsageError(
        f"{folder} is finished, and was trained with other settings: {changes.describe(differences)}. "
        f"Set another output for a new run, or raise {length_setting} to go on with these."
    )


def earlier_settings(folder: Path, last_start: Start | None) -> changes.Stored:
    """The settings of the last start. Empty if they are lost."""
    if last_start and last_start.settings:
        return last_start.settings
    return changes.flatten(format_1.read_settings(folder))


def write_settings(folder: Path, config: Config) -> None:
    """Write config.toml, without secrets."""
    write_atomically(folder / "config.toml", tomli_w.dumps(credentials.withhold(loading.plain(config))))


def began_in_format_1(config: Config) -> bool:
    """Whether this start goes on from steps that were trained in format 1, which read the data in another way."""
    if not (config.output and event_log.is_run(config.output)):
        return False
    folder = Path(config.output)
    if event_log.read_first_start(folder).format != 1:
        return False
    last_start = event_log.latest_start(event_log.read_events(folder))
    has_steps = bool(config.islands.syncer) or any(folder.glob("checkpoints/step-*"))
    return has_steps and (last_start.format == 1 or last_start.began_in_format_1)


def _has_tasks_left(state: CheckpointState, task_count: int) -> bool:
    """Whether a checkpoint leaves any of the first `task_count` tasks to train."""
    return min([state["next_position"], *untrained_positions(state)]) < task_count
