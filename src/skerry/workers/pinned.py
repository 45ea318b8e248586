"""The user's modules as they were when a run started, and the import hook that loads them from memory.

An edit in mid-run therefore reaches no process of that run. A module keeps its real `__file__`.
"""

import builtins
import contextlib
import importlib.util
import itertools
import linecache
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any


@dataclass
class Source:
    """One module's text. A package's `path` is its `__init__.py`, even if it has none."""

    path: Path
    text: bytes
    package_folders: list[str] | None
    # For an import whose usual name is taken by another module: the name that stands in for it.
    aliases: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def read(path: Path) -> bytes:
        return path.read_bytes() if path.is_file() else b""

    def has_changed(self) -> bool:
        return not self.path.parent.is_dir() or self.read(self.path) != self.text


class PinnedModules:
    """An import hook with its sources, by module name. Each process has one: `MODULES`."""

    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}
        self.files: dict[Path, str] = {}  # the module of each file that a setting names
        self.folders: list[str] = []  # of those files
        self._added: set[str] = set()  # to sys.path
        self._first_path: set[str] = set()
        self._holders = 0
        self._lock = threading.Lock()  # a program may train on several threads
        self.is_copy = False  # whether another process has chosen the sources

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (source := self.sources.get(name)) is None:
            return None
        # Code that runs what the model wrote may import it from a new folder, or reload it.
        if path is None and self._is_in_new_folder(name, source):
            return None
        if target is not None:
            source = replace(source, text=Source.read(source.path))
        return importlib.util.spec_from_file_location(
            name, source.path, loader=_Loader(name, source), submodule_search_locations=source.package_folders
        )

    def hold(self) -> None:
        """Install the hook, unless another holder has. The first one drops sources that are out of date."""
        with self._lock:
            self._holders += 1
            if self._holders == 1:
                if not self.is_copy and self._has_changed():
                    self._forget()
                importlib.invalidate_caches()
                self._first_path = set(sys.path)
                sys.meta_path.insert(0, self)
                sys.path.append(_courier(self))

    def release(self) -> None:
        """After the last holder, imports in the user's program read the disk again."""
        with self._lock:
            self._holders -= 1
            if not self._holders:
                sys.meta_path.remove(self)
                sys.path[:] = [entry for entry in sys.path if not isinstance(entry, _Courier)]
                for source in self.sources.values():
                    linecache.cache.pop(str(source.path), None)

    def add_folder(self, folder: str) -> None:
        """Put a folder on `sys.path`: last, or a file called math.py would hide a library."""
        if folder not in sys.path:
            sys.path.append(folder)
            self._added.add(folder)
        if folder not in self.folders:
            self.folders.append(folder)

    def _has_changed(self) -> bool:
        """Whether a file was edited, moved or deleted since it was read."""
        return any(source.has_changed() for source in self.sources.values()) or not all(map(Path.is_file, self.files))

    def _forget(self) -> None:
        for name in self.sources:
            if is_pinned(sys.modules.get(name)):
                del sys.modules[name]
        sys.path[:] = [entry for entry in sys.path if entry not in self._added]
        self._added.clear()
        self.sources.clear()
        self.files.clear()
        self.folders.clear()

    def _is_in_new_folder(self, name: str, source: Source) -> bool:
        """Whether another module of this name is in a folder that has since been put first on `sys.path`."""
        new_folders = itertools.takewhile(lambda entry: entry not in self._first_path, sys.path)
        spec = PathFinder.find_spec(name, list(new_folders))
        return spec is not None and spec.origin is not None and Path(spec.origin).resolve() != source.path.resolve()

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling installs the same sources in the other process."""
        return _install, (self.sources, self.files, self.folders)


MODULES = PinnedModules()


@contextlib.contextmanager
def one_version() -> Iterator[None]:
    """Within this, each of the user's files is read once. The outermost entry takes up edits, as a notebook needs."""
    MODULES.hold()
    try:
        yield
    finally:
        MODULES.release()


def is_pinned(module: ModuleType | None) -> bool:
    return isinstance(getattr(module, "__loader__", None), _Loader)


def _install(sources: dict[str, Source], files: dict[Path, str], folders: list[str]) -> PinnedModules:
    MODULES.sources |= sources
    MODULES.files |= files
    MODULES.is_copy = True
    for folder in folders:
        MODULES.add_folder(folder)
    MODULES.hold()  # for the life of the process
    return MODULES


class _Courier(str):
    """An entry of `sys.path` that holds no modules, but takes the pinned ones along when it is pickled.

    That is how they reach a child that multiprocessing spawns, which is sent `sys.path` before anything else.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _courier, (MODULES,)


def _courier(_: PinnedModules) -> _Courier:
    return _Courier(__file__)


class _Loader(SourceFileLoader):
    def __init__(self, name: str, source: Source) -> None:
        super().__init__(name, str(source.path))
        self._source = source

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(self._source.text)

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source.text, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        # For tracebacks and `inspect`. An entry without a time is never read again from the disk.
        lines = [line + "\n" for line in self.get_source(self.name).split("\n")]
        linecache.cache[self.path] = (len(self._source.text), None, lines, self.path)
        if self._source.aliases:
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        super().exec_module(module)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or top not in self._source.aliases:
            return builtins.__import__(name, globals, locals, fromlist, level)
        alias = self._source.aliases[top]
        module = builtins.__import__(alias + name.removeprefix(top), globals, locals, fromlist)
        return module if fromlist else sys.modules[alias]
