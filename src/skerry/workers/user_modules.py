"""Finds the user's own modules, names them, and pins each with all that it may import.

A file gets the name that Python would give it. Only if another module has that name does it get an alias.
"""

import collections
import importlib.util
import itertools
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from skerry.workers.bytecode import Import, Outline, outline_of_source
from skerry.workers.pinned import MODULES, Source, is_pinned

LIBRARY_FOLDERS = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])
# A checkout of a large library looks like the user's own code. The nearest modules are pinned first.
MOST_BYTES = 4 * 2**20


def pin_file(path: Path) -> str:
    """Pin a file that a setting names, and return its module's name."""
    if path not in MODULES.files:
        levels = max((each.level for each in outline_of_source(Source.read(path)).imports), default=0)
        MODULES.files[path] = _pin_path(path, levels, is_fresh=True)
        MODULES.add_folder(str(_root(MODULES.files[path])))
        MODULES.add_folder(str(path.parent))
    return MODULES.files[path]


def pin_import(wanted: Import, importer: Source | None = None) -> list[str]:
    """Pin the user's modules that an absolute import would load, and return their names."""
    top, *inner = wanted.module.split(".")
    name = (importer and _pin_neighbour(top, importer)) or _pin_top(top)
    if importer and name and name != top:
        importer.aliases[top] = name
    return _pin_inside(name, inner, wanted.names) if name else []


def pin_all_imported(names: Iterable[str]) -> list[str]:
    """Pin what these modules import, at the top or in a function, and so on. Returns them all."""
    found: dict[str, Source] = {}
    waiting = collections.deque(names)
    size = 0
    while waiting and size < MOST_BYTES:
        if (name := waiting.popleft()) not in found:
            source = found[name] = MODULES.sources[name]
            size += len(source.text)
            waiting.extend(_pin_imports_of(name, source))
    return list(found)


def _pin_imports_of(name: str, source: Source) -> Iterator[str]:
    parent = name.rpartition(".")[0]
    if parent:
        yield parent
    package = name if source.package_folders else parent
    if _is_library(source.path) and name not in MODULES.files.values():
        return
    outline = outline_of_source(source.text)
    for wanted in outline.imports:
        if not wanted.level:
            yield from pin_import(wanted, source)
        elif package:
            base = package.rsplit(".", wanted.level - 1)[0]
            yield from _pin_inside(base, wanted.module.split(".") if wanted.module else [], wanted.names)
    if outline.computes_imports:
        for module in _modules_in(source.path.parent):
            yield from pin_import(Import(module), source)
            if package:
                yield from _pin_inside(package, module.split("."), ())


def _modules_in(folder: Path) -> list[str]:
    """The modules in a folder and one folder below it: what a computed import most likely names."""
    files = sorted([*folder.glob("*.py"), *folder.glob("*/*.py")])
    modules = (file.relative_to(folder).with_suffix("").parts for file in files if file.stem != "__init__")
    return [".".join(parts) for parts in modules if not any("." in part for part in parts)]


def _pin_inside(package: str, inner: list[str], names: Iterable[str]) -> list[str]:
    """Pin `package.inner`, and those of `names` that are its submodules."""
    for part in inner:
        if not (child := _pin_child(package, part)):
            return [package]
        package = child
    if "*" in names:
        folders = MODULES.sources[package].package_folders or ()
        names = [module for folder in folders for module in _modules_in(Path(folder)) if "." not in module]
    return [package, *filter(None, (_pin_child(package, name) for name in names))]


def _pin_child(package: str, child: str) -> str | None:
    if (name := f"{package}.{child}") in MODULES.sources:
        return name
    return _pin_spec(name, PathFinder.find_spec(child, MODULES.sources[package].package_folders or []))


def _pin_top(name: str) -> str | None:
    if name in MODULES.sources:
        return name
    # `python -m skerry` has the working folder on its path, and the `skerry` command must find the same.
    return _pin_spec(name, _find(name) or PathFinder.find_spec(name, [os.getcwd()]))


