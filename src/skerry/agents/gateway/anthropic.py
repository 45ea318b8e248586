"""Anthropic's /v1/messages."""

import json
from collections.abc import Iterator

from pydantic import Field, PositiveInt

from skerry.agents.gateway.dialect import Dialect, Event, Function, Json, Question, StopStrings, new_id, thinking_of
from skerry.agents.session import Reply
from skerry.errors import ContextOverflow
from skerry.records import Message

ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
}


class Tool(Function):
    parameters: Json = Field(alias="input_schema")


class MessagesRequest(Dialect):
    messages: list[Json]
    system: str | list[Json] | None = None
    tools: list[Tool] | None = None
    tool_choice: Json | None = None
    max_tokens: PositiveInt | None = None
    stop_sequences: StopStrings | None = None

    def question(self, earlier: dict[str, list[Message]]) -> Question:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        messages += [message for given in self.messages for message in _translate(given)]
        tools = [tool.as_tool() for tool in self.tools or () if (self.tool_choice or {}).get("type") != "none"]
        return Question(messages, tools, self.max_tokens, self.stop_sequences or [])

    def answer(self, reply: Reply, model: str, earlier: dict[str, list[Message]]) -> Json:
        turn = reply.sampled.turn
        text = reply.sampled.message["content"]
        content: list[Json] = []
        if thinking := thinking_of(reply):
            content.append({"type": "thinking", "thinking": thinking, "signature": ""})
        if text or not reply.calls:
            content.append({"type": "text", "text": text})
        for call in reply.calls:
            function = call["function"]
            content.append(
                {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}
            )
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": content,
            "stop_reason": _stop_reason(reply),
            "stop_sequence": reply.stop_string,
            "usage": {"input_tokens": len(turn.context), "output_tokens": len(turn.ids)},
        }

    def events(self, answer: Json) -> Iterator[Event]:
        return ((name, {"type": name} | data) for name, data in _stream(answer))


def anthropic_error(status: int, error: Exception) -> Json:
    message = str(error)
    if isinstance(error, ContextOverflow):
        message = f"prompt is too long: {error.tokens} tokens > {error.limit - 1} maximum"
    return {"type": "error", "error": {"type": ERROR_TYPES.get(status, "api_error"), "message": message}}


def _stop_reason(reply: Reply) -> str:
    if reply.calls:
        return "tool_use"
    if reply.stop_string:
        return "stop_sequence"
    return "max_tokens" if reply.sampled.turn.finish == "length" else "end_turn"


def _translate(given: Json) -> Iterator[Message]:
    """One of Anthropic's messages as a template's. A tool's result, a block there, becomes a message of its own."""
    if isinstance(given["content"], str):
        yield {"role": given["role"], "content": given["content"]}
        return
    message: Message = {"role": given["role"], "content": [], "tool_calls": []}
    for block in given["content"]:
        if block["type"] == "tool_result":
            result = block.get("content") or ""
            content = result if isinstance(result, str) else list(map(_part, result))
            yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": content}
        elif block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": block["input"]}
            message["tool_calls"].append({"id": block["id"], "function": function})
        elif block["type"] == "thinking":
            message["reasoning_content"] = block["thinking"]
        else:
            message["content"].append(_part(block))
    if message["content"] or given["role"] == "assistant":
        yield message


def _part(block: Json) -> Json:
    if block["type"] != "image":
        return block
    source = block["source"]
    return {"type": "image", "url": f"data:;base64,{source['data']}" if "data" in source else source["url"]}


def _stream(answer: Json) -> Iterator[tuple[str, Json]]:
    ending = {key: answer[key] for key in ("stop_reason", "stop_sequence")}
    usage = answer["usage"] | {"output_tokens": 0}
    yield "message_start", {"message": answer | dict.fromkeys(ending) | {"content": [], "usage": usage}}
    for index, block in enumerate(answer["content"]):
        if (kind := block["type"]) == "tool_use":
            empty: Json = {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        else:
            empty = {kind: ""}
            delta = {"type": f"{kind}_delta", kind: block[kind]}
        yield "content_block_start", {"index": index, "content_block": block | empty}
        yield "content_block_delta", {"index": index, "delta": delta}
        yield "content_block_stop", {"index": index}
    yield "message_delta", {"delta": ending, "usage": answer["usage"]}
    yield "message_stop", {}
