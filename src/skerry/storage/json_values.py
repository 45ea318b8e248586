"""Any Python value as JSON: rows and messages hold whatever a data set or a user's code put there."""

import base64
import dataclasses
import datetime
import enum
import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence, Set
from typing import Any, Literal

import msgspec
import orjson

LONGEST_BYTES = 1024  # longer ones are described by their size and digest
LARGEST_ARRAY = 1024  # elements; larger ones are described by their shape
LONGEST_DESCRIPTION = 1000  # characters, of an object that JSON has no form for
MOST_INTEGER_BITS = 14_000  # Python refuses to print or parse longer ones
DEEPEST = 100  # levels of nesting
ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")  # in an object's default text; it would differ from run to run
# orjson hands these to `plain`, in place of using forms of its own.
PASS_THROUGH = orjson.OPT_PASSTHROUGH_DATACLASS | orjson.OPT_PASSTHROUGH_DATETIME
# msgspec has forms of its own for these, which differ from those of `plain`.
LEFT_TO_PLAIN = (bytes, bytearray, memoryview, datetime.datetime, datetime.time, datetime.timedelta)


def dumps(value: object, lone_surrogates: Literal["escape", "replace"] = "escape") -> bytes:
    """`plain(value)` as strict JSON, in UTF-8. Every line of the event log and the episode stores is encoded here.

    Half a surrogate pair is escaped, or replaced by a question mark for a parser that refuses such an escape.
    """
    try:
        return orjson.dumps(value, default=plain, option=PASS_THROUGH)
    except TypeError:  # keys that are not text, integers past 64 bits, half a surrogate pair, or a cycle
        text = json.dumps(plain(value), ensure_ascii=lone_surrogates == "escape", separators=(",", ":"))
        return text.encode(errors="replace")


def of_record(record: msgspec.Struct) -> dict[str, Any]:
    """An event or a report as a dict, with the keys that it has on disk."""
    return msgspec.to_builtins(record, enc_hook=plain, builtin_types=LEFT_TO_PLAIN)


def loads(text: bytes | str) -> Any:
    """Parse JSON, with integers of any size. Format 1 also wrote NaN and Infinity, which become None."""
    return json.loads(text, parse_constant=lambda _: None)


def plain(value: object, within: tuple[int, ...] = ()) -> Any:
    """`value` made of JSON's types alone. It is for people and reports to read, and is never turned back.

    `within` holds the ids of the containers around it.
    """
    if value is None or type(value) in (str, bool):
        return value
    if id(value) in within or len(within) > DEEPEST:
        return "..."

    within = (*within, id(value))
    match value:
        case enum.Enum():
            return plain(value.value, within)
        case str():
            return str(value)
        case int():
            is_printable = value.bit_length() <= MOST_INTEGER_BITS
            return int(value) if is_printable else f"an integer of {value.bit_length()} bits"
        case float():
            return float(value) if math.isfinite(value) else None
        case bytes() | bytearray() | memoryview():
            return _described_bytes(bytes(value))
        case Mapping():
            return {_key(key, within): plain(item, within) for key, item in value.items()}
        case Sequence() if not isinstance(value, range):
            return [plain(item, within) for item in value]
        case Set():
            return sorted((plain(item, within) for item in value), key=json.dumps)
        case datetime.date() | datetime.time():
            return value.isoformat()

    try:
        return _plain_object(value, within)
    except Exception:  # a user's object may raise anything, and a step must not be lost for it
        return f"<{type(value).__name__}>"


def _plain_object(value: Any, within: tuple[int, ...]) -> Any:
    """The JSON form of a library's or a user's object.

    Libraries' objects are known by their attributes, so that none of the libraries has to be imported.
    """
    if hasattr(value, "shape") and hasattr(value, "tolist"):  # NumPy and torch
        return _plain_array(value, within)
    if hasattr(value, "getbands"):  # Pillow
        return {"image": value.mode, "width": value.width, "height": value.height}
    if hasattr(value, "model_dump"):  # pydantic, and so the replies of OpenAI's and Anthropic's clients
        return plain(value.model_dump(), within)
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name), within) for field in dataclasses.fields(value)}
    return ADDRESS.sub("", str(value)[:LONGEST_DESCRIPTION])


def _plain_array(array: Any, within: tuple[int, ...]) -> Any:
    """A small array's values, or a large one's type and shape."""
    if math.prod(array.shape) > LARGEST_ARRAY:
        return {"array": str(array.dtype), "shape": list(array.shape)}
    if getattr(array.dtype, "kind", None) in ("M", "m"):  # as a list, times in nanoseconds would be bare integers
        array = array.astype(str)
    values = array.tolist()
    return str(values) if type(values) is type(array) else plain(values, within)  # a long double stays one


def _described_bytes(content: bytes) -> dict[str, int | str]:
    """The size, with the content if it is short and its digest otherwise."""
    if len(content) <= LONGEST_BYTES:
        return {"bytes": len(content), "base64": base64.b64encode(content).decode()}
    return {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}


def _key(key: object, within: tuple[int, ...]) -> str:
    """A mapping's key as text, since JSON has no other keys."""
    name = plain(key, within)
    return name if isinstance(name, str) else json.dumps(name)
