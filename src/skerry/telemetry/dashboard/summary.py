"""What the page shows of a whole run. Its size is bounded however long the run is."""

import math
from collections import defaultdict
from typing import Any

from skerry.storage import audit
from skerry.telemetry.view import RunView

MOST_POINTS = 500
MOST_DAMAGE = 20
MOST_POOL_EVENTS = 2000


def summary(view: RunView, others: list[RunView]) -> dict[str, Any]:
    start, last = view.start, view.last
    islands = {other.folder.name: other.books for other in others if other.books.island}
    state = {"run_finished": "finished", "run_stopped": "stopped", "elastic_leave": "stopped"}.get(
        last.get("event", "")
    )
    return {
        "name": view.folder.name,
        "model": None if view.pool else (start.get("settings") or start.get("fixed", {})).get("model"),
        "state": state or "running",
        "cause": last.get("cause") if state else None,
        "updated": last.get("time"),
        "step": max(view.rows, default=0),
        "steps": start.get("steps"),
        "curves": _curves(view),
        "findings": list(view.diagnosis.findings().values()),
        "notices": [*view.damage[:MOST_DAMAGE], *view.notices],
        "audit": view.pool.audit(islands) if view.pool else audit.audit({view.folder.name: view.books}),
        "timeline": _timeline(view),
        "pool": view.pool and [_pool_mark(event) for event in view.pool_events[-MOST_POOL_EVENTS:]],
        "browsable": sorted({step for _, step, _ in view.books.ends[-1:]} | view.evaluated.keys()),
    }


def _curves(view: RunView) -> dict[str, list[list[float]]]:
    """A long curve becomes the means of equal stretches."""
    rows = [view.rows[step] for step in sorted(view.rows)]
    curves: dict[str, list[list[float]]] = {}
    for name in dict.fromkeys(name for keys in dict.fromkeys(map(tuple, rows)) for name in keys if name != "step"):
        # Where nothing was dropped, the count is absent.
        having = [row for row in rows if (name in row or (name.startswith("rollout/dropped/") and row["step"]))]
        steps, values = [row["step"] for row in having], [row.get(name, 0) for row in having]
        size = math.ceil(len(having) / MOST_POINTS)
        stretches = (slice(start, start + size) for start in range(0, len(having), size))
        curves[name] = [[steps[part][-1], float(f"{sum(values[part]) / len(values[part]):.6g}")] for part in stretches]
    return curves


def _timeline(view: RunView) -> dict[str, Any]:
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    steps = []
    for event in view.recent:
        match event["event"]:
            case "group_started":
                groups[event["group"]] |= {"id": event["group"], "start": event["time"]}
            case "group_settled":
                groups[event["group"]]["end"] = event["time"]
            case "group_dropped":
                groups[event["group"]] = {"end": event["time"]} | groups[event["group"]] | {"fate": event["reason"]}
            case "step_trained":
                seconds = event["seconds"]
                start = event["time"] - seconds["step"] + seconds["wait"]
                steps.append({"step": event["step"], "start": start, "end": start + seconds["train"]})
                for group in event["groups"]:
                    groups[group] |= {"fate": "trained", "step": event["step"]}
    # A group that a crash interrupted is dropped only by the resume, however much later that is.
    shown = [group for group in groups.values() if "start" in group and group.get("fate") != "interrupted"]
    return {"groups": shown, "steps": steps}


def _pool_mark(event: dict[str, Any]) -> dict[str, Any]:
    return {key: event[key] for key in ("event", "time", "name", "reason", "round", "cause") if key in event}
