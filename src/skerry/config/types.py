"""What the config's sections and fields are made of: strictness, and paths relative to the file."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationInfo

FILE_NAME = re.compile(r"\.(jsonl|ndjson|json|csv|tsv|parquet|txt|xlsx?|jinja)$", re.IGNORECASE)


class ShellText(str):
    """A string from the command line. As a path, it is relative to the shell and not to the config file."""


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


def as_list(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


def _anchor(value: str, info: ValidationInfo) -> Path:
    base = Path() if isinstance(value, ShellText) or not info.context else info.context["folder"]
    return Path(os.path.abspath(base / os.path.expanduser(value)))


def _location(value: Any, info: ValidationInfo) -> Any:
    """An absolute path, unless it may be a hub id."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str):
        return value
    if not value:
        raise ValueError("it is empty")
    path = _anchor(value, info)
    is_hub_id = value.count("/") <= 1 and value[0] not in "./~" and not FILE_NAME.search(value)
    return value if is_hub_id and not os.path.exists(path) else str(path)


def _output(value: Any, info: ValidationInfo) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return str(_anchor(value, info)) if isinstance(value, str) else value


def _function(value: Any, info: ValidationInfo) -> Any:
    if callable(value):
        return value
    if not isinstance(value, str):
        raise ValueError('it should be a name, such as "math" or "rewards.py:score"')
    file, _, name = value.rpartition(":")
    return f"{_anchor(type(value)(file), info)}:{name}" if file.endswith(".py") else str(value)


Device = Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
Address = Annotated[str, Field(pattern=r"^.+:\d+$")]
Url = Annotated[str, Field(pattern=r"^https?://[^@\s]+$")]  # with no password, which would be stored
Location = Annotated[str, BeforeValidator(_location)]
Output = Annotated[str, BeforeValidator(_output)]
Function = Annotated[str | Callable[..., Any], PlainValidator(_function)]
