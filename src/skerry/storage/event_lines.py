"""An event as a line of the event log, and back."""

from pathlib import Path
from typing import Any, get_args

import msgspec

from skerry.errors import UsageError
from skerry.storage import format_1, json_lines, json_values
from skerry.storage.events import Event, LoggedEvent, Start, UnknownEvent, kind_of

FORMAT = 2
KNOWN_KINDS = {kind_of(event_class) for event_class in get_args(LoggedEvent)}

_decoder = msgspec.json.Decoder(LoggedEvent)


class Line(msgspec.Struct):
    """What a sound line holds."""

    event: Event
    offset: int | None = None  # that it was written at; format 1 does not say
    previous: Event | None = None  # a copy of the event before it, if later events depend on that


def encode(event: Event, previous: Event | None = None) -> bytes:
    """The event's JSON object, with a copy of `previous` in it. The log adds the offset and the checksum."""
    fields = json_values.of_record(event)
    if previous is not None:
        fields["previous"] = json_values.of_record(previous)
    return json_values.dumps(fields, lone_surrogates="replace")


def parse(line: bytes, path: Path) -> Line | None:
    """The line's content, or None if it is damaged. A later format is refused, by an error that names `path`."""
    # Nearly all lines are intact and hold one event. Those are decoded straight into their record, for speed.
    if json_lines.is_intact(line) and b'"previous"' not in line:
        try:
            event = _decoder.decode(line)
        except ValueError:
            pass
        else:
            if not isinstance(event, Start):
                return Line(event, json_lines.sealed_offset(line))

    return _parse_any(line, path)


def _parse_any(line: bytes, path: Path) -> Line | None:
    """The slower way, for any line: a start, one with a copy in it, one of format 1, or a damaged one."""
    try:
        fields = msgspec.json.decode(line, type=dict[str, Any])
    except ValueError, RecursionError:
        return None

    stored_format = fields.get("format")
    if type(stored_format) is int and stored_format > FORMAT:
        raise UsageError(f"{path} has format {stored_format}. It needs a newer Skerry.")

    if "crc" in fields:
        return _parse_sealed(line, fields)
    if "offset" in fields or "previous" in fields:  # what is left of a seal
        return None
    event = format_1.event_of(fields)
    return None if event is None else Line(event)


def _parse_sealed(line: bytes, fields: dict[str, Any]) -> Line | None:
    """The content of a line that has a checksum, or None if the checksum or a type is wrong."""
    # A tool that passes the file through may change its spaces and line ends, which does no harm.
    if not (json_lines.is_intact(line) or json_lines.is_intact(json_values.dumps(fields) + b"\n")):
        return None

    try:
        previous = _event_of(fields["previous"]) if "previous" in fields else None
        return Line(_event_of(fields), fields.get("offset"), previous)
    except msgspec.ValidationError:
        return None


def _event_of(fields: dict[str, Any]) -> Event:
    """The record for an event's JSON, from a line whose checksum is right."""
    kind = fields.get("event")
    if isinstance(kind, str) and kind not in KNOWN_KINDS:
        return UnknownEvent(kind, fields.get("time"))
    # The checksum vouches for the line, so a flag that a user's code gave as 0 or 1 must not cost it.
    return msgspec.convert(fields, LoggedEvent, strict=False)
