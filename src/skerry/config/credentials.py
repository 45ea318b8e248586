"""Keeps the secrets in a config out of the run's folder and out of error messages.

Any text among a function's arguments may be an API key, whatever its name, so none is stored. A placeholder with a
short digest is stored in its place. By that digest, a resume can still tell whether the value has changed.
"""

import functools
import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

PLACEHOLDER = re.compile(r"<(credential|text) [0-9a-f]{8}, not stored>")
# Tells a credential, which only gives access, from other text, which may change a score. Neither is stored, so a
# wrong guess leaks nothing: it costs a resume a few episodes.
CREDENTIAL_NAME = re.compile(r"key|token(?!s|izer)|secret|passw|auth|credential|cookie|header|url|host|endpoint", re.I)
SECRET_FLAG = re.compile(r"--[\w-]*(key|token|secret|password|headers?)(=|$)", re.I)
MAX_TABLE_ENTRIES = 64  # a larger table gets one placeholder as a whole, since each digest is slow
MIN_SECRET_LENGTH = 8  # shorter text is too likely to occur in an error message by chance


def withhold(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings from `loading.plain`, with a placeholder for each value that may be a secret."""
    return {name: _withhold_setting(name, value) for name, value in settings.items()}


def is_credential(stored: object) -> bool:
    """Whether a stored value is the placeholder of a key or an address, which has no effect on any result."""
    match = PLACEHOLDER.fullmatch(stored) if isinstance(stored, str) else None
    return match is not None and match[1] == "credential"


def scrub(text: str, args: Mapping[str, Any], only_credentials: bool = False) -> str:
    """An error message without the strings in `args`. Libraries often quote the key or the URL that was refused."""
    # The longest first, since one string may contain another.
    for name, value in sorted(_named_strings(args), key=lambda named: len(named[1]), reverse=True):
        if len(value) >= MIN_SECRET_LENGTH and (_gives_access(name, value) or not only_credentials):
            text = text.replace(value, f"<the argument {name}>")
    return text


def _withhold_setting(name: str, value: object) -> object:
    """Look for secrets in the two places that can hold them: the servers' flags, and any agent's arguments."""
    if isinstance(value, list):
        return [_withhold_setting(name, item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if name == "engine" and isinstance(value.get("args"), list):
        return {**value, "args": list(_withhold_flags(value["args"]))}
    if name == "agent":
        value = _withhold_arguments(value)
    # Each source of tasks may have an agent of its own, and an evaluation set may itself be called "agent".
    return withhold(value)


def _withhold_arguments(table: Mapping[str, Any]) -> dict[str, Any]:
    """The table of an agent or of one reward, with placeholders in its arguments and in those of its rewards."""
    stored = dict(table)
    for name in ("args", "ray_options"):
        if name in table:
            stored[name] = _hide(name, table[name])
    rewards = table.get("reward")
    if isinstance(rewards, Mapping):
        stored["reward"] = {
            name: _withhold_arguments(reward) if isinstance(reward, Mapping) else reward  # it may be a bare name
            for name, reward in rewards.items()
        }
    return stored


def _withhold_flags(words: list[str]) -> Iterator[object]:
    """A server's command-line words, with placeholders for the values of flags such as `--api-key`."""
    is_after_secret_flag = False
    for word in words:
        if word.startswith("--"):
            is_after_secret_flag = bool(SECRET_FLAG.match(word))
            flag, _, value = word.partition("=")
            yield f"{flag}={_hide('key', value)}" if is_after_secret_flag and value else word
        else:
            yield _hide("key", word) if is_after_secret_flag else word


def _hide(key: str, value: object) -> object:
    """An argument as it is stored. Numbers stay, unless their dotted `key` is a credential's. All text is replaced."""
    if isinstance(value, Mapping):
        if len(value) <= MAX_TABLE_ENTRIES:
            return {name: _hide(f"{key}.{name}", item) for name, item in value.items()}
        value = str(value)
    if isinstance(value, list) and not all(isinstance(item, int | float) for item in value):
        value = str(value)
    if isinstance(value, bool) or PLACEHOLDER.fullmatch(str(value)):
        return value
    if _gives_access(key, value):
        return f"<credential {_digest(str(value))}, not stored>"
    if isinstance(value, str):
        return f"<text {_digest(value)}, not stored>"
    return value


def _gives_access(name: str, value: object) -> bool:
    """Whether an argument looks like a key or an address."""
    return bool(CREDENTIAL_NAME.search(name)) or "://" in str(value)


@functools.lru_cache(4096)
def _digest(text: str) -> str:
    """A hash that is slow and short on purpose, so that it is of little use for guessing a password."""
    return hashlib.scrypt(text.encode(errors="replace"), salt=b"skerry", n=2**10, r=8, p=1, dklen=4).hex()


def _named_strings(value: object, name: str = "") -> Iterator[tuple[str, str]]:
    """Each string at any depth of `value`, after the key that is nearest to it."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named_strings(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _named_strings(item, name)
