"""Reading tool calls out of what the model wrote."""

import functools
import json
import re
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from skerry.chat.rendering import PROBE, Renderer, Tools
from skerry.config import AgentConfig
from skerry.errors import BadMessages, UsageError, first_line
from skerry.records import Message

USUAL_TAGS = ("<tool_call>", "</tool_call>")


class Malformed(Exception):
    """The message is short, and is meant for the model."""


class CallParser:
    """By a response template if there is one. If not, a call is JSON between tags, which the chat template shows."""

    def __init__(self, renderer: Renderer, config: AgentConfig) -> None:
        self._renderer, self._given_tags = renderer, config.tool_call_tags
        self._template = None if config.tool_call_tags else getattr(renderer.tokenizer, "response_template", None)
        if config.response_template:
            try:
                self._template = json.loads(Path(config.response_template).read_bytes())
                renderer.tokenizer.parse_response("", self._template, prefix="")
            except (OSError, ValueError, TypeError, KeyError) as error:
                raise UsageError(f"agent.response_template: {config.response_template}: {error}") from None

    def check(self) -> None:
        """Raises if no call could ever be read."""
        self.parse("", "", ())

    def parse(self, written: str, prompt: str, tools: Tools) -> Message:
        """`written` has its special tokens, which may be the tags."""
        if self._template is None:
            content, calls = self._between_tags(written)
            message = {"role": "assistant", "content": content}
        else:
            try:
                message = self._renderer.tokenizer.parse_response(
                    written, self._template, prefix=prompt, tools=list(tools)
                )
            except (ValueError, TypeError, KeyError, RecursionError) as error:
                raise Malformed(f"the tool call cannot be read ({first_line(error):.100})") from None
            calls = [call.get("function", call) for call in message.pop("tool_calls", None) or ()]
        message |= {"role": "assistant", "content": self._renderer.without_special(message.get("content") or "")}
        return message | {"tool_calls": list(map(_checked, calls))} if calls else message

    def _between_tags(self, written: str) -> tuple[str, list[Any]]:
        opening, closing = self._tags
        if opening:
            content, *bodies = written.split(opening)
        else:
            is_call = re.match(r'\s*\{\s*"(name|type)"', self._renderer.without_special(written))
            content, bodies = ("", [written]) if is_call else (written, [])
        calls = []
        for body in bodies:
            try:
                parsed = from_json(
                    self._renderer.without_special(body.split(closing)[0] if closing else body), allow_inf_nan=False
                )
            except ValueError as error:
                raise Malformed(f"the tool call is not valid JSON ({error})") from None
            calls += parsed if isinstance(parsed, list) and parsed else [parsed]
        return content.rstrip() if calls else content, calls

    @functools.cached_property
    def _tags(self) -> tuple[str, str]:
        if self._given_tags:
            return self._given_tags[0], self._given_tags[1]
        call = {"id": "c00000000", "type": "function", "function": {"name": PROBE, "arguments": {"a": 1}}}
        written = self._renderer.probe({"role": "assistant", "content": "", "tool_calls": [call]})
        if PROBE not in written:
            return USUAL_TAGS
        written = written.partition(self._renderer.closing_token or "\0")[0]
        if match := re.search(rf'(\S*?)\s*(?:\[\s*)?\{{\s*"name": ?"{PROBE}".*\}}\]?\s*(\S*)', written, re.DOTALL):
            return match[1], match[2]
        raise BadMessages(
            "The chat template writes tool calls in a form other than JSON, and the tokenizer cannot parse them. "
            "Set agent.response_template."
        )


def _checked(call: Any) -> dict[str, Any]:
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        raise Malformed('a tool call must be a JSON object with "name" and "arguments"')
    arguments = call.get("arguments", call.get("parameters", {}))
    if not isinstance(arguments, dict):
        raise Malformed("a tool call's arguments must be a JSON object")
    return {"type": "function", "function": {"name": call["name"], "arguments": arguments}}
