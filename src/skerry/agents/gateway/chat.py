"""OpenAI's /v1/chat/completions."""

import json
import time
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, field_validator

from skerry.agents.gateway.dialect import Dialect, Event, Function, Json, Question, StopStrings, new_id, thinking_of
from skerry.agents.session import Reply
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

    _one_or_many = field_validator("stop", mode="before")(lambda stop: [stop] if isinstance(stop, str) else stop)

    def question(self, earlier: dict[str, list[Message]]) -> Question:
        tools = [tool.function.as_tool() for tool in self.tools or () if self.tool_choice != "none"]
        return Question(self.messages, tools, self.max_completion_tokens or self.max_tokens, self.stop or [])

    def answer(self, reply: Reply, model: str, earlier: dict[str, list[Message]]) -> Json:
        turn = reply.sampled.turn
        content = reply.sampled.message["content"]
        message: Json = {"role": "assistant", "content": content or (None if reply.calls else "")}
        if thinking := thinking_of(reply):
            message["reasoning_content"] = thinking
        if reply.calls:
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
                for call in reply.calls
            ]
        finish = "tool_calls" if reply.calls else turn.finish
        read, written = len(turn.context), len(turn.ids)
        return {
            "id": new_id("chatcmpl-"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": model,
            "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": finish}],
            "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        }

    def events(self, answer: Json) -> Iterator[Event]:
        (choice,) = answer["choices"]
        head = {key: answer[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
        yield None, head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield None, head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
        if (self.stream_options or {}).get("include_usage"):
            yield None, head | {"choices": [], "usage": answer["usage"]}
        yield None, "[DONE]"
