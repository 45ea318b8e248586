"""What the page shows of episodes."""

import base64
import functools
import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from skerry.records import Group, Sample
from skerry.telemetry import reports, store
from skerry.telemetry.view import RunView

MOST_GROUPS = 64  # of one step and kind


def groups_of(view: RunView, step: int) -> list[dict[str, Any]]:
    stored = view.books.stored
    trained = [
        (stored[group], why or "trained") for group, at, why in view.books.ends if at == step and group in stored
    ]
    evaluated = [(at, f"eval/{name}") for name, places in view.evaluated.get(step, {}).items() for at in places]
    listed: list[tuple[store.Kind, list[tuple[int, str]]]] = [("train", trained), ("eval", evaluated)]
    return [
        {"kind": kind, "at": at, "fate": fate, "title": _title(group), "rewards": [e.reward for e in group.episodes]}
        for kind, places in listed
        if places
        for (at, fate), group in zip(
            places, store.read(view.folder, kind, [at for at, _ in places[:MOST_GROUPS]]), strict=False
        )
    ]


def group_at(view: RunView, kind: store.Kind, at: int) -> dict[str, Any]:
    (group,), tokenizer = store.read(view.folder, kind, [at]), _tokenizer(view.folder)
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


def _title(group: Group) -> str:
    asked = (m["content"] for episode in group.episodes[:1] for m in episode.messages if m["role"] == "user")
    content = next(asked, group.task.prompt or group.id)
    if not isinstance(content, str):
        content = " ".join(part.get("text", "") for part in content) or json.dumps(content)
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
