"""What each API's translation offers the server."""

import abc
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, Field

from skerry.agents.session import Reply
from skerry.chat.messages import THINKING_KEYS
from skerry.errors import ContextOverflow
from skerry.records import Message

Json = dict[str, Any]
Event = tuple[str | None, Json | str]  # its name and its data
StopStrings = Annotated[list[Annotated[str, Field(min_length=1, max_length=1000)]], Field(max_length=64)]


@dataclass(frozen=True)
class Question:
    """A request as a session takes it."""

    messages: list[Message]
    tools: list[Json] = field(default_factory=list)
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)


class Dialect(BaseModel, abc.ABC):
    """The body of a request in one API. Fields that it does not list, such as temperature, are ignored."""

    stream: bool | None = None

    @abc.abstractmethod
    def question(self, earlier: dict[str, list[Message]]) -> Question:
        """Translate the request. `earlier` has the episode's conversations, for APIs that refer to one by id."""

    @abc.abstractmethod
    def answer(self, reply: Reply, model: str, earlier: dict[str, list[Message]]) -> Json:
        """The response's body."""

    @abc.abstractmethod
    def events(self, answer: Json) -> Iterator[Event]:
        """That body as a stream of server-sent events."""


class Function(BaseModel):
    """A tool that a request offers."""

    name: str
    description: str | None = None
    parameters: Json | None = None

    def as_tool(self) -> Json:
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def thinking_of(reply: Reply) -> str | None:
    return next(filter(None, map(reply.sampled.message.get, THINKING_KEYS)), None)


def openai_error(status: int, error: Exception) -> Json:
    """An error's body, in the words that OpenAI's clients know."""
    message = str(error)
    code = {401: "invalid_api_key", 404: "not_found", 413: "request_too_large"}.get(status)
    if isinstance(error, ContextOverflow):
        code = "context_length_exceeded"
        message = (
            f"This model's maximum context length is {error.limit} tokens. "
            f"However, your messages resulted in {error.tokens} tokens."
        )
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
