"""Anthropic's /v1/messages."""

import json
from collections.abc import Iterator

from pydantic import PositiveInt

from skerry.agents.gateway.anthropic_tools import client_tool
from skerry.agents.gateway.dialect import (
    Dialect,
    Event,
    Function,
    Json,
    Memory,
    Question,
    Said,
    StopStrings,
    new_id,
    with_forced_call,
    with_format,
)
from skerry.errors import BadMessages, ContextOverflow
from skerry.records import Message

BILLING_HEADER = "x-anthropic-billing-header"  # Claude Code puts it before the system prompt, and it changes

ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
}


class MessagesRequest(Dialect):
    messages: list[Json]
    system: str | list[Json] | None = None
    tools: list[Json] | None = None
    tool_choice: Json | None = None
    max_tokens: PositiveInt | None = None
    stop_sequences: StopStrings | None = None
    thinking: Json | None = None
    output_config: Json | None = None
    output_format: Json | None = None
    context_management: Json | None = None

    def question(self, memory: Memory) -> Question:
        self._check_context_edits()
        system = _without_billing_header(self.system)
        messages = [{"role": "system", "content": system}] if system else []
        messages += [message for given in self.messages for message in _translate(given)]
        messages = with_format(messages, self.output_format or (self.output_config or {}).get("format"))

        choice = self.tool_choice or {}
        offered = [(tool, _as_function(tool)) for tool in self.tools or () if choice.get("type") != "none"]
        tools = [function.as_tool() for _, function in offered if function]
        if choice.get("type") in ("any", "tool"):
            messages = with_forced_call(messages, tools, choice.get("name"))
        return Question(
            messages,
            tools,
            self.max_tokens,
            self.stop_sequences or [],
            variables=self.chat_template_kwargs or {},
            wishes=self._wishes(),
            hosted_tools=[tool["type"] for tool, function in offered if not function],
            has_one_call_at_most=bool(choice.get("disable_parallel_tool_use")),
        )

    def answer(self, said: Said, model: str, memory: Memory) -> Json:
        turn = said.turn
        content: list[Json] = []
        if said.thinking:
            content.append({"type": "thinking", "thinking": said.thinking, "signature": ""})
        if said.text or not said.calls:
            content.append({"type": "text", "text": said.text})
        for call in said.calls:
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
            "stop_reason": _stop_reason(said),
            "stop_sequence": said.stop_string,
            "usage": {"input_tokens": len(turn.context), "output_tokens": len(turn.ids)},
        }

    def events(self, answer: Json) -> Iterator[Event]:
        return ((name, {"type": name} | data) for name, data in _stream(answer))

    def waiting_event(self, model: str) -> Event:
        return "ping", {"type": "ping"}

    def error_event(self, error: Exception) -> Event:
        return "error", anthropic_error(500, error)

    def _wishes(self) -> Json:
        wishes = {"enable_thinking": self.thinking["type"] != "disabled"} if self.thinking else {}
        effort = (self.output_config or {}).get("effort")
        return wishes | {"reasoning_effort": effort} if effort else wishes

    def _check_context_edits(self) -> None:
        """The gateway edits no history, so it takes only an edit that keeps everything, as Claude Code's does."""
        for edit in (self.context_management or {}).get("edits", ()):
            if edit.get("keep") not in ("all", {"type": "all"}):
                raise BadMessages(f"context_management: the gateway cannot make the edit {edit.get('type')!r:.80}.")


def anthropic_error(status: int, error: Exception) -> Json:
    message = str(error)
    if isinstance(error, ContextOverflow):
        message = f"prompt is too long: {error.tokens} tokens > {error.limit - 1} maximum"
    return {"type": "error", "error": {"type": ERROR_TYPES.get(status, "api_error"), "message": message}}


def _stop_reason(said: Said) -> str:
    if said.calls:
        return "tool_use"
    if said.stop_string:
        return "stop_sequence"
    return "max_tokens" if said.turn.finish == "length" else "end_turn"


def _without_billing_header(system: str | list[Json] | None) -> str | list[Json] | None:
    if isinstance(system, str):
        return system.partition("\n")[2] if system.startswith(BILLING_HEADER) else system
    return [block for block in system or () if not block.get("text", "").startswith(BILLING_HEADER)]


def _as_function(tool: Json) -> Function | None:
    """A tool that the client runs. None for one that only Anthropic's servers do."""
    if tool.get("type") in (None, "custom"):
        return Function(name=tool["name"], description=tool.get("description"), parameters=tool["input_schema"])
    return client_tool(tool)


def _translate(given: Json) -> Iterator[Message]:
    """One of Anthropic's messages as a template's. A tool's result, a block there, becomes a message of its own."""
    if isinstance(given["content"], str):
        yield {"role": given["role"], "content": given["content"]}
        return
    message: Message = {"role": given["role"], "content": [], "tool_calls": []}
    for block in given["content"]:
        if block["type"] == "tool_result":
            yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": _result(block)}
        elif block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": block["input"]}
            message["tool_calls"].append({"id": block["id"], "function": function})
        elif block["type"] == "thinking":
            message["reasoning_content"] = block["thinking"]
        else:
            message["content"] += _block_parts(block)
    if message["content"] or given["role"] == "assistant":
        yield message


def _parts(blocks: str | list[Json]) -> list[Json]:
    """Text, images and documents, as a message's parts."""
    if isinstance(blocks, str):
        return [{"type": "text", "text": blocks}]
    return [part for block in blocks for part in _block_parts(block)]


def _block_parts(block: Json) -> list[Json]:
    source = block.get("source", {})
    match block["type"]:
        case "image":
            return [{"type": "image", "url": f"data:;base64,{source['data']}" if "data" in source else source["url"]}]
        case "tool_reference":
            return _parts(f"The tool {block['tool_name']} is available.")
        case "document" if source["type"] in ("text", "content"):
            headings = [part for key in ("title", "context") if block.get(key) for part in _parts(block[key])]
            return headings + _parts(source["data"] if source["type"] == "text" else source["content"])
        case "document":
            raise BadMessages("The model cannot read a PDF or a file by its id. Send the document's text.")
    return [block]


def _result(block: Json) -> list[Json]:
    """A tool's result. No chat template has a flag for errors, so its text says that it is one."""
    parts = _parts(block.get("content") or [])
    says_so = bool(parts) and "error" in parts[0].get("text", "")[:20].lower()
    return _parts("Error:") + parts if block.get("is_error") and not says_so else parts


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
