"""The syncer over HTTP."""

import hmac
import os
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import TypeVar

from aiohttp import web
from pydantic import ValidationError

from skerry.config import IslandsConfig
from skerry.errors import RunError, UsageError
from skerry.islands import codec, wire
from skerry.islands.syncer import Refused, Syncer
from skerry.storage.atomic import DiskError
from skerry.workers.stop_signal import StopSignal

M = TypeVar("M", bound=wire.Message)
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
SESSION, NUMBER = "/{session:[0-9a-f]{16}}", "{number:[0-9]{1,9}}"


async def serve(
    syncer: Syncer, config: IslandsConfig, secret: str, stack: AsyncExitStack, stop_signal: StopSignal
) -> str:
    """Returns the URL."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(given, f"Bearer {secret}".encode()):
                raise Refused(401, "its SKERRY_TOKEN is not the syncer's.")
            return await handler(request)
        except Refused as refusal:
            return web.Response(status=refusal.status, text=str(refusal))
        except ValidationError as error:
            return web.Response(status=400, text=f"its request is malformed: {error.errors()[0]['msg']}.")
        except ConnectionError:
            raise web.HTTPBadRequest from None
        except DiskError as error:
            stop_signal.set(error)
            raise web.HTTPServiceUnavailable from None
        except OSError as error:  # what is in memory may no longer be what is on disk
            stop_signal.set(
                RunError(f"The syncer cannot write {syncer.weights.folder.path}: {error.strerror or error}.")
            )
            raise web.HTTPServiceUnavailable from None

    app = web.Application(middlewares=[guard], client_max_size=2**24)
    app.add_routes(_routes(syncer))
    # Each island that is sending has a buffer of up to twice this.
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, read_bufsize=2**14)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    host, _, port = config.listen.rpartition(":")
    is_encrypted = not wire.is_loopback(host) if config.tls is None else config.tls
    try:
        context = wire.tls(secret, is_server=True) if is_encrypted else None
        await web.TCPSite(runner, host.strip("[]"), int(port), ssl_context=context).start()
    except (OSError, OverflowError) as error:
        raise UsageError(f'islands.listen = "{config.listen}": {error}.') from None
    return f"http{'s' * is_encrypted}://{host}:{runner.addresses[0][1]}"


def _routes(syncer: Syncer) -> web.RouteTableDef:
    routes, most_bytes = web.RouteTableDef(), codec.most_bytes(syncer.weights.sizes)

    async def read(request: web.Request, kind: type[M]) -> M:
        return kind.model_validate_json(await request.read())

    @routes.post("/join")
    async def join(request: web.Request) -> web.Response:
        return web.json_response(syncer.join(await read(request, wire.Join)))

    @routes.post(f"{SESSION}/beat")
    async def beat(request: web.Request) -> web.Response:
        return web.json_response(await syncer.beat(request.match_info["session"], await read(request, wire.Beat)))

    @routes.post(f"{SESSION}/lease")
    async def lease(request: web.Request) -> web.Response:
        return web.json_response(syncer.lease(request.match_info["session"], await read(request, wire.Lease)))

    @routes.put(f"{SESSION}/fragment/{{offset:[0-9]{{1,15}}}}")
    async def fragment(request: web.Request) -> web.Response:
        session, offset = request.match_info["session"], int(request.match_info["offset"])
        name = syncer.member(session).name
        if request.content_length is None or offset + request.content_length > most_bytes:
            raise syncer.refuse(name, 413, f"a push for this model has at most {most_bytes:,} bytes.")
        # Written as it comes, so that memory does not grow with the islands that are sending.
        with open(os.open(syncer.spool_path(session), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            async for chunk in request.content.iter_chunked(2**16):
                if file.tell() + len(chunk) > offset + request.content_length:  # it was compressed
                    raise syncer.refuse(name, 413, "its fragment is longer than it said.")
                file.write(chunk)
        return web.json_response({})

    @routes.post(f"{SESSION}/commit/{NUMBER}")
    async def commit(request: web.Request) -> web.Response:
        session, number = request.match_info["session"], int(request.match_info["number"])
        await syncer.commit(session, f"{session}-{number}", await read(request, wire.Commit))
        return web.json_response({})

    @routes.get(f"{SESSION}/{{kind:change|snapshot}}/{NUMBER}")
    async def fetch(request: web.Request) -> web.FileResponse:
        name = syncer.member(request.match_info["session"]).name
        path = syncer.weights.path(request.match_info["kind"], int(request.match_info["number"]))
        if not path.exists():
            raise syncer.refuse(name, 410, "it has fallen so far behind that the rounds that it lacks are gone.")
        return web.FileResponse(path)

    @routes.post(f"{SESSION}/leave")
    async def leave(request: web.Request) -> web.Response:
        syncer.leave(request.match_info["session"], await read(request, wire.Leave))
        return web.json_response({})

    return routes
