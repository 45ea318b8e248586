"""The data of the page's episode browser: the list of a step's groups, and one group in full."""

import base64
import functools
import json
from pathlib import Path
from typing import Any, TypedDict

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from skerry.records import Group, Sample
from skerry.storage.episode_store import Kind, Place, StoredGroups
from skerry.telemetry.reports import EpisodeRecord, describe_episodes
from skerry.telemetry.view import RunView

KINDS: tuple[Kind, ...] = ("train", "eval")
MOST_GROUPS = 64  # of one step and kind
LONG_TITLE = 120  # characters; from this length on, a title loses its middle
IMAGE_TOKEN_TEXT = "▣"

# A sampled token's log-prob and version. A token that was written and not sampled, as in SFT, has neither.
TokenOrigin = tuple[float | None, int | None]
# The text of a stretch of context, or the text and the origin of one sampled token.
Piece = tuple[str] | tuple[str, float | None, int | None]


class GroupEntry(TypedDict):
    """A group in the list of its step."""

    kind: Kind
    at: int  # its offset in the store
    fate: str  # "trained", a drop reason, or "eval/SET"
    title: str
    rewards: list[float | None]


class GroupDetails(TypedDict):
    """A whole group."""

    id: str
    task: dict[str, Any]  # its row
    given_replies: int  # assistant messages that the prompt holds, and which so were not sampled
    episodes: list[EpisodeRecord]  # each with its `samples`, as lists of pieces
    images: dict[str, str]  # in base64, by digest


def list_groups(view: RunView, step: int) -> list[GroupEntry]:
    """The step's groups. One whose line is lost is left out, and noted in the view's `damage`."""
    entries = []
    for kind in KINDS:
        store = StoredGroups(view.folder, kind)
        for place, fate in _places_and_fates(view, kind, step)[:MOST_GROUPS]:
            group = store.get(place)
            if group is None:
                if store.skipped(place) not in view.damage:
                    view.damage.append(store.skipped(place))
                continue

            view.listed[kind, place.offset] = place
            rewards = [episode.reward for episode in group.episodes]
            entries.append(GroupEntry(kind=kind, at=place.offset, fate=fate, title=_title(group), rewards=rewards))
    return entries


def read_group(view: RunView, kind: Kind, offset: int) -> GroupDetails:
    """The group that was stored at this offset. Raises `LookupError` if its line is lost."""
    store = StoredGroups(view.folder, kind)
    place = view.listed.get((kind, offset), Place(offset))
    group = store.get(place)
    if group is None:
        raise LookupError(store.describe_loss(place))

    tokenizer = _load_tokenizer(view.folder)
    records = list(describe_episodes(group))
    images: dict[str, str] = {}
    for record, episode in zip(records, group.episodes, strict=True):
        del record["task"]  # the group has it once
        record["samples"] = [_pieces(sample, tokenizer) for sample in episode.samples()]
        images |= {digest: base64.b64encode(image).decode() for digest, image in episode.images.items()}

    prompt = group.task.prompt if isinstance(group.task.prompt, list) else []
    given_replies = sum(message.get("role") == "assistant" for message in prompt)
    return GroupDetails(id=group.id, task=group.task.row, given_replies=given_replies, episodes=records, images=images)


def _places_and_fates(view: RunView, kind: Kind, step: int) -> list[tuple[Place, str]]:
    """Where each of the step's groups is stored, and what became of it."""
    if kind == "eval":
        sets = view.evaluated.get(step, {})
        return [(place, f"eval/{name}") for name, places in sets.items() for place in places]

    found = []
    for end in view.audit.ends:
        if end.step == step and (place := view.audit.place(end.group)):
            found.append((place, end.drop_reason or "trained"))
    return found


def _title(group: Group) -> str:
    """The group's first user message, or else its prompt, as a short text."""
    messages = group.episodes[0].messages if group.episodes else []
    user_contents = (message.get("content") for message in messages if message["role"] == "user")
    text = _text_of(next(user_contents, group.task.prompt or group.id))
    if len(text) < LONG_TITLE:
        return text
    return f"{text[:50]} … {text[-65:]}"


def _text_of(content: object) -> str:
    """The text of a message's content, or its JSON if it has none."""
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else []
    texts = [str(part.get("text", "")) for part in parts if isinstance(part, dict)]
    return " ".join(texts) or json.dumps(content)


def _pieces(sample: Sample, tokenizer: Tokenizer | None) -> list[Piece]:
    """A token sequence as text: a piece for each sampled token, and one for each stretch of context between them."""
    origins = _token_origins(sample)
    pieces: list[Piece] = []
    for position, text in enumerate(_token_texts(sample, tokenizer)):
        continues_context = position > 0 and position - 1 not in origins
        if position in origins:
            pieces.append((text, *origins[position]))
        elif continues_context:
            pieces[-1] = (pieces[-1][0] + text,)
        else:
            pieces.append((text,))
    return pieces


def _token_origins(sample: Sample) -> dict[int, TokenOrigin]:
    """The origin of each of the model's own tokens, by its position in the sequence."""
    origins: dict[int, TokenOrigin] = {}
    for turn in sample.turns:
        start = len(turn.context)
        for index in range(len(turn.ids)):
            origins[start + index] = (turn.logprobs[index], turn.versions[index]) if turn.logprobs else (None, None)
    return origins


def _token_texts(sample: Sample, tokenizer: Tokenizer | None) -> list[str]:
    """The text that each token adds, or its id if the run has no tokenizer. Part of a character adds no text."""
    stream = DecodeStream(skip_special_tokens=False)
    texts = []
    for token in sample.ids:
        if token < 0:
            texts.append(IMAGE_TOKEN_TEXT)
        elif tokenizer is None:
            texts.append(f"{token} ")
        else:
            texts.append(stream.step(tokenizer, token) or "")
    return texts


@functools.lru_cache(8)
def _load_tokenizer(folder: Path) -> Tokenizer | None:
    path = folder / "episodes/tokenizer.json"
    return Tokenizer.from_file(str(path)) if path.exists() else None
