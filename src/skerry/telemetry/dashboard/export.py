"""`skerry dashboard --export`: the page and its data as one file, which needs no server."""

from collections.abc import Iterator
from pathlib import Path

from skerry.errors import UsageError
from skerry.storage import json_lines
from skerry.telemetry.dashboard import browser, document
from skerry.telemetry.dashboard.queries import Queries
from skerry.telemetry.dashboard.summary import RunSummary

STEP_INTERVALS = 12  # the exported steps divide a run into this many parts
GROUPS_PER_KIND = 8  # of a step's training groups, and of its evaluation groups
MOST_EPISODE_BYTES = 2**25  # of all runs together


def export(folders: list[Path], file: Path) -> None:
    """Write the file. It holds all curves, and some episodes of evenly spaced steps from the first to the last."""
    queries = Queries(folders)
    answers = _episode_answers(queries)
    answers["runs"] = queries.runs()  # last, so that it has any damage that was found in the stores
    for view in queries.views:
        for text in view.damage:
            json_lines.warn(text)

    if file.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--export {file}: the file's name must end in .html.")
    try:
        file.write_text(document.render(answers), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"--export {file}: {error.strerror}.") from None


def _episode_answers(queries: Queries) -> dict[str, object]:
    """The exported lists of groups and the groups in them, by the paths that the page asks under."""
    answers: dict[str, object] = {}
    bytes_left = MOST_EPISODE_BYTES
    for run, summary in enumerate(queries.runs()):
        for step in _exported_steps(summary):
            exported = []
            for entry in _first_of_each_kind(queries.groups(run, step)):
                if bytes_left <= 0:
                    break
                group = queries.group(run, entry["kind"], entry["at"])
                answers[f"group/{run}/{entry['kind']}/{entry['at']}"] = group
                bytes_left -= len(document.to_json(group))
                exported.append(entry)
            answers[f"groups/{run}/{step}"] = exported
    return answers


def _exported_steps(summary: RunSummary) -> list[int]:
    """Evenly spaced steps. The latest come first, so that they are the ones to be kept if the room runs out."""
    last = max(summary["browsable"], default=0)
    steps = {last * interval // STEP_INTERVALS for interval in range(STEP_INTERVALS + 1)}
    return sorted(steps, reverse=True)


def _first_of_each_kind(entries: list[browser.GroupEntry]) -> Iterator[browser.GroupEntry]:
    for kind in browser.KINDS:
        of_kind = [entry for entry in entries if entry["kind"] == kind]
        yield from of_kind[:GROUPS_PER_KIND]
