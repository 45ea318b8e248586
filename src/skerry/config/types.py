"""The base class of the config's sections, and the types that several of their settings share."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationInfo

FILE_SUFFIX = re.compile(r"\.(jsonl|ndjson|json|csv|tsv|parquet|txt|xlsx?|jinja)$", re.IGNORECASE)


class Section(BaseModel):
    """A table of the config file. It refuses unknown keys and values of the wrong type, and cannot be changed."""

    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    def differs_from_default(self, name: str) -> bool:
        """Whether the setting `name` has another value than its default."""
        return bool(getattr(self, name) != type(self).model_fields[name].default)


class ShellText(str):
    """A string from the command line. As a path, it is relative to the shell's folder and not to the config file."""


def as_list(value: object) -> list[object]:
    """A validator that lets the user give a single value where a list is expected."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _absolute(path: str, info: ValidationInfo) -> str:
    """`path` resolved against the config file's folder, or against the working folder if it came from no file."""
    base = info.context["folder"] if info.context and not isinstance(path, ShellText) else Path()
    return os.path.abspath(base / os.path.expanduser(path))


def _resolve_location(value: object, info: ValidationInfo) -> object:
    """Make a path absolute. A name that may be a hub id, and is not on disk, stays as it is."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        return value  # pydantic reports the wrong type
    if not value:
        raise ValueError("it is empty")
    path = _absolute(value, info)
    looks_like_hub_id = value.count("/") <= 1 and value[0] not in "./~" and not FILE_SUFFIX.search(value)
    return value if looks_like_hub_id and not os.path.exists(path) else path


def _resolve_local_path(value: object, info: ValidationInfo) -> object:
    """Make a path absolute, whether or not it exists."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    return _absolute(value, info) if isinstance(value, str) else value


def _resolve_function(value: object, info: ValidationInfo) -> object:
    """Make the file in "file.py:function" absolute. Other names and Python's own functions stay as they are."""
    if callable(value):
        return value
    if not isinstance(value, str):
        raise ValueError('it should be a name, such as "math" or "rewards.py:score"')
    file, _, name = value.rpartition(":")
    if not file.endswith(".py"):
        return str(value)
    if isinstance(value, ShellText):
        file = ShellText(file)
    return f"{_absolute(file, info)}:{name}"


Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
Address = Annotated[str, Field(pattern=r"^.+:\d+$")]  # host:port
Url = Annotated[str, Field(pattern=r"^https?://[^@\s]+$")]  # with no password, since the run's folder stores it
Location = Annotated[str, BeforeValidator(_resolve_location)]  # a path or a hub id
LocalPath = Annotated[str, BeforeValidator(_resolve_local_path)]
Function = Annotated[str | Callable[..., Any], PlainValidator(_resolve_function)]

ZeroToOne = Annotated[float, Field(ge=0, le=1)]
ZeroToBelowOne = Annotated[float, Field(ge=0, lt=1)]
