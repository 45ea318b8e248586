"""A group as a record of JSON values, and back. docs/formats.md describes the record."""

import base64
import dataclasses
import math
from typing import Any

from skerry.errors import UsageError
from skerry.records import Episode, Group, Message, Task, Turn
from skerry.storage import deltas, json_values

FORMAT = 2
PLAIN_FIELDS = [
    field.name for field in dataclasses.fields(Episode) if field.name not in ("turns", "branches", "images")
]

Record = dict[str, Any]


def encode(group: Group) -> Record:
    """The group's record, whose size follows its distinct tokens."""
    task = group.task
    opening = next((episode.turns[0].context for episode in group.episodes if episode.turns), [])
    images = {digest: content for episode in group.episodes for digest, content in episode.images.items()}
    return {
        "format": FORMAT,
        "id": group.id,
        "attempt": group.attempt,
        "version": group.version,
        "task": json_values.plain(
            {"position": task.position, "row": task.row, "prompt": task.prompt, "answer": task.answer}
        ),
        "opening": opening,
        "episodes": [_encode_episode(episode, opening) for episode in group.episodes],
        "images": {digest: base64.b64encode(content).decode() for digest, content in images.items()},
    }


def decode(record: Record) -> Group:
    """The group of a record in format 1 or 2."""
    if record["format"] > FORMAT:
        raise UsageError(f"These episodes have format {record['format']}. They need a newer Skerry.")
    group = Group(record["id"], Task(**record["task"]), record["attempt"], record["version"])
    images = {digest: base64.b64decode(content) for digest, content in record["images"].items()}
    opening = record.get("opening", [])
    for stored in record["episodes"]:
        fields = {name: stored[name] for name in PLAIN_FIELDS if name in stored}
        if record["format"] == 1:
            turns = _decode_format_1_turns(stored["turns"], opening)
            opening = turns[0].context if turns else opening
            branches = stored["branches"]
        else:
            turns = _decode_turns(stored["turns"], stored["sequences"], opening)
            branches = _decode_branches(stored["branches"])
        shown = {digest: images[digest] for digest in stored["images"]}
        group.episodes.append(Episode(turns=turns, branches=branches, images=shown, **fields))
    return group


def _encode_episode(episode: Episode, opening: list[int]) -> Record:
    sequences: list[list[int]] = []
    turns = []
    for turn in episode.turns:
        if sequences and turn.context[: len(sequences[-1])] == sequences[-1]:
            sequences.pop()  # this turn goes on with it
        sequences.append(turn.context + turn.ids)
        turns.append([len(sequences), len(turn.context), len(turn.ids), turn.logprobs, turn.versions, turn.finish])
    tokens = deltas.Encoder[list[int]]()
    tokens.add(opening)
    texts = deltas.Encoder[str]()
    return {name: json_values.plain(getattr(episode, name)) for name in PLAIN_FIELDS} | {
        "sequences": [tokens.add(sequence) for sequence in sequences],
        "turns": turns,
        # As text, since an agent may also rewrite its history inside one message.
        "branches": [texts.add(json_values.dumps(branch).decode()) for branch in episode.branches],
        "images": list(episode.images),
    }


def _decode_turns(stored: list[list[Any]], encoded: list[list[deltas.Piece]], opening: list[int]) -> list[Turn]:
    sequences = [opening]
    for pieces in encoded:
        sequences.append(deltas.decode(pieces, sequences, []))
    turns = []
    for number, start, length, *facts in stored:
        sequence = sequences[number]
        turns.append(_turn(sequence[:start], sequence[start : start + length], *facts))
    return turns


def _decode_format_1_turns(stored: list[list[Any]], opening: list[int]) -> list[Turn]:
    """Each holds how much of the turn before it its context keeps, and what the context adds."""
    turns = []
    before = opening
    for kept, added, *facts in stored:
        turns.append(_turn(before[:kept] + added, *facts))
        before = turns[-1].context + turns[-1].ids
    return turns


def _turn(context: list[int], ids: list[int], logprobs: list[Any], versions: list[int], finish: Any) -> Turn:
    if None in logprobs:  # JSON has only finite numbers
        logprobs = [math.nan if logprob is None else logprob for logprob in logprobs]
    return Turn(context, ids, logprobs, versions, finish)


def _decode_branches(encoded: list[list[deltas.Piece]]) -> list[list[Message]]:
    texts: list[str] = []
    for pieces in encoded:
        texts.append(deltas.decode(pieces, texts, ""))
    return [json_values.loads(text) for text in texts]
