"""A digest of the user's code, by which a resumed run knows that a reward or an agent was edited."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from skerry.workers import bytecode
from skerry.workers.bytecode import Import
from skerry.workers.pinned import MODULES, one_version
from skerry.workers.user_modules import pin_all_imported, pin_file, pin_import


def code_digest(functions: Iterable[str | Callable[..., Any]]) -> str:
    """A digest of these functions' code and of the user's modules that they import. No path is a part of it."""
    parts: list[str] = []
    modules: list[str] = []
    with one_version():
        for function in functions:
            if isinstance(function, str):
                where, _, attribute = function.rpartition(":")
                if where.endswith(".py"):
                    modules.append(pin_file(Path(where).absolute()))
                    where = Path(where).name
                elif where:
                    modules += pin_import(Import(where))
                parts.append(f"{where}:{attribute}")
            else:
                contents = Contents(function)
                modules += contents.pin_modules()
                parts += [getattr(function, "__qualname__", ""), *sorted(contents.fingerprints)]
        texts = {MODULES.sources[name].text for name in pin_all_imported(modules)}
    parts += sorted(hashlib.sha256(text).hexdigest() for text in texts)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class Contents(cloudpickle.Pickler):
    """The code and the imports that an object from Python brings along, seen by pickling it as for a worker."""

    def __init__(self, value: object) -> None:
        self.fingerprints: set[str] = set()
        self._imports: set[Import] = set()
        # With `debug` it need not be picklable, and without, the workers say so.
        with open(os.devnull, "wb") as nowhere, contextlib.suppress(Exception):
            super().__init__(nowhere)
            self.dump(value)

    def pin_modules(self) -> list[str]:
        """Pin the user's modules among its imports, and return their names."""
        return sorted(name for wanted in self._imports for name in pin_import(wanted))

    def persistent_id(self, value: object) -> None:
        """The pickler calls this with every object that it meets."""
        if isinstance(value, ModuleType):
            self._imports.add(Import(value.__name__))
        elif isinstance(value, FunctionType | type) and value.__module__:
            self._imports.add(Import(value.__module__))
        elif isinstance(value, CodeType):
            self.fingerprints.add(bytecode.fingerprint(value))
            self._imports.update(wanted for wanted in bytecode.outline(value).imports if not wanted.level)
        if isinstance(value, FunctionType) and (value.__module__ == "__main__" or "<" in value.__qualname__):
            self.fingerprints.add(bytecode.fingerprint(value.__code__))
            self.fingerprints.add(repr([pair for pair in _values_used(value) if _is_constant(pair[1])]))


def _values_used(function: FunctionType) -> Iterator[tuple[object, object]]:
    """A function's defaults, and what it reads from outside itself, each with its name or place."""
    yield from enumerate(function.__defaults__ or ())
    yield from (function.__kwdefaults__ or {}).items()
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not assigned yet
            yield name, cell.cell_contents
    for block in bytecode.blocks(function.__code__):
        yield from ((name, function.__globals__[name]) for name in block.co_names if name in function.__globals__)


def _is_constant(value: object) -> bool:
    """Whether it is a plain value. A list or a dict may be state, and a path changes when the project moves."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float) or (isinstance(value, str) and not os.path.isabs(value))
