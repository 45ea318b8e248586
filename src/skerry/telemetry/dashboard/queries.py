"""The data that the page asks for, by the paths that it asks under. The server and the export both answer from it."""

from pathlib import Path
from typing import Any

from skerry.errors import UsageError
from skerry.storage import event_log
from skerry.storage.episode_store import Kind
from skerry.storage.event_reader import LOG_FILE
from skerry.telemetry.dashboard import browser
from skerry.telemetry.dashboard.summary import RunSummary, summarize_run
from skerry.telemetry.view import RunView

WHOLLY_READ_BYTES = 2**24  # in a longer event log, only some steps get the metrics of their episodes


class Queries:
    """Answers the page's questions about some runs. A run is named by its index in `views`.

    Each of `folders` is a run's folder, or a folder of such folders.
    """

    def __init__(self, folders: list[Path]) -> None:
        runs = [run for folder in folders for run in _runs_in(folder.resolve())]
        self.views = [RunView(run, WHOLLY_READ_BYTES) for run in runs]
        self._summaries: list[RunSummary] | None = None  # kept until a run changes

    def answer(self, path: str) -> Any:
        """The JSON value for one of the page's paths. Raises `LookupError` or `ValueError` if there is none."""
        match path.split("/"):
            case ["runs"]:
                return self.runs()
            case ["groups", run, step]:
                return self.groups(int(run), int(step))
            case ["group", run, "train" | "eval" as kind, offset] if offset.isdecimal():
                return self.group(int(run), kind, int(offset))
        raise LookupError(path)

    def runs(self) -> list[RunSummary]:
        """The summary of each run, as it stands now."""
        has_changed = [view.refresh() for view in self.views]
        if self._summaries is None or any(has_changed):
            self._summaries = [summarize_run(view, self.views) for view in self.views]
        return self._summaries

    def groups(self, run: int, step: int) -> list[browser.GroupEntry]:
        """The list of a step's groups."""
        view = self.views[run]
        known_damage = len(view.damage)
        entries = browser.list_groups(view, step)
        if len(view.damage) > known_damage:  # which the summary's notices must show
            self._summaries = None
        return entries

    def group(self, run: int, kind: Kind, offset: int) -> browser.GroupDetails:
        """The whole group at an offset of a store."""
        return browser.read_group(self.views[run], kind, offset)


def _runs_in(folder: Path) -> list[Path]:
    """The folder itself if it is a run's, or else the runs directly inside it."""
    if event_log.is_run(str(folder)):
        return [folder]

    runs = sorted(log.parent for log in folder.glob(f"*/{LOG_FILE}"))
    if not runs:
        raise UsageError(f"{folder} is not a run's folder, and holds none.")
    return runs
