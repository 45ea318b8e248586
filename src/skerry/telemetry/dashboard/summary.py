"""The data of the page's overview: the summary of a whole run. Its size is bounded, however long the run is."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, TypedDict

from skerry.storage import json_values
from skerry.storage.audit import AuditReport, audit
from skerry.storage.events import (
    ElasticLeave,
    Event,
    GroupDropped,
    GroupSettled,
    GroupStarted,
    RunFinished,
    RunStopped,
    StepTrained,
    time_of,
)
from skerry.telemetry.metric_rows import Row
from skerry.telemetry.view import RunView, ShownPoolEvent

MOST_POINTS = 500  # of a curve
MOST_DAMAGE_NOTICES = 20
MOST_POOL_EVENTS = 2000
SHOWN_POOL_FIELDS = ("event", "time", "name", "reason", "round", "cause")

State = Literal["running", "finished", "stopped"]
Curve = list[tuple[float, float]]  # steps and values


class GroupSpan(TypedDict, total=False):
    """When a group was being played, and what became of it, as far as that is known."""

    id: str
    start: float
    end: float
    fate: str  # "trained" or a drop reason
    step: int  # that trained it


class StepSpan(TypedDict):
    """When the trainer worked on a step."""

    step: int
    start: float
    end: float


class Timeline(TypedDict):
    """The latest groups and steps over time, which shows how far rollouts and training overlap."""

    groups: list[GroupSpan]
    steps: list[StepSpan]


class RunSummary(TypedDict):
    """All that the page shows of a run, apart from its episodes."""

    name: str
    model: str | None  # None for a syncer
    state: State
    cause: str | None  # of its stop
    updated: float | None  # the time of its last event
    step: int
    steps: int | None  # that are planned
    curves: dict[str, Curve]  # by metric
    findings: list[str]  # of the diagnosis
    notices: list[str]
    audit: AuditReport
    timeline: Timeline
    pool: list[dict[str, object]] | None  # a syncer's latest events
    browsable: list[int]  # the evaluated steps, and the last step that has groups


def summarize_run(view: RunView, all_views: list[RunView]) -> RunSummary:
    """The summary of one run. A syncer's audit covers those of `all_views` that are islands."""
    last = view.last_event
    last_step_with_groups = {end.step for end in view.audit.ends[-1:]}
    return RunSummary(
        name=view.folder.name,
        model=_model(view),
        state=_state(last),
        cause=last.cause if isinstance(last, RunStopped) else None,
        updated=time_of(last),
        step=max(view.rows, default=0),
        steps=view.start.steps if view.start else None,
        curves=_curves([view.rows[step] for step in sorted(view.rows)]),
        findings=list(view.diagnosis.findings().values()),
        notices=[*view.damage[:MOST_DAMAGE_NOTICES], *view.notices],
        audit=_audit(view, all_views),
        timeline=_timeline(view.recent_events),
        pool=[_shown_fields(event) for event in view.pool_events[-MOST_POOL_EVENTS:]] if view.pool else None,
        browsable=sorted(last_step_with_groups | view.evaluated.keys()),
    )


def _model(view: RunView) -> str | None:
    if view.pool or view.start is None:
        return None
    settings = view.start.settings or view.start.fixed  # format 1 has only the fixed ones
    return settings.get("model")


def _state(last: Event | None) -> State:
    match last:
        case RunFinished():
            return "finished"
        case RunStopped() | ElasticLeave():
            return "stopped"
    return "running"


def _audit(view: RunView, all_views: list[RunView]) -> AuditReport:
    if view.pool is None:
        return audit({view.folder.name: view.audit})
    islands = {other.folder.name: other.audit for other in all_views if other.audit.island}
    return view.pool.audit(islands)


def _curves(rows: list[Row]) -> dict[str, Curve]:
    """Each metric's curve, in the order in which the metrics first appear."""
    every_metric: Row = {}
    for row in rows:
        every_metric |= row
    return {name: _curve(rows, name) for name in every_metric if name != "step"}


def _curve(rows: list[Row], name: str) -> Curve:
    """One metric's curve. A long one is cut into equal stretches, and has each one's mean at its last step."""
    if name.startswith("rollout/dropped/"):  # a training step that lacks the count has dropped nothing
        rows = [row for row in rows if name in row or row["step"] > 0]
    else:
        rows = [row for row in rows if name in row]

    values = [row.get(name, 0) for row in rows]
    stretch_length = math.ceil(len(rows) / MOST_POINTS)
    curve = []
    for start in range(0, len(rows), stretch_length):
        end = min(start + stretch_length, len(rows))
        mean = sum(values[start:end]) / (end - start)
        curve.append((rows[end - 1]["step"], float(f"{mean:.6g}")))
    return curve


def _timeline(events: Iterable[Event]) -> Timeline:
    groups: defaultdict[str, GroupSpan] = defaultdict(GroupSpan)
    steps = []
    for event in events:
        match event:
            case GroupStarted():
                groups[event.group]["id"] = event.group
                groups[event.group]["start"] = event.time
            case GroupSettled():
                groups[event.group]["end"] = event.time
            case GroupDropped():
                groups[event.group].setdefault("end", event.time)
                groups[event.group]["fate"] = event.reason
            case StepTrained():
                start = event.time - event.seconds.step + event.seconds.wait
                steps.append(StepSpan(step=event.step, start=start, end=start + event.seconds.train))
                for group in event.groups:
                    groups[group]["fate"] = "trained"
                    groups[group]["step"] = event.step

    # A group that a crash interrupted is dropped only by the resume, however much later that is.
    shown = [group for group in groups.values() if "start" in group and group.get("fate") != "interrupted"]
    return Timeline(groups=shown, steps=steps)


def _shown_fields(event: ShownPoolEvent) -> dict[str, object]:
    fields = json_values.of_record(event)
    return {name: fields[name] for name in SHOWN_POOL_FIELDS if name in fields}
