"""Reads a `Config` from a TOML file and flags, and turns one back into plain values."""

import json
import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from skerry.config import mistakes, overrides
from skerry.config.root import Config
from skerry.errors import UsageError

Settings = Config | Mapping[str, Any] | str | os.PathLike[str]  # as users give them: also a dict, or a file's path

RUN_LENGTH_KEYS = ("steps", "epochs")


def load(settings: Settings, flags: Mapping[str, str] = {}) -> Config:
    """Validate the settings, or raise a `UsageError` that explains the first mistake.

    `flags` maps dotted keys to text, as on the command line. They override `settings`.
    """
    if isinstance(settings, Config):
        return settings
    if isinstance(settings, Mapping):
        tree = dict(settings)
        folder = Path()
        origin = "config"
    else:
        tree = _read_toml(Path(settings))
        folder = Path(settings).parent
        origin = os.fspath(settings)

    # A run's length is one choice, so a flag for it replaces the file's length in either unit.
    if any(key in flags for key in RUN_LENGTH_KEYS):
        tree = {key: value for key, value in tree.items() if key not in RUN_LENGTH_KEYS}
    known = dict(fields())
    for key, text in flags.items():
        value = overrides.parse_value(key, text, known.get(key))
        tree = overrides.with_value(tree, key.split("."), value)

    try:
        return Config.model_validate(tree, context={"folder": folder})
    except ValidationError as invalid:
        key, explanation = mistakes.explain(invalid, list(known))
        place = f"--{key}" if key in flags else origin
        raise UsageError(f"{place}: {explanation}") from None


def plain(config: Config, given_only: bool = False) -> dict[str, Any]:
    """The settings as values that TOML can hold. A function or object from Python is replaced by its name.

    With `given_only`, the settings that the user did not give are left out.
    """

    def convert(value: object) -> Any:
        if isinstance(value, BaseModel):
            value = {key: item for key, item in value if not given_only or key in value.model_fields_set}
        if isinstance(value, dict):
            return {str(key): convert(item) for key, item in value.items() if item is not None}
        if isinstance(value, list | tuple):
            return [convert(item) for item in value]
        if isinstance(value, str):
            return str(value)  # no longer a `ShellText`
        if isinstance(value, int | float):
            return value
        named = value if hasattr(value, "__qualname__") else type(value)
        return f"{named.__module__}:{named.__qualname__}"

    return convert(config)


def fields(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting's dotted key, with pydantic's description of it."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from fields(type(field.default), f"{name}.")
        else:
            yield prefix + name, field


def described() -> Iterator[tuple[str, str, str]]:
    """Every setting's dotted key, default (empty if it has none) and meaning, as text for users."""
    for key, field in fields():
        has_default = not field.is_required() and field.default not in (None, [], {})
        default = json.dumps(field.default) if has_default else ""
        meaning = " ".join((field.description or "").split())
        yield key, default, meaning


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: not valid TOML: {error}.") from None
