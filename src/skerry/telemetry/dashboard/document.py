"""The page as one HTML document, put together from the files in `page/`."""

import base64
import hashlib
import json
import string
from collections.abc import Mapping
from pathlib import Path

PAGE_FOLDER = Path(__file__).with_name("page")
SCRIPTS = ("dom.js", "charts.js", "panels.js", "episodes.js", "app.js")  # in the order in which they run


def render(answers: Mapping[str, object] | None = None) -> str:
    """The document. With `answers`, by their paths, it holds its data and asks no server."""
    script = "".join(_read(name) for name in SCRIPTS)
    # The page's content security policy lets only the script with this digest run.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = string.Template(_read("index.html"))
    return template.substitute(DIGEST=digest, STYLE=_read("style.css"), SCRIPT=script, ANSWERS=to_json(answers))


def to_json(value: object) -> str:
    """JSON that a browser can parse, and that is safe inside a script element. NaN and infinities become text."""
    try:
        text = json.dumps(value, allow_nan=False)
    except ValueError:
        finite = json.loads(json.dumps(value), parse_constant=str)
        text = json.dumps(finite)
    return text.replace("<", "\\u003c")


def _read(name: str) -> str:
    return (PAGE_FOLDER / name).read_text(encoding="utf-8")
