"""Experiment trackers: TensorBoard and W&B get a run's metrics from its event log.

Each start fills them anew, so they show no step twice, and none that a resume has voided.
"""

import hashlib
import os
import shutil
import time
import tomllib
from pathlib import Path
from typing import Any

from skerry.errors import RunError, UsageError, first_line
from skerry.storage import event_log, json_lines
from skerry.storage.event_reader import CHECKPOINT_PATTERN, LOG_FILE, EventReader
from skerry.storage.events import CheckpointSaved, RunFinished
from skerry.telemetry.view import RunView

# These settings hold the arguments of users' functions and of servers, which may hold a secret.
UNSHARED_SETTINGS = ("args", "ray_options")


class TensorBoard:
    """Writes a run's metrics into its folder `tensorboard`, in place of what an earlier start wrote there."""

    def __init__(self, view: RunView) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        folder = view.folder / "tensorboard"
        for old_file in folder.glob("events.out.tfevents.*"):
            old_file.unlink()

        self._view = view
        self._writer = EventFileWriter(str(folder))
        self._newest_step = 0  # that has been sent
        self._sent_names: set[str] = set()  # of that step's metrics

    def send(self) -> None:
        """Write the metrics that are new. The newest step is looked at again, since its evaluation may have come."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        for step in sorted(step for step in self._view.rows if step >= self._newest_step):
            if step > self._newest_step:
                self._newest_step = step
                self._sent_names = set()

            row = self._view.rows[step]
            names = [name for name in row if name != "step" and name not in self._sent_names]
            if names:
                values = [Summary.Value(tag=name, simple_value=row[name]) for name in names]
                self._writer.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))
                self._sent_names.update(names)

        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """Sends a run's metrics to a W&B project.

    Nothing can be taken back from W&B, so it gets a step only once a checkpoint has made that step final.
    """

    def __init__(self, view: RunView, project: str) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        run_id = _wandb_run_id(view.folder)
        for old_run in (view.folder / "wandb").glob("offline-run-*"):
            shutil.rmtree(old_run)

        settings = tomllib.loads((view.folder / "config.toml").read_text(encoding="utf-8"))
        self._view = view
        self._run = wandb.init(
            project=project,
            dir=view.folder,
            id=run_id,
            name=view.folder.name,
            resume="allow",
            config=_without_secrets(settings),
            settings=wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True, disable_git=True),
        )
        self._next_step: int = self._run.step

    def send(self) -> None:
        """Log the steps that have become final."""
        end = self._first_open_step()
        for step in sorted(step for step in self._view.rows if self._next_step <= step < end):
            metrics = {name: value for name, value in self._view.rows[step].items() if name != "step"}
            self._run.log(metrics, step, commit=True)
            self._next_step = step + 1

    def close(self) -> None:
        self._run.finish()

    def _first_open_step(self) -> int:
        """The first step whose metrics may still change."""
        view = self._view
        is_in_pool = view.pool or view.audit.island  # an island's steps and a syncer's rounds are never voided
        last_safe_step = max(view.rows, default=0) if is_in_pool else view.saved_step

        # Until the run has finished, that step may still get an evaluation.
        if isinstance(view.last_event, RunFinished):
            return last_safe_step + 1
        return last_safe_step


class Tracker:
    """Keeps one tracker up to date with the run in `folder`: the W&B project `project`, or TensorBoard if None."""

    def __init__(self, folder: Path, project: str | None) -> None:
        self._view = RunView(folder)
        self._view.refresh()
        self.damage = list(self._view.damage)  # the lines of the log that it has skipped

        try:
            self._backend = WeightsAndBiases(self._view, project) if project else TensorBoard(self._view)
        except ModuleNotFoundError:
            extra = "wandb" if project else "tensorboard"
            raise UsageError(f"{extra} is not installed. It is Skerry's extra [{extra}].") from None

    def feed(self, is_last: bool = False) -> None:
        """Send what is new in the run. With `is_last`, also close the tracker."""
        self._view.refresh()
        self._backend.send()
        if is_last:
            self._backend.close()


def fill_in(folder: Path, tensorboard: bool, project: str | None) -> None:
    """`skerry track`: send all of a run's metrics to TensorBoard, to the W&B project `project`, or to both."""
    if not (tensorboard or project):
        raise UsageError("Give --tensorboard, or --wandb PROJECT.")
    if tensorboard:
        _fill_in_one(folder, None)
    if project:
        _fill_in_one(folder, project)


def _fill_in_one(folder: Path, project: str | None) -> None:
    try:
        tracker = Tracker(folder.absolute(), project)
        for text in tracker.damage:
            json_lines.warn(text)
        tracker.feed(is_last=True)
    except UsageError:
        raise
    except Exception as error:
        name = "W&B" if project else "TensorBoard"
        raise RunError(f"{name} failed: {first_line(error)}") from error


def _wandb_run_id(folder: Path) -> str:
    """The run's id in W&B, which stays the same over resumes.

    It changes only when a damaged checkpoint has voided steps that W&B may have been sent.
    """
    start_time = event_log.read_first_start(folder).time
    identity = repr((start_time, _count_voided_checkpoints(folder)))
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def _count_voided_checkpoints(folder: Path) -> int:
    logged = len(CHECKPOINT_PATTERN.findall((folder / LOG_FILE).read_bytes()))
    _, events = EventReader(folder).read_new()
    surviving = sum(isinstance(event, CheckpointSaved) for event in events)
    return logged - surviving


def _without_secrets(settings: Any) -> Any:
    """A TOML value without the `UNSHARED_SETTINGS`, at any depth."""
    if isinstance(settings, dict):
        return {key: _without_secrets(value) for key, value in settings.items() if key not in UNSHARED_SETTINGS}
    if isinstance(settings, list):
        return [_without_secrets(value) for value in settings]
    return settings
