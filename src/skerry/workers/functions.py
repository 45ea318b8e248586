"""Finding the functions that a config names."""

import annotationlib
import asyncio
import contextlib
import functools
import importlib
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from skerry.errors import RunError, UsageError, UserCodeFailed, suggestion
from skerry.workers.bytecode import Import
from skerry.workers.code_digest import Contents
from skerry.workers.pinned import MODULES, one_version
from skerry.workers.user_modules import pin_all_imported, pin_file, pin_import

OUR_FRAMES = ("skerry.", "importlib", "_frozen", "contextlib")


@one_version()
def resolve(name: str | Callable[..., Any], setting: str, built_in: Mapping[str, str]) -> Callable[..., Any]:
    """The function that a setting names or holds. The user's modules that it may import are pinned."""
    if callable(name):
        pin_code_of(name)
        return name
    where, _, attribute = built_in.get(name, name).rpartition(":")
    problem = f'{setting} = "{name}"'
    if not where:
        choices = "".join(f'"{known}", ' for known in built_in)
        raise UsageError(
            f'{problem}: give {choices}"file.py:function" or "module:function".{suggestion(name, built_in)}'
        )
    if where.endswith(".py") and not (Path(where).absolute() in MODULES.files or Path(where).is_file()):
        beside = [file.name for file in Path(where).parent.glob("*.py")]
        raise UsageError(f"{problem}: there is no file {where}.{suggestion(Path(where).name, beside)}")
    try:
        module = _import(where)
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


@one_version()
def pin_code_of(value: object) -> None:
    """Pin the user's modules that an object from Python needs."""
    if not MODULES.is_copy:
        pin_all_imported(Contents(value).pin_modules())


class Signature:
    """Fills a function's parameters by name. `args` are fixed ones, and `skip` leaves out a method's `self`."""

    def __init__(self, function: Callable[..., Any], label: str, args: Mapping[str, Any], skip: int = 0) -> None:
        try:
            # An annotation may name what is imported only for a type checker.
            signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
            parameters = list(signature.parameters.values())[skip:]
        except ValueError:
            raise UsageError(f"{label} has no signature to fill by name. Wrap it in a function.") from None
        if positional := [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY and p.default is p.empty]:
            raise UsageError(f'{label} takes "{positional[0]}" by position, but arguments go by name.')
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.label = label  # for messages
        self.names = {p.name for p in named}
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.args = {key: value for key, value in args.items() if self.takes(key)}
        self.required = {p.name for p in named if p.default is p.empty} - self.args.keys()

    def takes(self, name: str) -> bool:
        return self._takes_all or name in self.names

    def select(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the arguments that the function takes."""
        return {key: value for key, value in given.items() if self.takes(key)}

    def fill(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments for a call: the selected ones, and the fixed ones."""
        return self.select(given) | self.args


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


@contextlib.contextmanager
def user_errors() -> Iterator[None]:
    """What the user's code raises goes on as its traceback, which can cross to another process."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UserCodeFailed(user_traceback(error)) from None


def user_traceback(error: BaseException) -> str:
    """The traceback without the frames of Skerry and importlib that lead to the user's code."""
    frame = error.__traceback__
    while frame and frame.tb_frame.f_globals.get("__name__", "").startswith(OUR_FRAMES):
        frame = frame.tb_next
    return "".join(traceback.format_exception(type(error), error, frame)).rstrip()


def reraise_if_stopping(error: BaseException) -> None:
    """Raise `error` if it ends the run or this task. A CancelledError that user code raises by itself does neither."""
    task = asyncio.current_task()
    if isinstance(error, RunError) or (isinstance(error, asyncio.CancelledError) and task and task.cancelling()):
        raise error


def _import(where: str) -> ModuleType:
    """Import a file or a module."""
    name = pin_file(Path(where).absolute()) if where.endswith(".py") else where
    if MODULES.is_copy:
        return importlib.import_module(name)
    pinned = [name] if name in MODULES.sources else pin_import(Import(name))
    pin_all_imported(pinned)
    module = importlib.import_module(name)
    pin_all_imported(pinned)  # again, since it may have added to sys.path
    return module
