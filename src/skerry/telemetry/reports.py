"""What `skerry metrics`, `skerry episodes` and `skerry audit` print. They also work while the run goes on."""

import base64
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from skerry.errors import UsageError
from skerry.islands.pool_state import PoolAudit
from skerry.records import Group, Turn
from skerry.storage import audit as books
from skerry.storage import episode_store, event_log, json_lines
from skerry.telemetry.metrics import Row, rows
from skerry.workers import garbage_collection

Folder = str | os.PathLike[str]
Entry = tuple[
    episode_store.Place, dict[str, Any], str | None
]  # a group, the fields that say when it came, and its drop reason


def metrics(run: Folder) -> list[Row]:
    """One dict a step."""
    with garbage_collection.paused():  # events hold no cycles, and looking for some takes a third of the time
        return rows(event_log.stream_events(Path(run)))


def audit(*runs: Folder) -> dict[str, Any]:
    """Where every group and episode went, and whether the event log and the stores bear that out."""
    pools: list[PoolAudit] = []
    ledgers: dict[str, books.GroupAudit] = {}
    with garbage_collection.paused():
        for path, folder in {os.path.abspath(run): Path(run) for run in runs}.items():
            if event_log.is_syncers(event_log.first_event(folder)):
                pools.append(PoolAudit(event_log.stream_events(folder)))
            else:
                ledgers[path] = books.GroupAudit(event_log.stream_events(folder))
                ledgers[path].check_stores(folder)
        if len(pools) > 1:
            raise UsageError("Give one syncer's folder, with those of its islands.")
        return pools[0].audit(ledgers) if pools else books.audit(ledgers)


def episodes(
    run: Folder, *, step: int | None = None, eval: bool = False, tokens: bool = False
) -> Iterator[dict[str, Any]]:
    """One dict for each finished episode that was trained or dropped; with `eval`, for each that was evaluated."""
    events = event_log.stream_events(Path(run))
    stored = episode_store.StoredGroups(Path(run), "eval" if eval else "train")
    for place, heading, reason in _evaluated(events) if eval else _ended(events):
        if step in (None, heading["step"]) and (group := stored.get_or_warn(place)):
            yield from describe(group, heading, reason, tokens)


def _evaluated(events: Iterator[event_log.Event]) -> Iterator[Entry]:
    for event in events:
        if event["event"] == "evaluated":
            for place in episode_store.evaluated_places(event):
                yield place, {"step": event["version"], "set": event["set"]}, None


def _ended(events: Iterator[event_log.Event]) -> Iterator[Entry]:
    ledger = books.GroupAudit(events)
    for group, step, reason in ledger.ends:
        if place := ledger.place(group):
            yield place, {"step": step}, reason
        elif reason is None:
            json_lines.warn(f"Group {group} of step {step} was skipped: the event log does not say where it is stored.")


def describe(group: Group, heading: dict[str, Any], reason: str | None, tokens: bool) -> Iterator[dict[str, Any]]:
    """A dict of JSON values for each episode of a stored group."""
    for index, episode in enumerate(group.episodes):
        record = heading | {
            "group": group.id,
            "index": index,
            "task": group.task.row,
            "messages": episode.messages,
            "reward": episode.reward,
            "drop_reason": episode.drop_reason or reason,
            "branches": episode.branches,
            "parts": episode.parts,
            "turn_rewards": episode.turn_rewards,
            "truncated": episode.truncated,
            "failure": episode.failure,
            "spoiled": episode.spoiled,
            "action_tokens": episode.action_tokens,
            "info": episode.info,
            "error": episode.error,
        }
        if tokens:
            record["turns"] = [_described_turn(turn) for turn in episode.turns]
            record["images"] = {digest: base64.b64encode(image).decode() for digest, image in episode.images.items()}
        yield record


def _described_turn(turn: Turn) -> dict[str, Any]:
    logprobs = [logprob if math.isfinite(logprob) else None for logprob in turn.logprobs]
    return {name: getattr(turn, name) for name in turn.__slots__} | {"logprobs": logprobs}
