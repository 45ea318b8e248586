"""Serves the page on loopback, or writes it with its data into one file."""

import base64
import hashlib
import json
import string
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Lock
from typing import Any
from urllib.parse import urlsplit

from skerry.errors import SkerryError, UsageError
from skerry.storage import event_log, json_lines
from skerry.telemetry.dashboard import browser
from skerry.telemetry.dashboard.summary import summary
from skerry.telemetry.view import RunView

USUAL_PORT = 7434
SCRIPTS = ("dom.js", "charts.js", "panels.js", "episodes.js", "app.js")
WHOLLY_READ_BYTES = 2**24
EXPORTED_STEPS, EXPORTED_GROUPS, EXPORTED_BYTES = 12, 8, 2**25


class Reports:
    """Answers the page's questions, which are paths."""

    def __init__(self, folders: list[Path]) -> None:
        self.views = [RunView(run, WHOLLY_READ_BYTES) for folder in folders for run in _runs_in(folder.resolve())]
        self._summaries: list[dict[str, Any]] | None = None
        self._reading = Lock()

    def answer(self, path: str) -> Any:
        with self._reading:
            match path.split("/"):
                case ["runs"]:
                    if any([view.refresh() for view in self.views]) or self._summaries is None:
                        self._summaries = [summary(view, self.views) for view in self.views]
                    return self._summaries
                case ["groups", run, step]:
                    view = self.views[int(run)]
                    known_damage = len(view.damage)
                    groups = browser.groups_of(view, int(step))
                    if len(view.damage) > known_damage:
                        self._summaries = None
                    return groups
                case ["group", run, "train" | "eval" as kind, at]:
                    return browser.group_at(self.views[int(run)], kind, int(at))
        raise LookupError(path)


def serve(folders: list[Path], port: int | None) -> None:
    with make_server(folders, port) as server:
        print(f"http://127.0.0.1:{server.server_address[1]}  (Ctrl-C ends it)", file=sys.stderr, flush=True)
        server.serve_forever()


def make_server(folders: list[Path], port: int | None) -> ThreadingHTTPServer:
    reports = Reports(folders)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            # Or another site could read the runs, by pointing a name of its own at this address.
            if urlsplit(f"//{self.headers['Host']}").hostname not in ("127.0.0.1", "localhost", "::1"):
                return self._send(403, "text/plain", "Open it as 127.0.0.1 or localhost.")
            try:
                if (path := urlsplit(self.path).path) == "/":
                    return self._send(200, "text/html", _page(None))
                self._send(200, "application/json", _json(reports.answer(path.removeprefix("/api/"))))
            except (SkerryError, LookupError, ValueError) as error:
                self._send(500 if isinstance(error, SkerryError) else 404, "text/plain", str(error))

        def log_message(self, *_: Any) -> None:
            """The page asks every few seconds."""

        def _send(self, status: int, kind: str, text: str) -> None:
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("X-Content-Type-Options", "nosniff")
            self.end_headers()
            self.wfile.write(text.encode(errors="replace"))

    try:
        return ThreadingHTTPServer(("127.0.0.1", USUAL_PORT if port is None else port), Handler)
    except (OSError, OverflowError) as error:
        if port is None:
            return ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        raise UsageError(f"--port {port}: {error}.") from None


def export(folders: list[Path], file: Path) -> None:
    """It holds all curves, and the episodes of some steps from the first to the last."""
    reports = Reports(folders)
    answers, room = {"runs": reports.answer("runs")}, EXPORTED_BYTES
    for run, facts in enumerate(answers["runs"]):
        last = max(facts["browsable"], default=0)
        for step in sorted({last * part // EXPORTED_STEPS for part in range(EXPORTED_STEPS + 1)}, reverse=True):
            groups = reports.answer(f"groups/{run}/{step}")
            kept = answers[f"groups/{run}/{step}"] = []
            for group in (
                g for kind in ("train", "eval") for g in [g for g in groups if g["kind"] == kind][:EXPORTED_GROUPS]
            ):
                path = f"group/{run}/{group['kind']}/{group['at']}"
                if room > 0:
                    answers[path] = reports.answer(path)
                    room -= len(_json(answers[path]))
                    kept.append(group)
    answers["runs"] = reports.answer("runs")  # again, with any damage that was found in the stores
    for text in (text for view in reports.views for text in view.damage):
        json_lines.warn(text)
    if file.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--export {file}: the file's name must end in .html.")
    try:
        file.write_text(_page(answers), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"--export {file}: {error.strerror}.") from None


def _runs_in(folder: Path) -> list[Path]:
    inside = sorted(path.parent for path in folder.glob(f"*/{event_log.TAPE_FILE}"))
    if not event_log.is_run(str(folder)) and not inside:
        raise UsageError(f"{folder} is not a run's folder, and holds none.")
    return [folder] if event_log.is_run(str(folder)) else inside


def _json(value: Any) -> str:
    """Fit to stand inside a script element, and with nothing that a browser's parser refuses."""
    try:
        text = json.dumps(value, allow_nan=False)
    except ValueError:
        text = json.dumps(json.loads(json.dumps(value), parse_constant=str))
    return text.replace("<", "\\u003c")


def _page(answers: Any) -> str:
    def read(name: str) -> str:
        return Path(__file__).with_name("page").joinpath(name).read_text(encoding="utf-8")

    script = "".join(map(read, SCRIPTS))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    parts = {"DIGEST": digest, "STYLE": read("style.css"), "SCRIPT": script, "ANSWERS": _json(answers)}
    return string.Template(read("index.html")).substitute(parts)
