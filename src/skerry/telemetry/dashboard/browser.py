"""What the page shows of episodes."""

import base64
import functools
import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from skerry.records import Group, Sample
from skerry.storage import episode_store
from skerry.telemetry import reports
from skerry.telemetry.view import RunView

MOST_GROUPS = 64  # of one step and kind
KINDS: tuple[episode_store.Kind, ...] = ("train", "eval")


def groups_of(view: RunView, step: int) -> list[dict[str, Any]]:
    """The step's groups, in brief. One whose line is lost is left out, and noted in the view's `damage`."""
    listed = []
    for kind in KINDS:
        stored = episode_store.StoredGroups(view.folder, kind)
        for place, fate in _places(view, kind, step)[:MOST_GROUPS]:
            if group := stored.get(place):
                view.listed[kind, place.offset] = place
                rewards = [episode.reward for episode in group.episodes]
                listed.append(
                    {"kind": kind, "at": place.offset, "fate": fate, "title": _title(group), "rewards": rewards}
                )
            elif (text := stored.skipped(place)) not in view.damage:
                view.damage.append(text)
    return listed


def group_at(view: RunView, kind: episode_store.Kind, at: int) -> dict[str, Any]:
    """The whole group that was stored at this offset."""
    stored = episode_store.StoredGroups(view.folder, kind)
    place = view.listed.get((kind, at), episode_store.Place(at))
    if not (group := stored.get(place)):
        raise LookupError(stored.loss(place))
    tokenizer = _tokenizer(view.folder)
    episodes = list(reports.describe(group, {}, None, tokens=False))
    for record, episode in zip(episodes, group.episodes, strict=True):
        del record["task"]
        record["samples"] = [_pieces(sample, tokenizer) for sample in episode.samples()]
    images = {
        key: base64.b64encode(image).decode() for episode in group.episodes for key, image in episode.images.items()
    }
    prompt = group.task.prompt if isinstance(group.task.prompt, list) else []
    given = sum(message.get("role") == "assistant" for message in prompt)
    return {"id": group.id, "task": group.task.row, "given_replies": given, "episodes": episodes, "images": images}


def _places(view: RunView, kind: episode_store.Kind, step: int) -> list[tuple[episode_store.Place, str]]:
    """Where the step's groups are, each with its fate."""
    if kind == "eval":
        return [(place, f"eval/{name}") for name, places in view.evaluated.get(step, {}).items() for place in places]
    ended = ((view.books.place(group), reason) for group, at, reason in view.books.ends if at == step)
    return [(place, reason or "trained") for place, reason in ended if place]


def _title(group: Group) -> str:
    asked = (m.get("content") for episode in group.episodes[:1] for m in episode.messages if m["role"] == "user")
    content = next(asked, group.task.prompt or group.id)
    if not isinstance(content, str):
        parts = content if isinstance(content, list) else []
        content = " ".join(str(part.get("text", "")) for part in parts if isinstance(part, dict)) or json.dumps(content)
    return content if len(content) < 120 else f"{content[:50]} … {content[-65:]}"


def _pieces(sample: Sample, tokenizer: Any) -> list[list[Any]]:
    """[text] for a stretch of context, and [text, log-prob, version] for a token that was sampled."""
    facts = {
        len(turn.context) + index: [turn.logprobs[index], turn.versions[index]] if turn.logprobs else [None, None]
        for turn in sample.turns
        for index in range(len(turn.ids))
    }
    stream, pieces = DecodeStream(skip_special_tokens=False), list[list[Any]]()
    for place, token in enumerate(sample.ids):
        text = "▣" if token < 0 else (stream.step(tokenizer, token) or "") if tokenizer else f"{token} "
        if place in facts or not pieces or len(pieces[-1]) > 1:
            pieces.append([text, *facts.get(place, ())])
        else:
            pieces[-1][0] += text
    return pieces


@functools.lru_cache(8)
def _tokenizer(folder: Path) -> Any:
    path = folder / "episodes/tokenizer.json"
    return Tokenizer.from_file(str(path)) if path.exists() else None
