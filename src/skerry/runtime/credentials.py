"""Keeps the secrets in a config out of a run's folder.

Any text among a function's arguments may be a key, whatever it is called, so none is stored. A placeholder with a
short digest stands in for it, which shows a resume that the value has changed.
"""

import functools
import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

PLACEHOLDER = re.compile(r"<(credential|text) [0-9a-f]{8}, not stored>")
# Tells what gives access from what changes a score. A miss costs a few episodes on a resume, and never leaks.
CREDENTIAL_NAME = re.compile(r"key|token(?!s|izer)|secret|passw|auth|credential|cookie|header|url|host|endpoint", re.I)
SECRET_FLAG = re.compile(r"--[\w-]*(key|token|secret|password|headers?)(=|$)", re.I)
MOST_ENTRIES = 64  # a larger table gets one placeholder, since each digest is slow
SHORTEST_SECRET = 8  # shorter text is too likely to occur in an error by chance


def withhold(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as `config_file.plain` gives them, with a placeholder for each value that may be a secret."""
    stored = dict(settings)
    if "agent" in stored:
        stored["agent"] = _withhold_agent(stored["agent"])
    for name, value in settings.items():
        if name == "engine" and "args" in value:
            stored[name] = value | {"args": list(_withhold_flags(value["args"]))}
        elif name != "agent" and isinstance(value, Mapping):
            stored[name] = withhold(value)
        elif name == "train":  # each source may have an agent of its own
            stored[name] = [withhold(source) for source in value]
    return stored


def is_credential(stored: Any) -> bool:
    """Whether a stored value stands for a key or an address, which has no bearing on any result."""
    return isinstance(stored, str) and stored.startswith("<credential ") and bool(PLACEHOLDER.fullmatch(stored))


def scrub(text: str, args: Mapping[str, Any]) -> str:
    """An error's text without the values of `args`. Libraries often quote the key or the URL that was refused."""
    for name, value in sorted(_texts(args), key=lambda found: -len(found[1])):
        if len(value) >= SHORTEST_SECRET:
            text = text.replace(value, f"<the argument {name}>")
    return text


def _withhold_agent(agent: Any) -> Any:
    if not isinstance(agent, Mapping):  # a template's variable of that name
        return agent
    stored = {name: _hide(name, value) if name in ("args", "ray_options") else value for name, value in agent.items()}
    if isinstance(rewards := agent.get("reward"), Mapping):
        stored["reward"] = {name: _withhold_agent(part) for name, part in rewards.items()}
    return stored


def _withhold_flags(flags: list[str]) -> Iterator[str]:
    follows_secret_flag = False
    for word in flags:
        flag, _, value = word.partition("=")
        if word.startswith("--"):
            follows_secret_flag = bool(SECRET_FLAG.match(word))
            yield f"{flag}={_hide('key', value)}" if follows_secret_flag and value else word
        else:
            yield _hide("key", word) if follows_secret_flag else word


def _hide(name: str, value: Any) -> Any:
    """`name` is the value's dotted key."""
    if isinstance(value, Mapping):
        if len(value) <= MOST_ENTRIES:
            return {key: _hide(f"{name}.{key}", item) for key, item in value.items()}
        value = str(value)
    if isinstance(value, list):
        value = str(value) if any(not isinstance(item, int | float) for item in value) else value
    if isinstance(value, bool) or PLACEHOLDER.fullmatch(str(value)):
        return value
    if CREDENTIAL_NAME.search(name) or "://" in str(value):
        return f"<credential {_digest(str(value))}, not stored>"
    return f"<text {_digest(value)}, not stored>" if isinstance(value, str) else value


@functools.lru_cache(4096)
def _digest(text: str) -> str:
    """Slow and short, so that it is of little use for guessing a password."""
    return hashlib.scrypt(text.encode(errors="replace"), salt=b"skerry", n=2**10, r=8, p=1, dklen=4).hex()


def _texts(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Each string inside `value`, with its nearest key."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _texts(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item, name)
