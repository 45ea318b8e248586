"""What each API's translation offers the server."""

import abc
import itertools
import json
import secrets
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from skerry.chat.messages import ToolCall, role_of
from skerry.errors import BadMessages, ContextOverflow
from skerry.records import Message, Turn

Json = dict[str, Any]
Event = tuple[str | None, Json | str]  # its name and its data
StopStrings = Annotated[list[Annotated[str, Field(min_length=1, max_length=1000)]], Field(max_length=64)]

# Training needs the run's own distribution, so these have no effect.
SAMPLING_FIELDS = {"temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "verbosity"}
SAMPLING_FIELDS |= {"frequency_penalty", "presence_penalty", "repetition_penalty"}
# These are about a provider's billing, storage and caches, and change no reply.
BOOKKEEPING_FIELDS = {"user", "metadata", "client_metadata", "safety_identifier", "store", "service_tier"}
BOOKKEEPING_FIELDS |= {"prompt_cache_key", "prompt_cache_retention", "cache_control", "stream_options"}


@dataclass(frozen=True)
class Question:
    """A request as a session takes it."""

    messages: list[Message]
    tools: list[Json] = field(default_factory=list)
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    variables: Json = field(default_factory=dict)  # for the chat template, which must read them
    wishes: Json = field(default_factory=dict)  # variables that only some templates have, such as reasoning_effort
    hosted_tools: list[str] = field(
        default_factory=list
    )  # the types of those that have no schema to show, such as web search
    has_one_call_at_most: bool = False
    wants_logprobs: bool = False


@dataclass(frozen=True)
class Said:
    """A reply as every API reports it."""

    thinking: str
    text: str
    calls: list[ToolCall]
    turn: Turn
    stop_string: str | None  # the request's own, if one ended the reply
    tokens: list[str] | None  # the text of each, if the request wants their log-probs


@dataclass
class Memory:
    """What an episode's requests may refer to by id."""

    conversations: dict[str, list[Message]] = field(default_factory=dict)  # by their own id, or by a response's
    added_tools: dict[str, list[Json]] = field(default_factory=dict)  # to each of those conversations
    items: dict[str, Json] = field(default_factory=dict)  # of the responses' output


class Dialect(BaseModel, abc.ABC):
    """The body of a request in one API."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool | None = None
    chat_template_kwargs: Json | None = None

    def refuse_unknown_fields(self, ignored: Collection[str]) -> None:
        """Raise `BadMessages` for a field that would silently have no effect."""
        for name, value in (self.model_extra or {}).items():
            if value is not None and name not in {*SAMPLING_FIELDS, *BOOKKEEPING_FIELDS, *ignored}:
                raise BadMessages(
                    f"{name:.80}: the gateway cannot honour this field. "
                    "To let it pass, list it in gateway.ignored_fields."
                )

    @abc.abstractmethod
    def question(self, memory: Memory) -> Question:
        """Translate the request."""

    @abc.abstractmethod
    def answer(self, said: Said, model: str, memory: Memory) -> Json:
        """The response's body."""

    @abc.abstractmethod
    def events(self, answer: Json) -> Iterator[Event]:
        """That body as a stream of server-sent events."""

    def waiting_event(self, model: str) -> Event | None:
        """What keeps a stream alive until then. None is a comment."""
        return None

    def error_event(self, error: Exception) -> Event:
        """What ends a stream that has failed."""
        return None, openai_error(500, error)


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


def with_format(messages: list[Message], wanted: Json | None) -> list[Message]:
    """The chat with a system prompt that asks for the JSON that a request wants, in any API's form of that."""
    if not wanted or wanted.get("type") == "text":
        return messages
    if wanted.get("type") not in ("json_object", "json_schema"):
        raise BadMessages(f"The gateway has no response format {wanted.get('type')!r:.80}.")

    schema = wanted.get("json_schema", wanted).get("schema")
    demand = "Give your final answer as a JSON object, with nothing around it."
    if schema:
        demand += f" It must follow this schema:\n{json.dumps(schema, ensure_ascii=False)}"
    system_messages = sum(1 for _ in itertools.takewhile(_is_system, messages))
    return [*messages[:system_messages], {"role": "system", "content": demand}, *messages[system_messages:]]


def with_forced_call(messages: list[Message], tools: list[Json], name: str | None) -> list[Message]:
    """The chat with a last word that asks for a call, of the tool `name` if there is one."""
    names = [tool["function"]["name"] for tool in tools]
    if not names or (name and name not in names):
        raise BadMessages("tool_choice: it names no tool that the gateway can offer the model.")

    demand = {"role": "system", "content": f"Now call the tool {name}." if name else "Now call one of the tools."}
    end = len(messages) - (bool(messages) and messages[-1].get("role") == "assistant")
    return [*messages[:end], demand, *messages[end:]]


def _is_system(message: Message) -> bool:
    return role_of(str(message.get("role"))) == "system"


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
