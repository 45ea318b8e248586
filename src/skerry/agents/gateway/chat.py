"""OpenAI's /v1/chat/completions."""

import json
import time
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, field_validator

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
from skerry.errors import BadMessages
from skerry.records import Message


class Tool(BaseModel):
    type: Literal["function"]
    function: Function


class ChatRequest(Dialect):
    messages: list[Json]
    tools: list[Tool] | None = None
    tool_choice: Any = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: StopStrings | None = None
    n: Literal[1] | None = None
    stream_options: Json | None = None
    parallel_tool_calls: bool | None = None
    response_format: Json | None = None
    reasoning_effort: str | None = None
    logprobs: bool | None = None
    top_logprobs: Literal[0] | None = None
    functions: list[Function] | None = None  # this and the next are the older forms of tools and tool_choice
    function_call: Any = None

    _one_or_many = field_validator("stop", mode="before")(lambda stop: [stop] if isinstance(stop, str) else stop)

    def question(self, memory: Memory) -> Question:
        functions = [*(tool.function for tool in self.tools or ()), *(self.functions or ())]
        choice = self.tool_choice or self.function_call or "auto"
        tools = [function.as_tool() for function in functions if choice != "none"]

        messages = with_format(list(map(_with_tool_calls, self.messages)), self.response_format)
        if choice not in ("auto", "none"):
            messages = with_forced_call(messages, tools, _chosen_name(choice))
        return Question(
            messages,
            tools,
            self.max_completion_tokens or self.max_tokens,
            self.stop or [],
            variables=self.chat_template_kwargs or {},
            wishes={"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {},
            has_one_call_at_most=self.parallel_tool_calls is False or bool(self.functions),
            wants_logprobs=bool(self.logprobs),
        )

    def answer(self, said: Said, model: str, memory: Memory) -> Json:
        turn = said.turn
        message: Json = {"role": "assistant", "content": said.text or (None if said.calls else "")}
        if said.thinking:
            message["reasoning_content"] = said.thinking

        finish: str = turn.finish
        calls = [
            call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
            for call in said.calls
        ]
        if calls:
            finish = "function_call" if self.functions else "tool_calls"
            message[finish] = calls[0]["function"] if self.functions else calls

        read, written = len(turn.context), len(turn.ids)
        return {
            "id": new_id("chatcmpl-"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": model,
            "choices": [{"index": 0, "message": message, "logprobs": _logprobs(said), "finish_reason": finish}],
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        }

    def events(self, answer: Json) -> Iterator[Event]:
        (choice,) = answer["choices"]
        head = {key: answer[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
        yield (
            None,
            head | {"choices": [{"index": 0, "delta": delta, "logprobs": choice["logprobs"], "finish_reason": None}]},
        )
        yield None, head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
        if (self.stream_options or {}).get("include_usage"):
            yield None, head | {"choices": [], "usage": answer["usage"]}
        yield None, "[DONE]"


def _with_tool_calls(message: Json) -> Message:
    """The message with a call of the older form in today's."""
    if not message.get("function_call"):
        return message
    return message | {"function_call": None, "tool_calls": [{"id": "c00000000", "function": message["function_call"]}]}


def _chosen_name(choice: Any) -> str | None:
    """The tool that a forced choice names, if it names one."""
    if choice == "required":
        return None
    name = choice.get("function", choice).get("name") if isinstance(choice, dict) else None
    if not name:
        raise BadMessages(f"tool_choice: the gateway cannot honour {choice!r:.80}.")
    return str(name)


def _logprobs(said: Said) -> Json | None:
    """Those of all the sampled tokens, thinking and tool calls included."""
    if said.tokens is None:
        return None
    pairs = zip(said.tokens, said.turn.logprobs, strict=True)
    return {
        "content": [{"token": token, "logprob": logprob, "bytes": None, "top_logprobs": []} for token, logprob in pairs]
    }
