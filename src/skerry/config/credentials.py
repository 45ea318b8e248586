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
    return {name: _withhold(name, value) for name, value in settings.items()}


def is_credential(stored: Any) -> bool:
    """Whether a stored value stands for a key or an address, which has no bearing on any result."""
    return isinstance(stored, str) and stored.startswith("<credential ") and bool(PLACEHOLDER.fullmatch(stored))


def scrub(text: str, args: Mapping[str, Any], only_credentials: bool = False) -> str:
    """An error's text without the values of `args`. Libraries often quote the key or the URL that was refused."""
    for name, value in sorted(_texts(args), key=lambda found: -len(found[1])):
        if len(value) >= SHORTEST_SECRET and (_gives_access(name, value) or not only_credentials):
            text = text.replace(value, f"<the argument {name}>")
    return text


def _withhold(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_withhold(name, item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if name == "engine" and isinstance(value.get("args"), list):
        return {**value, "args": list(_withhold_flags(value["args"]))}
    # Each source of tasks may have an agent of its own, and a set may be called "agent" too.
    return withhold(_withhold_agent(value) if name == "agent" else value)


def _withhold_agent(agent: Any) -> Any:
    if not isinstance(agent, Mapping):  # a reward that is only a name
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
    if _gives_access(name, value):
        return f"<credential {_digest(str(value))}, not stored>"
    return f"<text {_digest(value)}, not stored>" if isinstance(value, str) else value


def _gives_access(name: str, value: Any) -> bool:
    return bool(CREDENTIAL_NAME.search(name)) or "://" in str(value)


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
