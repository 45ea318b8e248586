"""OpenAI's /v1/responses."""

import itertools
import time
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, PrivateAttr

from skerry.agents.gateway.dialect import (
    Dialect,
    Event,
    Json,
    Memory,
    Question,
    Said,
    new_id,
    openai_error,
    with_forced_call,
    with_format,
)
from skerry.agents.gateway.responses_tools import ToolTable, call_in, function_name
from skerry.errors import BadMessages
from skerry.records import Message

# By an item's type, the field that is streamed, and the name of its events.
STREAMED_CALLS = {
    "function_call": ("arguments", "function_call_arguments"),
    "custom_tool_call": ("input", "custom_tool_call_input"),
}


class NewConversation(BaseModel):
    """The body of a request to /v1/conversations."""

    items: list[Json] | None = None

    def messages(self, memory: Memory) -> list[Message]:
        return _with_items([], self.items or [], memory)


class ResponsesRequest(Dialect):
    input: str | list[Json]
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: str | Json | None = None
    tools: list[Json] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: PositiveInt | None = None
    text: Json | None = None
    reasoning: Json | None = None
    include: list[Literal["reasoning.encrypted_content"]] | None = None
    truncation: Literal["disabled"] | None = None
    background: Literal[False] | None = None
    top_logprobs: Literal[0] | None = None

    _id: str = PrivateAttr(default_factory=lambda: new_id("resp_"))
    _history: list[Message] = PrivateAttr(default_factory=list)  # without the instructions, which do not carry over
    _added_tools: list[Json] = PrivateAttr(default_factory=list)  # by items of the input, so they carry over
    _table: ToolTable = PrivateAttr()
    _event_numbers: Iterator[int] = PrivateAttr(default_factory=itertools.count)
    _is_announced: bool = False  # whether the stream has had its first event

    def question(self, memory: Memory) -> Question:
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        self._history = _with_items(self._earlier(memory), items, memory)
        self._added_tools = memory.added_tools.get(self._continued_id or "", []) + _added_tools(items)
        self._table = ToolTable([*(self.tools or ()), *self._added_tools])
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        messages = with_format(system + self._history, (self.text or {}).get("format"))

        choice: Any = self.tool_choice or "auto"
        tools = [tool.function.as_tool() for tool in self._table.by_function.values() if choice != "none"]
        if choice not in ("auto", "none"):
            name = None if choice == "required" else function_name(choice.get("name", "?"), choice.get("namespace"))
            messages = with_forced_call(messages, tools, name)

        effort = (self.reasoning or {}).get("effort")
        return Question(
            messages,
            tools,
            self.max_output_tokens,
            variables=self.chat_template_kwargs or {},
            wishes={"reasoning_effort": effort} if effort else {},
            hosted_tools=self._table.hosted,
            has_one_call_at_most=self.parallel_tool_calls is False,
        )

    def answer(self, said: Said, model: str, memory: Memory) -> Json:
        output = list(self._items(said))
        memory.items |= {item["id"]: item for item in output}
        conversation = _with_items(self._history, output, memory)
        for identity in filter(None, (self._id, self._conversation_id)):
            memory.conversations[identity] = conversation
            memory.added_tools[identity] = self._added_tools

        is_cut = said.turn.finish == "length"
        read, written = len(said.turn.context), len(said.turn.ids)
        return self._unfinished(model) | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": output,
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": read + written,
            },
        }

    def events(self, answer: Json) -> Iterator[Event]:
        if not self._is_announced:
            yield self.waiting_event(answer["model"])
        yield self.waiting_event(answer["model"])
        yield from itertools.starmap(self._event, _stream(answer))

    def waiting_event(self, model: str) -> Event:
        """A real event, since Codex's limit on silence does not count comments."""
        name = "in_progress" if self._is_announced else "created"
        self._is_announced = True
        return self._event(name, {"response": self._unfinished(model)})

    def error_event(self, error: Exception) -> Event:
        failure = {"id": self._id, "status": "failed"} | openai_error(500, error)
        return self._event("failed", {"response": failure})

    @property
    def _conversation_id(self) -> str | None:
        return self.conversation["id"] if isinstance(self.conversation, dict) else self.conversation

    @property
    def _continued_id(self) -> str | None:
        return self.previous_response_id or self._conversation_id

    def _earlier(self, memory: Memory) -> list[Message]:
        """The messages that the request continues."""
        if self.previous_response_id and self.conversation:
            raise BadMessages("Give previous_response_id or conversation, not both.")
        identity = self._continued_id
        if identity and identity not in memory.conversations:
            what = "conversation names none" if self.conversation else "previous_response_id names no response"
            raise BadMessages(f"{what} of this episode.")
        return memory.conversations.get(identity or "", [])

    def _unfinished(self, model: str) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "incomplete_details": None,
            "error": None,
            "output": [],
            "usage": None,
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "tool_choice": self.tool_choice or "auto",
            "tools": [tool for tool in self.tools or () if tool["type"] not in self._table.hosted],
        }

    def _items(self, said: Said) -> Iterator[Json]:
        if said.thinking:
            identity = new_id("rs_")
            content = [{"type": "reasoning_text", "text": said.thinking}]
            # Some clients send back only the encrypted content, so that is the id too.
            handle = {"encrypted_content": identity} if self.include else {}
            yield {"type": "reasoning", "id": identity, "summary": [], "content": content} | handle
        if said.text or not said.calls:
            part = {"type": "output_text", "text": said.text, "annotations": []}
            yield {
                "type": "message",
                "id": new_id("msg_"),
                "role": "assistant",
                "status": "completed",
                "content": [part],
            }
        yield from map(self._table.call_item, said.calls)

    def _event(self, name: str, data: Json) -> Event:
        kind = f"response.{name}"
        return kind, {"type": kind, "sequence_number": next(self._event_numbers)} | data


