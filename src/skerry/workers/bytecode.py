"""What compiled code imports and defines, read without running it."""

import dis
import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

COMPUTED_IMPORTS = {"import_module", "__import__"}


@dataclass(frozen=True)
class Import:
    """`from module import names`, after `level` dots. A plain `import module` has no names."""

    module: str
    names: tuple[str, ...] = ()
    level: int = 0


@dataclass
class Outline:
    """A module's or a function's imports and names, with those of the functions inside it."""

    imports: list[Import] = field(default_factory=list)
    defines: set[str] = field(default_factory=set)
    attributes: dict[str, set[str]] = field(default_factory=dict)  # what it reads of each name
    computes_imports: bool = False  # whether it may import more than `imports`


@functools.lru_cache(maxsize=1024)
def outline_of_source(text: bytes) -> Outline:
    """The outline of a file. One that does not compile is empty here, and its import will say why."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return outline(compile(text, "", "exec", dont_inherit=True))
    except SyntaxError, ValueError:
        return Outline()


def outline(code: CodeType) -> Outline:
    found = Outline()
    for block in blocks(code):
        steps = [step for step in dis.get_instructions(block) if step.opname != "EXTENDED_ARG"]
        found.computes_imports |= not COMPUTED_IMPORTS.isdisjoint(block.co_names)
        for index, step in enumerate(steps):
            before = steps[index - 1].argval
            if step.opname == "IMPORT_NAME":  # its level and its names are loaded just before
                found.imports.append(Import(step.argval, before or (), steps[index - 2].argval))
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(before, str):
                found.attributes.setdefault(before, set()).add(step.argval)
            elif step.opname in ("STORE_NAME", "STORE_GLOBAL") and block is code:
                found.defines.add(step.argval)
    return found


def blocks(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of each function and class inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from blocks(constant)


def fingerprint(code: CodeType) -> str:
    """What the code does, as text that is the same in any process and wherever its file lies."""
    constants = [_constant(constant) for constant in code.co_consts]
    return repr((code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants))


def _constant(value: object) -> str:
    if isinstance(value, CodeType):
        return fingerprint(value)
    if isinstance(value, frozenset):  # its order differs between processes
        return repr(sorted(map(_constant, value)))
    return repr(value)
