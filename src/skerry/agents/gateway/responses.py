"""OpenAI's /v1/responses."""

import json
import time
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import PositiveInt

from skerry.agents.gateway.dialect import Dialect, Event, Function, Json, Question, new_id, thinking_of
from skerry.agents.session import Reply
from skerry.errors import BadMessages
from skerry.records import Message


class Tool(Function):
    type: Literal["function"]


class ResponsesRequest(Dialect):
    input: str | list[Json]
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Tool] | None = None
    tool_choice: Any = None
    max_output_tokens: PositiveInt | None = None

    def question(self, earlier: dict[str, list[Message]]) -> Question:
        if self.previous_response_id and self.previous_response_id not in earlier:
            raise BadMessages("previous_response_id names no response of this episode.")
        messages = [dict(message) for message in earlier.get(self.previous_response_id or "", ())]
        for item in [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input:
            _append(messages, item)
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        tools = [tool.as_tool() for tool in self.tools or () if self.tool_choice != "none"]
        return Question(system + messages, tools, self.max_output_tokens)

    def answer(self, reply: Reply, model: str, earlier: dict[str, list[Message]]) -> Json:
        turn = reply.sampled.turn
        identity = new_id("resp_")
        is_cut = turn.finish == "length"
        earlier[identity] = reply.messages[bool(self.instructions) :]  # instructions do not carry over
        read, written = len(turn.context), len(turn.ids)
        return {
            "id": identity,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": list(_items(reply)),
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "parallel_tool_calls": True,
            "tool_choice": self.tool_choice or "auto",
            "tools": [tool.model_dump() for tool in self.tools or ()],
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": read + written,
            },
        }

    def events(self, answer: Json) -> Iterator[Event]:
        for number, (name, data) in enumerate(_stream(answer)):
            yield f"response.{name}", {"type": f"response.{name}", "sequence_number": number} | data


def _append(messages: list[Message], item: Json) -> None:
    """Add an input item to a chat. A reply's reasoning, text and calls are items apart, and become one message."""
    kind = item.get("type") or "message"
    if kind == "function_call_output":
        messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
        return
    if kind == "message" and item["role"] != "assistant":
        messages.append({"role": item["role"], "content": item["content"]})
        return
    if not messages or messages[-1]["role"] != "assistant" or (kind == "message" and messages[-1].get("content")):
        messages.append({"role": "assistant"})
    if kind == "message":
        messages[-1]["content"] = item["content"]
    elif kind == "reasoning":
        messages[-1]["reasoning_content"] = "".join(part["text"] for part in item.get("content") or ())
    elif kind == "function_call":
        call = {"id": item["call_id"], "function": {"name": item["name"], "arguments": item["arguments"]}}
        messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), call]
    else:
        raise BadMessages(f"Input items of type {kind!r:.80} are not supported.")


def _items(reply: Reply) -> Iterator[Json]:
    if thinking := thinking_of(reply):
        content = [{"type": "reasoning_text", "text": thinking}]
        yield {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": content}
    if (text := reply.sampled.message["content"]) or not reply.calls:
        part = {"type": "output_text", "text": text, "annotations": []}
        yield {"type": "message", "id": new_id("msg_"), "role": "assistant", "status": "completed", "content": [part]}
    for call in reply.calls:
        function = {"name": call["function"]["name"], "arguments": json.dumps(call["function"]["arguments"])}
        yield {"type": "function_call", "id": new_id("fc_"), "call_id": call["id"], "status": "completed"} | function


def _stream(answer: Json) -> Iterator[tuple[str, Json]]:
    blank: Json = {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    opening = {"response": answer | blank}
    yield from (("created", opening), ("in_progress", opening))
    for index, item in enumerate(answer["output"]):
        place = {"item_id": item["id"], "output_index": index}
        empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
        if item["type"] == "function_call":
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | {"arguments": item["arguments"], "name": item["name"]}
        elif item["type"] == "message":
            part = item["content"][0]
            place = place | {"content_index": 0}
            yield "content_part.added", place | {"part": part | {"text": ""}}
            yield "output_text.delta", place | {"delta": part["text"], "logprobs": []}
            yield "output_text.done", place | {"text": part["text"], "logprobs": []}
            yield "content_part.done", place | {"part": part}
        yield "output_item.done", {"output_index": index, "item": item}
    yield answer["status"], {"response": answer}
