"""What `skerry metrics`, `skerry episodes` and `skerry audit` print. They also work while the run goes on."""

import base64
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from skerry.errors import UsageError
from skerry.records import Group
from skerry.telemetry import books, store, tape
from skerry.telemetry.metrics import Row, rows
from skerry.telemetry.pool_books import PoolBooks

Folder = str | os.PathLike[str]


def metrics(run: Folder) -> list[Row]:
    """One dict a step."""
    return rows(tape.read(Path(run)))


def audit(*runs: Folder) -> dict[str, Any]:
    """Where every group and episode went, and whether the books balance."""
    tapes = {os.path.abspath(run): tape.read(Path(run)) for run in runs}
    syncers = [path for path, events in tapes.items() if tape.is_syncers(events)]
    if len(syncers) > 1:
        raise UsageError("Give one syncer's folder, with those of its islands.")
    pool = PoolBooks(tapes.pop(syncers[0])) if syncers else None
    ledgers = {path: books.Books(events) for path, events in tapes.items()}
    if pool is None:
        return books.audit(ledgers)
    for ledger in ledgers.values():
        pool.settle(ledger)
    report: dict[str, Any] = {"tasks": pool.report()} | books.audit(ledgers)
    return report | {
        "balanced": report["balanced"] and not pool.problems,
        "problems": report["problems"] + pool.problems,
    }


def episodes(
    run: Folder, *, step: int | None = None, eval: bool = False, tokens: bool = False
) -> Iterator[dict[str, Any]]:
    """One dict for each finished episode that was trained or dropped; with `eval`, for each that was evaluated."""
    events = tape.read(Path(run))
    entries: list[tuple[int, dict[str, Any], str | None]]
    if eval:
        evaluations = [event for event in events if event["event"] == "evaluated"]
        entries = [
            (g["stored"], {"step": e["version"], "set": e["set"]}, None) for e in evaluations for g in e["groups"]
        ]
    else:
        ledger = books.Books(events)
        entries = [(ledger.settled[g]["stored"], {"step": s}, why) for g, s, why in ledger.ends if g in ledger.settled]
    entries = [entry for entry in entries if step in (None, entry[1]["step"])]
    groups = store.read(Path(run), "eval" if eval else "train", [offset for offset, _, _ in entries])
    for (_, heading, reason), group in zip(entries, groups, strict=False):
        yield from _describe(group, heading, reason, tokens)


def _describe(group: Group, heading: dict[str, Any], reason: str | None, tokens: bool) -> Iterator[dict[str, Any]]:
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
