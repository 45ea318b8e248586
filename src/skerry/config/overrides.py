"""Applies a command-line flag, such as `--rollout.group_size 16`, to the settings of a file."""

import tomllib
from typing import Annotated, Any, get_args, get_origin

from pydantic.fields import FieldInfo

from skerry.config.types import ShellText
from skerry.errors import UsageError


def parse_value(key: str, text: str, field: FieldInfo | None) -> object:
    """A flag's value. Its text is read as TOML, unless it is no valid TOML or the setting is itself text.

    `field` describes the setting, if `key` names one.
    """
    is_text_setting = field is not None and _accepts_text(field.annotation)
    is_one_stop_string = key == "rollout.stop" and not text.startswith("[")
    if is_text_setting or is_one_stop_string:
        return ShellText(text)
    if text in ("True", "False"):
        return text == "True"
    if text.startswith(".") and text[1:].isdecimal():  # TOML would want a 0 before the point
        return float(text)
    try:
        return _mark_as_shell_text(tomllib.loads(f"value = {text}")["value"])
    except tomllib.TOMLDecodeError:
        return ShellText(text)


def with_value(tree: object, keys: list[str], value: object) -> Any:
    """A copy of the nested tables `tree`, with `value` at the path `keys`.

    A file may give a source as a bare path, or a reward as a bare function. A flag that sets a key inside one of those
    expands it to its table.
    """
    if not keys:
        return value
    key, *inner_keys = keys
    if isinstance(tree, list) and len(tree) == 1:
        tree = tree[0]
    if isinstance(tree, str):
        is_function = ":" in tree or (tree.isidentifier() and key in ("weight", "args"))
        tree = {"fn": tree} if is_function else {"path": tree}
    if not isinstance(tree, dict):
        raise UsageError(f'A flag sets "{key}" inside a setting that is not a table. Give the whole setting.')
    return tree | {key: with_value(tree.get(key, {}), inner_keys, value)}


def _accepts_text(annotation: object) -> bool:
    """Whether a setting of this type can be a single string."""
    if annotation is str:
        return True
    origin = get_origin(annotation)
    if origin in (list, dict):
        return False
    if origin is Annotated:
        return _accepts_text(get_args(annotation)[0])
    return any(_accepts_text(member) for member in get_args(annotation))


def _mark_as_shell_text(value: object) -> object:
    """`value` with each string in it as a `ShellText`."""
    if isinstance(value, dict):
        return {key: _mark_as_shell_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_mark_as_shell_text(item) for item in value]
    return ShellText(value) if isinstance(value, str) else value
