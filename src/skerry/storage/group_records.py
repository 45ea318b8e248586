"""A group as a record of JSON values, and back. docs/formats.md describes the record."""

import base64
import dataclasses
import math
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from skerry.errors import UsageError
from skerry.records import Episode, Finish, Group, Message, Task, Turn
from skerry.storage import json_values
from skerry.storage.branches import Branches
from skerry.tokens import TokenSequence, TokenStore, token_array
from skerry.tokens.deltas import DeltaStore, DeltaWriter, Piece

FORMAT = 2

# An episode's fields are stored as they are, apart from these.
OTHER_FIELDS = ("turns", "branches", "images", "reply", "environment")
PLAIN_FIELDS = [field.name for field in dataclasses.fields(Episode) if field.name not in OTHER_FIELDS]

Record = dict[str, Any]  # a JSON object


class StoredTurn(NamedTuple):
    """A turn in a record, where it is a JSON list. Its context and sampled ids begin one of the episode's sequences."""

    sequence: int
    context_tokens: int
    sampled_tokens: int
    logprobs: Sequence[float | None]  # JSON has only finite numbers
    versions: list[int]
    finish: Finish


def encode(group: Group) -> Record:
    """The group's record, whose size follows its distinct tokens."""
    task = group.task
    stored_task = {"position": task.position, "row": task.row, "prompt": task.prompt, "answer": task.answer}

    # The episodes of a group begin alike, so the first context is stored for all of them, as their sequence 0.
    first_contexts = (episode.turns[0].context for episode in group.episodes if episode.turns)
    opening = next(first_contexts, TokenSequence()).toarray()

    images = {digest: content for episode in group.episodes for digest, content in episode.images.items()}
    return {
        "format": FORMAT,
        "id": group.id,
        "attempt": group.attempt,
        "version": group.version,
        "task": json_values.plain(stored_task),
        "opening": opening.tolist(),
        "episodes": [_encode_episode(episode, opening) for episode in group.episodes],
        "images": {digest: base64.b64encode(content).decode() for digest, content in images.items()},
    }


def decode(record: Record) -> Group:
    """The group of a record in format 1 or 2."""
    if record["format"] > FORMAT:
        raise UsageError(f"These episodes have format {record['format']}. They need a newer Skerry.")

    group = Group(record["id"], Task(**record["task"]), record["attempt"], record["version"])
    images = {digest: base64.b64decode(content) for digest, content in record["images"].items()}
    opening = token_array(record.get("opening", []))

    for stored in record["episodes"]:
        if record["format"] == 1:
            turns = _decode_format_1_turns(stored["turns"], opening)
            branches = stored["branches"]
            if turns:  # format 1 stores each episode against the first context of the one before
                opening = turns[0].context.toarray()
        else:
            turns = _decode_turns(stored, opening)
            branches = _decode_branches(stored["branches"])
        group.episodes.append(_episode(stored, turns, branches, images))
    return group


def _encode_episode(episode: Episode, opening: array[int]) -> Record:
    writer = DeltaWriter(token_array())
    writer.add(opening)

    turns: list[StoredTurn] = []
    for turn in episode.turns:
        ids = turn.sequence.toarray()
        may_extend_last_turn = bool(turns) and len(turn.context) >= len(writer.latest)
        number = writer.extend_or_add(ids) if may_extend_last_turn else writer.add(ids)
        turns.append(StoredTurn(number, len(turn.context), len(turn.ids), turn.logprobs, turn.versions, turn.finish))

    record = {name: json_values.plain(getattr(episode, name)) for name in PLAIN_FIELDS}
    record["sequences"] = [
        [[source, start, length, added.tolist()] for source, start, length, added in pieces]
        for pieces in writer.store.sequences[1:]
    ]
    record["turns"] = [list(turn) for turn in turns]
    record["branches"] = [[list(piece) for piece in pieces] for pieces in Branches.of(episode.branches).texts.sequences]
    record["images"] = list(episode.images)
    return record


def _episode(
    stored: Record, turns: list[Turn], branches: Sequence[list[Message]], group_images: Mapping[str, bytes]
) -> Episode:
    """A stored episode, given the parts whose form depends on the format."""
    fields = {name: stored[name] for name in PLAIN_FIELDS if name in stored}
    images = {digest: group_images[digest] for digest in stored["images"]}
    return Episode(turns=turns, branches=branches, images=images, **fields)


def _decode_turns(episode: Record, opening: array[int]) -> list[Turn]:
    """A stored episode's turns. Their contexts point into its sequences, which stay as compact as they are on disk."""
    store = DeltaStore(token_array(), [[Piece(0, 0, 0, opening)]])
    for pieces in episode["sequences"]:
        store.sequences.append(
            [Piece(source, start, length, token_array(added)) for source, start, length, added in pieces]
        )

    turns = []
    for stored in map(StoredTurn._make, episode["turns"]):
        sequence = TokenSequence.from_store(store, stored.sequence)
        context = sequence[: stored.context_tokens]
        ids = sequence[stored.context_tokens :][: stored.sampled_tokens].tolist()
        turns.append(Turn(context, ids, _decode_logprobs(stored.logprobs), stored.versions, stored.finish))
    return turns


def _decode_format_1_turns(stored: list[list[Any]], opening: array[int]) -> list[Turn]:
    """The turns of format 1, where each holds how many tokens of the turn before it keeps, and what it adds."""
    store = TokenStore()
    turns = []
    before = TokenSequence(opening)
    for kept, added, ids, logprobs, versions, finish in stored:
        turn = Turn(before[:kept] + added, ids, _decode_logprobs(logprobs), versions, finish)
        turns.append(turn.stored_in(store))
        before = turns[-1].sequence
    return turns


def _decode_logprobs(stored: Sequence[float | None]) -> list[float]:
    return [math.nan if logprob is None else logprob for logprob in stored]


def _decode_branches(stored: list[list[Any]]) -> Sequence[list[Message]]:
    sequences = [[Piece(*piece) for piece in pieces] for pieces in stored]
    return Branches(DeltaStore("", sequences))
