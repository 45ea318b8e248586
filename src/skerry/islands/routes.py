"""The syncer's HTTP server. link.py is its client."""

import hmac
import os
from contextlib import AsyncExitStack
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from skerry.config import IslandsConfig
from skerry.errors import RunError, UsageError
from skerry.islands import codec, tls, wire
from skerry.islands.syncer import Refused, Syncer
from skerry.storage.atomic import DiskError
from skerry.workers.stop_signal import StopSignal

SESSION = "/{session:[0-9a-f]{16}}"
NUMBER = "{number:[0-9]{1,9}}"
MOST_MESSAGE_BYTES = 2**24
READ_BUFFER_BYTES = 2**14  # each island that is sending has a buffer of up to twice this


async def serve(
    syncer: Syncer, config: IslandsConfig, secret: str, stack: AsyncExitStack, stop_signal: StopSignal
) -> str:
    """Listen on `islands.listen` until `stack` closes. Returns the URL."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            given = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(given, f"Bearer {secret}".encode()):
                raise Refused(HTTPStatus.UNAUTHORIZED, "its SKERRY_TOKEN is not the syncer's.")
            return await handler(request)
        except Refused as refusal:
            return web.Response(status=refusal.status, text=str(refusal))
        except ValidationError as error:
            raise web.HTTPBadRequest(text=f"its request is malformed: {error.errors()[0]['msg']}.") from None
        except ConnectionError:
            raise web.HTTPBadRequest from None
        except DiskError as error:
            stop_signal.set(error)
            raise web.HTTPServiceUnavailable from None
        except OSError as error:  # what is in memory may no longer be what is on disk
            folder = syncer.weights.folder.path
            stop_signal.set(RunError(f"The syncer cannot write {folder}: {error.strerror or error}."))
            raise web.HTTPServiceUnavailable from None

    app = web.Application(middlewares=[guard], client_max_size=MOST_MESSAGE_BYTES)
    app.add_routes(_routes(syncer))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, read_bufsize=READ_BUFFER_BYTES)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)

    host, _, port = config.listen.rpartition(":")
    is_encrypted = wire.needs_tls(host, config.tls)
    try:
        context = tls.server_context(secret) if is_encrypted else None
        await web.TCPSite(runner, host.strip("[]"), int(port), ssl_context=context).start()
    except (OSError, OverflowError) as error:
        raise UsageError(f'islands.listen = "{config.listen}": {error}.') from None
    scheme = "https" if is_encrypted else "http"
    return f"{scheme}://{host}:{runner.addresses[0][1]}"


def _routes(syncer: Syncer) -> web.RouteTableDef:
    routes = web.RouteTableDef()
    most_push_bytes = codec.most_bytes(syncer.weights.sizes)

    @routes.post("/join")
    async def join(request: web.Request) -> web.Response:
        return _answer(syncer.join(await _read(request, wire.Join)))

    @routes.post(f"{SESSION}/beat")
    async def beat(request: web.Request) -> web.Response:
        return _answer(await syncer.beat(request.match_info["session"], await _read(request, wire.Beat)))

    @routes.post(f"{SESSION}/lease")
    async def lease(request: web.Request) -> web.Response:
        return _answer(syncer.lease(request.match_info["session"], await _read(request, wire.Lease)))

    @routes.put(f"{SESSION}/fragment/{{offset:[0-9]{{1,15}}}}")
    async def fragment(request: web.Request) -> web.Response:
        session = request.match_info["session"]
        offset = int(request.match_info["offset"])
        name = syncer.member(session).name
        if request.content_length is None or offset + request.content_length > most_push_bytes:
            raise syncer.refuse(name, wire.TOO_LARGE, f"a push for this model has at most {most_push_bytes:,} bytes.")

        # Written as it comes, so that memory does not grow with the islands that are sending.
        with open(os.open(syncer.spool_path(session), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            async for chunk in request.content.iter_chunked(2**16):
                if file.tell() + len(chunk) > offset + request.content_length:  # it was compressed
                    raise syncer.refuse(name, wire.TOO_LARGE, "its fragment is longer than it said.")
                file.write(chunk)
        return _answer(wire.Done())

    @routes.post(f"{SESSION}/commit/{NUMBER}")
    async def commit(request: web.Request) -> web.Response:
        session = request.match_info["session"]
        push = f"{session}-{int(request.match_info['number'])}"
        await syncer.commit(session, push, await _read(request, wire.Commit))
        return _answer(wire.Done())

    @routes.get(f"{SESSION}/{{kind:change|snapshot}}/{NUMBER}")
    async def fetch(request: web.Request) -> web.FileResponse:
        name = syncer.member(request.match_info["session"]).name
        path = syncer.weights.path(request.match_info["kind"], int(request.match_info["number"]))
        if not path.exists():
            cause = "it has fallen so far behind that the rounds that it lacks are gone."
            raise syncer.refuse(name, wire.OUT_OF_POOL, cause)
        return web.FileResponse(path)

    @routes.post(f"{SESSION}/leave")
    async def leave(request: web.Request) -> web.Response:
        syncer.leave(request.match_info["session"], await _read(request, wire.Leave))
        return _answer(wire.Done())

    return routes


async def _read[Request: wire.Message](request: web.Request, kind: type[Request]) -> Request:
    return kind.model_validate_json(await request.read())


def _answer(message: wire.Message) -> web.Response:
    return web.json_response(message.model_dump())
