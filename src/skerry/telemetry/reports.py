"""What `skerry metrics`, `skerry episodes` and `skerry audit` print. They also work while the run goes on."""

import base64
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from skerry.errors import UsageError
from skerry.islands.pool_audit import PoolAudit
from skerry.records import Group, Turn
from skerry.storage import episode_store, event_log, json_lines
from skerry.storage.audit import AuditReport, GroupAudit
from skerry.storage.audit import audit as audit_runs
from skerry.storage.events import Evaluated, Event
from skerry.telemetry.metric_rows import Row
from skerry.telemetry.metrics import rows
from skerry.workers import garbage_collection

Folder = str | os.PathLike[str]
EpisodeRecord = dict[str, Any]  # JSON values, which include a task's row and a user's own figures


class _ListedGroup(NamedTuple):
    """A group that the event log points at."""

    place: episode_store.Place
    heading: dict[str, int | str]  # its "step", and an evaluation's "set"
    drop_reason: str | None = None


def metrics(run: Folder) -> list[Row]:
    """The run's metrics, as one dict a step."""
    with garbage_collection.paused():  # events hold no cycles, and looking for some takes a third of the time
        return rows(event_log.stream_events(Path(run)))


def audit(*runs: Folder) -> AuditReport:
    """Where every group and episode went, and whether the event log and the stores bear that out.

    For a pool, give the syncer's folder and those of its islands.
    """
    folders = {os.path.abspath(run): Path(run) for run in runs}  # a run that is named twice counts once
    pools: list[PoolAudit] = []
    audits: dict[str, GroupAudit] = {}
    with garbage_collection.paused():
        for path, folder in folders.items():
            if event_log.read_first_start(folder).is_syncer:
                pools.append(PoolAudit(event_log.stream_events(folder)))
            else:
                audits[path] = GroupAudit(event_log.stream_events(folder))
                audits[path].check_stores(folder)

        if len(pools) > 1:
            raise UsageError("Give one syncer's folder, with those of its islands.")
        return pools[0].audit(audits) if pools else audit_runs(audits)


def episodes(
    run: Folder, *, step: int | None = None, eval: bool = False, tokens: bool = False
) -> Iterator[EpisodeRecord]:
    """One dict for each finished episode that was trained or dropped; with `eval`, for each that was evaluated.

    With `step`, only that step's. With `tokens`, each also has its turns' token ids and log-probs, and its images.
    """
    events = event_log.stream_events(Path(run))
    store = episode_store.StoredGroups(Path(run), "eval" if eval else "train")
    for listed in _evaluated_groups(events) if eval else _ended_groups(events):
        if step is not None and listed.heading["step"] != step:
            continue
        if group := store.get_or_warn(listed.place):
            for record in describe_episodes(group, listed.drop_reason, tokens):
                yield {**listed.heading, **record}


def describe_episodes(group: Group, drop_reason: str | None = None, tokens: bool = False) -> Iterator[EpisodeRecord]:
    """A record for each episode of a stored group. `drop_reason` is that of the whole group."""
    for index, episode in enumerate(group.episodes):
        record: EpisodeRecord = {
            "group": group.id,
            "index": index,
            "task": group.task.row,
            "messages": episode.messages,
            "reward": episode.reward,
            "drop_reason": episode.drop_reason or drop_reason,
            "branches": list(episode.branches),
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
            record["turns"] = [_describe_turn(turn) for turn in episode.turns]
            record["images"] = {digest: base64.b64encode(image).decode() for digest, image in episode.images.items()}
        yield record


def _evaluated_groups(events: Iterable[Event]) -> Iterator[_ListedGroup]:
    for event in events:
        if isinstance(event, Evaluated):
            for place in episode_store.evaluated_places(event):
                yield _ListedGroup(place, {"step": event.version, "set": event.set})


def _ended_groups(events: Iterable[Event]) -> Iterator[_ListedGroup]:
    """The groups that were trained or dropped. One that was dropped before it settled has no episodes to show."""
    fates = GroupAudit(events)
    for group, step, drop_reason in fates.ends:
        if place := fates.place(group):
            yield _ListedGroup(place, {"step": step}, drop_reason)
        elif drop_reason is None:
            json_lines.warn(f"Group {group} of step {step} was skipped: the event log does not say where it is stored.")


def _describe_turn(turn: Turn) -> dict[str, object]:
    return {
        "context": turn.context.tolist(),
        "ids": list(turn.ids),
        "logprobs": [logprob if math.isfinite(logprob) else None for logprob in turn.logprobs],
        "versions": list(turn.versions),
        "finish": turn.finish,
    }
