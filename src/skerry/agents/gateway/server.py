"""The gateway's server. Each episode has a secret key, which opens its own session and ends with it."""

import asyncio
import contextlib
import fnmatch
import functools
import hashlib
import itertools
import json
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pydantic
from aiohttp import web

from skerry.agents.gateway.anthropic import MessagesRequest, anthropic_error
from skerry.agents.gateway.chat import ChatRequest
from skerry.agents.gateway.dialect import Dialect, Event, Memory, Question, Said, new_id, openai_error
from skerry.agents.gateway.responses import NewConversation, ResponsesRequest
from skerry.agents.session import Reply, Session
from skerry.chat.sizes import Capacity, HugePrompt
from skerry.config import GatewayConfig
from skerry.errors import BadMessages, LimitReached, Refusal, RunError, UsageError

DIALECTS: dict[str, type[Dialect]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": MessagesRequest,
}
KEEP_ALIVE_SECONDS = 5.0  # between the signs of life in a stream
MOST_NOTED_TOOLS = 16
LARGE_BYTES = 2**20  # a smaller body is parsed without a look at its size
# All up to the next comma or opening bracket that is not in a string: about one match for each value.
JSON_VALUE = re.compile(rb'(?:"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[^",\[{]++)*+(?:[,\[{]|\Z)', re.DOTALL)
VALUES_PER_TOKEN = 4  # more than any API spends on wrapping a token


@dataclass
class Caller:
    """An episode that may call the gateway."""

    session: Session
    memory: Memory = field(default_factory=Memory)
    requests: set[asyncio.Task[Any]] = field(default_factory=set)


