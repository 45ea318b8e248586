"""Reads a `Config` from a TOML file and flags, explains what is wrong with it, and writes it back."""

import json
import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from skerry.config.agent import AgentConfig
from skerry.config.data import Source
from skerry.config.root import Config
from skerry.config.types import ShellText
from skerry.errors import UsageError, nearest

Settings = Config | Mapping[str, Any] | str | os.PathLike[str]


def load(settings: Settings, flags: Mapping[str, str] = {}) -> Config:
    """`flags` maps dotted keys to text, as on the command line."""
    if isinstance(settings, Config):
        return settings
    if isinstance(settings, Mapping):
        tree, folder, origin = dict(settings), Path(), "config"
    else:
        tree, folder, origin = _read(Path(settings)), Path(settings).parent, os.fspath(settings)
    # A run's length is one choice, so a flag for it replaces the file's, in either unit.
    if flags.keys() & {"steps", "epochs"}:
        tree = {key: value for key, value in tree.items() if key not in ("steps", "epochs")}
    for key, text in flags.items():
        tree = _with(tree, key.split("."), _flag_value(key, text))
    try:
        return Config.model_validate(tree, context={"folder": folder})
    except ValidationError as invalid:
        # A misspelt key also makes a missing one, and the misspelling is the cause.
        error = min(invalid.errors(), key=lambda error: error["type"] != "extra_forbidden")
        key = ".".join(part for part in error["loc"] if isinstance(part, str))
        raise UsageError(f"{f'--{key}' if key in flags else origin}: {_explain(key, error)}") from None


def plain(config: Config, given_only: bool = False) -> dict[str, Any]:
    """The settings as TOML can hold them: a function from Python is given by its name.

    With `given_only`, defaults are left out.
    """

    def convert(value: Any) -> Any:
        if given_only and isinstance(value, BaseModel):
            value = {key: item for key, item in value if key in value.model_fields_set}
        if isinstance(value, BaseModel | dict):
            return {str(key): convert(item) for key, item in dict(value).items() if item is not None}
        if isinstance(value, list | tuple):
            return [convert(item) for item in value]
        if isinstance(value, str | int | float):
            return str(value) if isinstance(value, str) else value
        named = value if hasattr(value, "__qualname__") else type(value)
        return f"{named.__module__}:{named.__qualname__}"

    return convert(config)


def fields(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting by its dotted key."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from fields(type(field.default), f"{name}.")
        else:
            yield prefix + name, field


def described() -> Iterator[tuple[str, str, str]]:
    """Each setting's key, default (empty if it has none) and meaning."""
    for key, field in fields():
        has_default = not field.is_required() and field.default not in (None, [], {})
        yield key, json.dumps(field.default) if has_default else "", " ".join((field.description or "").split())


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: not valid TOML: {error}.") from None


def _flag_value(key: str, text: str) -> Any:
    """A TOML value if it reads as one and the setting is not text; else the text itself."""
    field = dict(fields()).get(key)
    wants_text = field is not None and _is_text(field.annotation)
    if wants_text or (key == "rollout.stop" and not text.startswith("[")):
        return ShellText(text)
    try:
        return _from_shell(tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"])
    except tomllib.TOMLDecodeError:
        return float(f"0{text}") if text[:1] == "." and text[1:].isdecimal() else ShellText(text)


def _is_text(annotation: Any) -> bool:
    if get_origin(annotation) in (list, dict):
        return False
    members = get_args(annotation)[:1] if get_origin(annotation) is Annotated else get_args(annotation)
    return annotation is str or any(map(_is_text, members))


def _from_shell(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _from_shell(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_from_shell(item) for item in value]
    return ShellText(value) if isinstance(value, str) else value


def _with(tree: Any, keys: list[str], value: Any) -> Any:
    """`tree` with one value replaced. A path or a function that is given more keys becomes its table."""
    if not keys:
        return value
    if isinstance(tree, list) and len(tree) == 1:
        tree = tree[0]
    if isinstance(tree, str):
        is_function = ":" in tree or (tree.isidentifier() and keys[0] in ("weight", "args"))
        tree = {"fn" if is_function else "path": tree}
    elif not isinstance(tree, dict):
        raise UsageError(f'A flag sets "{keys[0]}" inside a setting that is not a table. Give the whole setting.')
    return tree | {keys[0]: _with(tree.get(keys[0], {}), keys[1:], value)}


def _explain(key: str, error: Any) -> str:
    if error["type"] == "extra_forbidden":
        match = _nearest_key(key)
        return f'no setting "{key}". ' + (f'Did you mean "{match}"?' if match else "`skerry train --help` lists them.")
    if error["type"] == "missing":
        return f'"{key}" is required.'
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if error["type"] == "model_type":
        message = "it should be a table"
    message += "" if message.endswith("?") else "."
    if isinstance(error["input"], dict):
        return f"{key}: {message}" if key and key not in message else message
    return f"{key} = {error['input']!r}: {message}"


def _nearest_key(key: str) -> str | None:
    """The nearest key in the same table; or else one of that name, or near it, in another."""
    *parents, name = key.split(".")
    known = [known for known, _ in fields()]
    if len(parents) >= 2:
        siblings = (
            ["fn", "weight", "args"] if parents[0] == "agent" else [*Source.model_fields, *AgentConfig.model_fields]
        )
    else:
        siblings = list(Config.model_fields[parents[0]].default.__dict__ if parents else Config.model_fields)
    by_name = {known.rpartition(".")[2]: known for known in reversed(known)}
    by_name |= {"learning_rate": "optimizer.lr", "num_generations": "rollout.group_size"}
    if name not in by_name and (match := nearest(name, siblings)):
        return ".".join([*parents, match])
    return by_name.get(nearest(name, by_name) or "")
