"""What `skerry metrics`, `skerry episodes` and `skerry audit` print. They also work while the run goes on."""

import base64
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from skerry.errors import UsageError
from skerry.records import Group
from skerry.runtime import collector
from skerry.telemetry import books, store, tape
from skerry.telemetry.metrics import Row, rows
from skerry.telemetry.pool_books import PoolBooks

Folder = str | os.PathLike[str]


def metrics(run: Folder) -> list[Row]:
    """One dict a step."""
    with collector.paused():  # events hold no cycles, and looking for some takes a third of the time
        return rows(tape.stream(Path(run)))


def audit(*runs: Folder) -> dict[str, Any]:
    """Where every group and episode went, and whether the books balance."""
    tapes = {os.path.abspath(run): tape.stream(Path(run)) for run in runs}
    pools = [PoolBooks(tapes.pop(path)) for path in list(tapes) if tape.is_syncers(tape.first_event(Path(path)))]
    ledgers = {path: books.Books(events) for path, events in tapes.items()}
    if len(pools) > 1:
        raise UsageError("Give one syncer's folder, with those of its islands.")
    return pools[0].audit(ledgers) if pools else books.audit(ledgers)


def episodes(
    run: Folder, *, step: int | None = None, eval: bool = False, tokens: bool = False
) -> Iterator[dict[str, Any]]:
    """One dict for each finished episode that was trained or dropped; with `eval`, for each that was evaluated."""
    events = tape.stream(Path(run))
    entries: list[tuple[int, dict[str, Any], str | None]]
    if eval:
        evaluations = [event for event in events if event["event"] == "evaluated"]
        entries = [
            (g["stored"], {"step": e["version"], "set": e["set"]}, None) for e in evaluations for g in e["groups"]
        ]
    else:
        ledger = books.Books(events)
        entries = [(ledger.stored[g], {"step": s}, why) for g, s, why in ledger.ends if g in ledger.stored]
    entries = [entry for entry in entries if step in (None, entry[1]["step"])]
    groups = store.read(Path(run), "eval" if eval else "train", [offset for offset, _, _ in entries])
    for (_, heading, reason), group in zip(entries, groups, strict=False):
        yield from describe(group, heading, reason, tokens)


def describe(group: Group, heading: dict[str, Any], reason: str | None, tokens: bool) -> Iterator[dict[str, Any]]:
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
            "action_tokens": episode.action_tokens,
            "info": episode.info,
            "error": episode.error,
        }
        if tokens:
            record["turns"] = [{name: getattr(turn, name) for name in turn.__slots__} for turn in episode.turns]
            record["images"] = {digest: base64.b64encode(image).decode() for digest, image in episode.images.items()}
        yield record