def _with_items(earlier: list[Message], items: list[Json], memory: Memory) -> list[Message]:
    """A new chat, of `earlier` and then these items."""
    messages = [*earlier[:-1], *map(dict, earlier[-1:])]  # the last may be added to
    for item in items:
        if item.get("type") != "additional_tools":
            _append(messages, _resolved(item, memory))
    return messages


def _added_tools(items: list[Json]) -> list[Json]:
    """The tools among input items, where Codex has all of its own."""
    return [tool for item in items if item.get("type") == "additional_tools" for tool in item["tools"]]


def _resolved(item: Json, memory: Memory) -> Json:
    """The output item that an input item refers to, or else that item itself."""
    if item.get("type") == "item_reference" or item.keys() == {"id"}:
        if item["id"] not in memory.items:
            raise BadMessages("An item_reference names no item of this episode.")
        return memory.items[item["id"]]
    if item.get("type") == "reasoning" and not item.get("content"):
        return memory.items.get(item.get("encrypted_content") or item.get("id") or "", item)
    return item


def _append(messages: list[Message], item: Json) -> None:
    """Add an input item to a chat. A reply's reasoning, text and calls are items apart, and become one message."""
    kind = item.get("type") or "message"
    if kind in ("function_call_output", "custom_tool_call_output"):
        messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
        return
    if kind == "message" and item["role"] != "assistant":
        messages.append({"role": item["role"], "content": item["content"]})
        return

    is_within_reply = bool(messages) and messages[-1]["role"] == "assistant"
    if not is_within_reply or (kind in ("message", "reasoning") and messages[-1].get("content")):
        messages.append({"role": "assistant"})
    reply = messages[-1]
    if kind == "message":
        reply["content"] = item["content"]
    elif kind == "reasoning":
        parts = item.get("content") or item.get("summary") or ()
        reply["reasoning_content"] = reply.get("reasoning_content", "") + "".join(part["text"] for part in parts)
    elif kind in STREAMED_CALLS:
        reply["tool_calls"] = [*reply.get("tool_calls", ()), call_in(item)]
    else:
        raise BadMessages(f"Input items of type {kind!r:.80} are not supported.")


def _stream(answer: Json) -> Iterator[tuple[str, Json]]:
    for index, item in enumerate(answer["output"]):
        place = {"item_id": item["id"], "output_index": index}
        streamed, events = STREAMED_CALLS.get(item["type"], ("content", ""))
        empty: Json = {streamed: "" if events else []}
        yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
        if events:
            yield f"{events}.delta", place | {"delta": item[streamed]}
            yield f"{events}.done", place | {streamed: item[streamed], "name": item["name"]}
        elif item["type"] == "message":
            part = item["content"][0]
            place = place | {"content_index": 0}
            yield "content_part.added", place | {"part": part | {"text": ""}}
            yield "output_text.delta", place | {"delta": part["text"], "logprobs": []}
            yield "output_text.done", place | {"text": part["text"], "logprobs": []}
            yield "content_part.done", place | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield answer["status"], {"response": answer}
