"""Finding the functions that a config names."""

import asyncio
import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from skerry.errors import RunError, UsageError, suggestion


def resolve(name: str | Callable[..., Any], setting: str, built_in: Mapping[str, str]) -> Callable[..., Any]:
    if callable(name):
        return name
    where, _, attribute = built_in.get(name, name).rpartition(":")
    problem = f'{setting} = "{name}"'
    if not where:
        choices = ", ".join(f'"{known}"' for known in built_in)
        raise UsageError(
            f'{problem}: give {choices}, "file.py:function" or "module:function".{suggestion(name, built_in)}'
        )
    if where.endswith(".py") and not Path(where).is_file():
        beside = [file.name for file in Path(where).parent.glob("*.py")]
        raise UsageError(f"{problem}: there is no file {where}.{suggestion(Path(where).name, beside)}")
    try:
        module = _import_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise UsageError(f"{problem}: importing {where} failed.\n{user_traceback(error)}") from None
    try:
        function: Any = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        functions = [known for known, value in vars(module).items() if callable(value)]
        raise UsageError(
            f'{problem}: {where} has no function "{attribute}".{suggestion(attribute, functions)}'
        ) from None
    if not callable(function):
        raise UsageError(f"{problem}: it is a {type(function).__name__}, not a function.")
    return function


def user_traceback(error: BaseException) -> str:
    """The traceback without the frames of Skerry and importlib that lead to the user's code."""
    frame = error.__traceback__
    while frame and frame.tb_frame.f_globals.get("__name__", "").startswith(("skerry.", "importlib", "_frozen")):
        frame = frame.tb_next
    return "".join(traceback.format_exception(type(error), error, frame)).rstrip()


def reraise_if_stopping(error: BaseException) -> None:
    """Users' code may raise CancelledError by itself. That is its own failure, and no request to stop."""
    task = asyncio.current_task()
    if isinstance(error, RunError) or (isinstance(error, asyncio.CancelledError) and task and task.cancelling()):
        raise error


def _import_file(path: Path) -> ModuleType:
    return _import_version(path, path.read_bytes())


@functools.cache
def _import_version(path: Path, source: bytes) -> ModuleType:
    """Once for each content, so that a notebook's next run sees an edit."""
    # Last on the path and under a name of its own, or a file called math.py would hide a library.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = ModuleType(f"skerry_user_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(source, path, "exec"), vars(module))
    return module