class Gateway:
    """Serves each episode's session at `url`, under the name `model`."""

    def __init__(self, config: GatewayConfig, model: str, notice: Callable[[str], None] = print) -> None:
        self.model = model
        self._notice = notice
        self._noted_tools: set[str] = set()
        self.url = ""
        self._config = config
        self._callers: dict[bytes, Caller] = {}  # by the key's digest, so that a look-up's time says nothing of a key

    async def start(self, stack: contextlib.AsyncExitStack) -> None:
        app = web.Application(client_max_size=self._config.max_body_bytes)
        for path, dialect in DIALECTS.items():
            app.router.add_post(path, functools.partial(self._guarded, functools.partial(self._complete, dialect)))
        app.router.add_post("/v1/messages/count_tokens", functools.partial(self._guarded, self._count))
        app.router.add_post("/v1/conversations", functools.partial(self._guarded, self._begin_conversation))
        app.router.add_get("/v1/models", functools.partial(self._guarded, self._list_models))
        app.router.add_route("*", "/{path:.*}", functools.partial(self._guarded, _not_found))
        logger = logging.getLogger(__name__)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, logger=logger, shutdown_timeout=1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        host, _, port = self._config.listen.rpartition(":")
        try:
            await web.TCPSite(runner, host.strip("[]"), int(port), backlog=4096).start()
        except (OSError, OverflowError) as error:
            raise UsageError(f'gateway.listen = "{self._config.listen}": {error}.') from None
        reachable = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
        url = self._config.public_url or f"http://{reachable}:{runner.addresses[0][1]}"
        self.url = url.rstrip("/").removesuffix("/v1")

    @contextlib.contextmanager
    def admit(self, session: Session) -> Iterator[str]:
        """The key that opens a session. As the block ends, so do the key and its running requests."""
        key = f"sk-{secrets.token_urlsafe(32)}"
        self._callers[_digest(key)] = Caller(session)
        try:
            yield key
        finally:
            for request in self._callers.pop(_digest(key)).requests:
                request.cancel()

    async def _guarded(
        self, handler: Callable[[web.Request, Caller], Awaitable[web.StreamResponse]], request: web.Request
    ) -> web.StreamResponse:
        """Call `handler` for a request with a valid key, and answer an error in the shape of the request's API."""

        def refuse(status: int, error: Exception) -> web.Response:
            shape = anthropic_error if request.path.startswith("/v1/messages") else openai_error
            return web.json_response(shape(status, error), status=status)

        # An SDK may add a second key from its environment.
        keys = (request.headers.get("x-api-key", ""), request.headers.get("Authorization", "").partition(" ")[2])
        caller = next(filter(None, (self._callers.get(_digest(key)) for key in keys)), None)
        task = asyncio.current_task()
        if caller is None or task is None:
            return refuse(401, Exception("The API key is wrong, or its episode has ended."))
        caller.requests.add(task)
        try:
            return await handler(request, caller)
        except web.HTTPException as error:
            if isinstance(error, web.HTTPRequestEntityTooLarge):
                caller.session.note_refusal(LimitReached("A request is larger than gateway.max_body_bytes."))
            return refuse(error.status, Exception(error.text))
        except Refusal as refusal:
            if isinstance(refusal, HugePrompt):
                caller.session.note_refusal(refusal)
            return refuse(400, refusal)
        except RunError as error:
            return refuse(500, error)
        finally:
            caller.requests.discard(task)

    async def _complete(self, kind: type[Dialect], request: web.Request, caller: Caller) -> web.StreamResponse:
        body, question = await self._read(kind, request, caller)
        is_side_call = any(fnmatch.fnmatch(body.model or "", pattern) for pattern in self._config.untrained_models)
        session = caller.session.aside() if is_side_call else caller.session

        messages = session.normalise(question.messages, read_files=False)
        variables = _variables(question, session)
        sampling = session.sample_or_empty(messages, question.tools, question.max_tokens, question.stop, variables)

        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        keeping_alive = asyncio.create_task(self._keep_alive(stream, request, body)) if body.stream else None
        try:
            reply = await sampling
        except RunError as error:
            if not stream.prepared:
                raise
            await stream.write_eof(_frame(body.error_event(error)).encode())
            return stream
        finally:
            if keeping_alive:
                keeping_alive.cancel()

        answer = body.answer(_said(reply, question, session), self.model, caller.memory)
        response = stream if body.stream else web.json_response(answer)
        events = "".join(map(_frame, body.events(answer))) if body.stream else ""

        # Before it is sent, since the agent may be done before this task runs again.
        session.commit(reply)
        try:
            await response.prepare(request)
            await response.write_eof(events.encode())
        except ConnectionError:
            session.revoke(reply)
        return response

    async def _keep_alive(self, stream: web.StreamResponse, request: web.Request, body: Dialect) -> None:
        """Send signs of life until cancelled. A refusal comes before the first, and so still gets its own status."""
        with contextlib.suppress(ConnectionError):
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                await stream.prepare(request)
                await stream.write(_frame(body.waiting_event(self.model)).encode())

    async def _count(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        try:
            _, question = await self._read(MessagesRequest, request, caller)
            messages = caller.session.normalise(question.messages, read_files=False)
            _, ids = caller.session.encode(messages, question.tools, _variables(question, caller.session))
        except HugePrompt as overflow:  # an agent counts in order to shorten, and an estimate serves for that
            return web.json_response({"input_tokens": overflow.tokens})
        return web.json_response({"input_tokens": len(ids)})

    async def _begin_conversation(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        with _as_bad_messages():
            messages = NewConversation.model_validate_json(await request.read() or "{}").messages(caller.memory)
        identity = new_id("conv_")
        caller.memory.conversations[identity] = messages
        return web.json_response({"id": identity, "object": "conversation", "created_at": int(time.time())})

    async def _list_models(self, request: web.Request, caller: Caller) -> web.StreamResponse:
        model = {"id": self.model, "object": "model", "type": "model", "created": 0, "owned_by": "skerry"}
        model |= {"display_name": self.model, "max_model_len": caller.session.sampler.max_context_tokens}
        return web.json_response({"object": "list", "data": [model], "has_more": False})

    async def _read(self, kind: type[Dialect], request: web.Request, caller: Caller) -> tuple[Dialect, Question]:
        if (request.content_length or 0) > self._config.max_body_bytes:
            raise web.HTTPRequestEntityTooLarge(self._config.max_body_bytes, request.content_length or 0)
        content = await request.read()
        if len(content) <= LARGE_BYTES:
            return self._parse(kind, content, caller)
        capacity = caller.session.sampler.capacity
        if _has_too_many_values(content, capacity):
            raise capacity.refusal(len(content))
        body, question = self._parse(kind, content, caller)
        if overflow := capacity.overflow(question.messages, question.tools):
            raise overflow
        return body, question

    def _parse(self, kind: type[Dialect], content: bytes, caller: Caller) -> tuple[Dialect, Question]:
        with _as_bad_messages():
            body = kind.model_validate_json(content)
            body.refuse_unknown_fields(self._config.ignored_fields)
            question = body.question(caller.memory)

        for name in question.hosted_tools:
            if name not in self._noted_tools and len(self._noted_tools) < MOST_NOTED_TOOLS:
                self._noted_tools.add(name)
                self._notice(
                    f"The agent offers the tool {name!r:.60}, which is a provider's own. The model is not shown it."
                )
        return body, question


def _has_too_many_values(content: bytes, capacity: Capacity) -> bool:
    """Whether a body has more JSON values than a chat that fits. Parsed, each would take a hundred bytes."""
    beyond = itertools.islice(JSON_VALUE.finditer(content), VALUES_PER_TOKEN * capacity.items, None)
    return next(beyond, None) is not None


def _variables(question: Question, session: Session) -> dict[str, object]:
    """The request's variables for the template. Its wishes count if the template reads them and the run is silent."""
    renderer = session.sampler.renderer
    settled = {*renderer.variables, *session.variables}
    granted = {name: value for name, value in question.wishes.items() if name not in settled and renderer.reads(name)}
    return granted | question.variables


def _said(reply: Reply, question: Question, session: Session) -> Said:
    parsed = reply.parsed
    calls = parsed.calls[:1] if question.has_one_call_at_most else parsed.calls
    turn = reply.sampled.turn
    renderer = session.sampler.renderer
    tokens = [renderer.decode([token], special=True) for token in turn.ids] if question.wants_logprobs else None
    if session.sampler.format.traits.own_layout:
        return Said(parsed.reasoning, parsed.content, calls, turn, reply.stop_string, tokens)
    # A model with no thinking of its own writes the tags because its agent asked for them.
    return Said("", parsed.as_message()["content"], calls, turn, reply.stop_string, tokens)


@contextlib.contextmanager
def _as_bad_messages() -> Iterator[None]:
    """Turn the errors of reading a request into a refusal."""
    try:
        yield
    except pydantic.ValidationError as invalid:
        error = invalid.errors()[0]
        raise BadMessages(f"{'.'.join(map(str, error['loc'])) or 'body'}: {error['msg']}") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise BadMessages(f"A message lacks a field, or has one of the wrong type ({error!r:.80}).") from None


async def _not_found(request: web.Request, _: Caller) -> web.StreamResponse:
    raise web.HTTPNotFound(text=f"The gateway serves POST {', '.join(DIALECTS)} and GET /v1/models.")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _frame(event: Event | None) -> str:
    """A server-sent event, or a comment for None."""
    if event is None:
        return ": waiting\n\n"
    name, data = event
    return (f"event: {name}\n" if name else "") + f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
