"""TensorBoard and W&B, fed from the tape. Each start fills them anew, so no voided or doubled step is left."""

import hashlib
import itertools
import os
import shutil
import time
import tomllib
from pathlib import Path
from typing import Any

from skerry.errors import RunError, UsageError, first_line
from skerry.storage import event_log, json_lines
from skerry.storage.event_reader import CHECKPOINT_PATTERN, EventReader
from skerry.telemetry.view import RunView


class TensorBoard:
    def __init__(self, view: RunView) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        folder = view.folder / "tensorboard"
        for old in folder.glob("events.out.tfevents.*"):
            old.unlink()
        self._view, self._writer = view, EventFileWriter(str(folder))
        self._sent: dict[int, set[str]] = {}

    def feed(self, is_last: bool) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        newest = max(self._sent, default=0)  # its evaluation may have come since
        for step in sorted(step for step in self._view.rows if step >= newest):
            row, sent = self._view.rows[step], self._sent.get(step, {"step"})
            if values := [
                Summary.Value(tag=name, simple_value=value) for name, value in row.items() if name not in sent
            ]:
                self._writer.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))
            self._sent = {step: {*row}}
        (self._writer.close if is_last else self._writer.flush)()


class WeightsAndBiases:
    """Nothing can be taken back from it, so it gets a step only once a checkpoint has made that final."""

    def __init__(self, view: RunView, project: str) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        first, folder = event_log.first_event(view.folder), view.folder / "wandb"
        # A damaged checkpoint voids steps that it has been sent, and then it gets a new run.
        identity = hashlib.sha256(repr((first["time"], _lost_checkpoints(view.folder))).encode()).hexdigest()[:16]
        for old in folder.glob("offline-run-*"):
            shutil.rmtree(old)
        settings = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True, disable_git=True)
        self._view, self._run = (
            view,
            wandb.init(
                project=project,
                dir=view.folder,
                id=identity,
                name=view.folder.name,
                resume="allow",
                config=_without_arguments(tomllib.loads((view.folder / "config.toml").read_text(encoding="utf-8"))),
                settings=settings,
            ),
        )
        self._next = self._run.step

    def feed(self, is_last: bool) -> None:
        view = self._view
        # An island's steps and a syncer's rounds are never voided. The newest step may still get an evaluation.
        final = max(view.rows, default=0) if view.pool or view.books.island else view.saved_step
        final += view.last.get("event") == "run_finished"
        for step in sorted(step for step in view.rows if self._next <= step < final):
            self._run.log({name: value for name, value in view.rows[step].items() if name != "step"}, step, commit=True)
            self._next = step + 1
        if is_last:
            self._run.finish()


class Tracker:
    """One of the two, with its own view of the run."""

    def __init__(self, folder: Path, project: str | None) -> None:
        """Without `project` it is TensorBoard."""
        self._view = RunView(folder)
        self._view.refresh()
        self.damage = list(self._view.damage)  # what it has skipped
        try:
            self._sink = WeightsAndBiases(self._view, project) if project else TensorBoard(self._view)
        except ModuleNotFoundError:
            extra = "wandb" if project else "tensorboard"
            raise UsageError(f"{extra} is not installed. It is Skerry's extra [{extra}].") from None

    def feed(self, is_last: bool = False) -> None:
        self._view.refresh()
        self._sink.feed(is_last)


def fill_in(folder: Path, tensorboard: bool, project: str | None) -> None:
    if not (tensorboard or project):
        raise UsageError("Give --tensorboard, or --wandb PROJECT.")
    for chosen in itertools.compress([None, project], [tensorboard, project]):
        try:
            tracker = Tracker(folder.absolute(), chosen)
            for text in tracker.damage:
                json_lines.warn(text)
            tracker.feed(is_last=True)
        except UsageError:
            raise
        except Exception as error:
            raise RunError(f"{'W&B' if chosen else 'TensorBoard'} failed: {first_line(error)}") from error


def _lost_checkpoints(folder: Path) -> int:
    taped = len(CHECKPOINT_PATTERN.findall((folder / event_log.TAPE_FILE).read_bytes()))
    _, events = EventReader(folder).read_new()
    return taped - sum(event["event"] == "checkpoint_saved" for event in events)


def _without_arguments(settings: Any) -> Any:
    """Those of users' functions and of servers may hold a secret."""
    if isinstance(settings, dict):
        return {key: _without_arguments(value) for key, value in settings.items() if key not in ("args", "ray_options")}
    return list(map(_without_arguments, settings)) if isinstance(settings, list) else settings