def _pin_neighbour(name: str, importer: Source) -> str | None:
    """Pin the module of this name that lies beside the importer or its package, if it is the one that is meant."""
    packages = list(itertools.takewhile(_is_package, importer.path.parents))
    root = packages[-1].parent if packages else importer.path.parent
    usual = _path_of(_find(name))
    is_library = name in sys.stdlib_module_names or (usual is not None and _is_library(usual))
    folders = [str(root)]
    # A script's neighbours come before all else. In a package they are only the last resort.
    if not is_library and (usual is None or any(map(usual.is_relative_to, MODULES.folders))):
        folders.append(str(importer.path.parent))
    path = _path_of(PathFinder.find_spec(name, folders))
    if path is None or _is_library(path) or (is_library and not _hides_library(name, path, importer)):
        return None
    if usual and usual.is_file() and not path.is_file():  # a plain folder hides no module
        return None
    return _pin_path(path)


def _hides_library(name: str, path: Path, importer: Source) -> bool:
    """Whether an import means the user's file and not the library of that name: it has all that is asked of it."""
    if path == importer.path or not path.is_file():
        return False
    if path.name == "__init__.py":
        return name not in sys.stdlib_module_names or importer.path.is_relative_to(path.parent)
    asked = _asked_of(name, outline_of_source(importer.text))
    return bool(asked) and asked <= outline_of_source(Source.read(path)).defines | {"*"}


def _asked_of(module: str, outline: Outline) -> set[str]:
    imported = (each.names for each in outline.imports if each.module == module and not each.level)
    return outline.attributes.get(module, set()).union(*imported)


def _pin_path(path: Path, levels: int = 0, is_fresh: bool = False) -> str:
    """Pin a file with its packages, and return its name.

    `levels` folders above it count as packages even without `__init__.py`.
    With `is_fresh`, a copy that the user's program imported, perhaps before an edit, is not used.
    """
    place = path.parent if path.name == "__init__.py" else path.with_suffix("")
    for name, source in MODULES.sources.items():
        if source.path == path and not (is_fresh and _is_imported_by_user(name)):
            return name
    stem = place.name.replace(".", "_")
    if levels > 0 or _is_package(place.parent):
        package = _pin_path(place.parent / "__init__.py", levels - 1)
        usual = f"{package}.{stem}"
        is_free = stem == place.name or not _pin_child(package, stem)
        alias = f"{package}.skerry_user_{stem}"
    else:
        usual = stem
        is_free = stem not in sys.stdlib_module_names and (_find(stem) is None or _path_of(_find(stem)) == path)
        alias = "skerry_user_" + re.sub(r"\W", "_", stem)
    is_stale = is_fresh and _is_imported_by_user(usual)
    choices = itertools.chain(
        [usual] if is_free and not is_stale and stem != "__main__" else [],
        [alias],
        (f"{alias}_{number}" for number in itertools.count(2)),
    )
    name = next(choice for choice in choices if choice not in MODULES.sources)
    MODULES.sources[name] = Source(path, Source.read(path), [str(place)] if path.name == "__init__.py" else None)
    return name


def _pin_spec(name: str, spec: ModuleSpec | None) -> str | None:
    path = _path_of(spec)
    if spec is None or path is None or _is_library(path):
        return None
    folders = spec.submodule_search_locations
    MODULES.sources[name] = Source(path, Source.read(path), list(folders) if folders else None)
    return name


def _find(name: str) -> ModuleSpec | None:
    try:
        return None if name == "__main__" else importlib.util.find_spec(name)
    except ImportError, ValueError:  # a module that was made by hand has no spec
        return None


def _path_of(spec: ModuleSpec | None) -> Path | None:
    """A module's source file, if it is written in Python."""
    if spec and spec.origin is None and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations)), "__init__.py").absolute()
    return Path(spec.origin).absolute() if spec and spec.origin and spec.origin.endswith(".py") else None


def _root(name: str) -> Path:
    """The folder that holds a module's outermost package."""
    source = MODULES.sources[name.partition(".")[0]]
    return source.path.parents[1 if source.package_folders else 0]


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file() and folder != folder.parent


def _is_imported_by_user(name: str) -> bool:
    return name in sys.modules and not is_pinned(sys.modules[name])


def _is_library(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & {*path.parts}) or any(map(path.is_relative_to, LIBRARY_FOLDERS))
