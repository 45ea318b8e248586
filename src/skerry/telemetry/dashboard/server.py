"""`skerry dashboard`: the page's HTTP server. It listens on loopback, and only reads."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from skerry.errors import SkerryError, UsageError
from skerry.telemetry.dashboard import document
from skerry.telemetry.dashboard.queries import Queries

ADDRESS = "127.0.0.1"
USUAL_PORT = 7434
LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")


def serve(folders: list[Path], port: int | None) -> None:
    """Print the page's address, and serve it until Ctrl-C."""

    async def serve_forever() -> None:
        async with serving(folders, port) as url:
            print(f"{url}  (Ctrl-C ends it)", file=sys.stderr, flush=True)
            await asyncio.Event().wait()

    asyncio.run(serve_forever())


@contextlib.asynccontextmanager
async def serving(folders: list[Path], port: int | None) -> AsyncIterator[str]:
    """Serve the page within the block, which gets its URL. Without `port`, use the usual one, or any if it is taken."""
    runner = web.AppRunner(_make_app(Queries(folders)), access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await _listen(runner, port)
        _, bound_port = runner.addresses[0]
        yield f"http://{ADDRESS}:{bound_port}"
    finally:
        await runner.cleanup()


async def _listen(runner: web.AppRunner, port: int | None) -> None:
    try:
        await web.TCPSite(runner, ADDRESS, USUAL_PORT if port is None else port).start()
    except (OSError, OverflowError) as error:
        if port is not None:
            raise UsageError(f"--port {port}: {error}.") from None
        await web.TCPSite(runner, ADDRESS, 0).start()


def _make_app(queries: Queries) -> web.Application:
    """The routes: the page at `/`, and its data under `/api/`. No path is ever taken for a file's name."""

    async def get_page(_: web.Request) -> web.Response:
        return _response(200, document.render(), "text/html")

    async def get_data(request: web.Request) -> web.Response:
        # It blocks the loop on purpose: questions share the runs' views, so they must take turns in any case.
        try:
            answer = queries.answer(request.match_info["path"])
        except SkerryError as error:
            return _response(500, str(error))
        except (LookupError, ValueError) as error:
            return _response(404, str(error))
        return _response(200, document.to_json(answer), "application/json")

    app = web.Application(middlewares=[_guard])
    app.router.add_get("/", get_page)
    app.router.add_get("/api/{path:.*}", get_data)
    return app


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Refuse every request that is not a GET to a name of the loopback address."""
    # Otherwise another site could read the runs, by pointing a name of its own at this address (DNS rebinding).
    # The header is read directly, since `request.host` makes up a name if there is none.
    if not _is_loopback(request.headers.get("Host", "")):
        return _response(403, "Open it as 127.0.0.1 or localhost.")
    if request.method != "GET":
        return _response(501, "The dashboard only reads.")
    return await handler(request)


def _is_loopback(host: str) -> bool:
    """Whether a Host header names the loopback address, with any port."""
    try:
        return urlsplit(f"//{host}").hostname in LOOPBACK_NAMES
    except ValueError:
        return False


def _response(status: int, text: str, content_type: str = "text/plain") -> web.Response:
    return web.Response(
        status=status,
        body=text.encode(errors="replace"),  # a path may hold half a surrogate pair
        content_type=content_type,
        charset="utf-8",
        headers={"X-Content-Type-Options": "nosniff"},
    )
