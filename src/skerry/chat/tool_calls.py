"""Reading tool calls out of what the model wrote."""

import functools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json

from skerry.chat.messages import ToolCall
from skerry.chat.rendering import PROBE, Renderer, Tools
from skerry.config import AgentConfig
from skerry.errors import BadMessages, UsageError, first_line
from skerry.records import Message


class Tags(NamedTuple):
    """The text before and after a tool call. Either may be empty, as in Llama 3."""

    opening: str
    closing: str


USUAL_TAGS = Tags("<tool_call>", "</tool_call>")
BARE_CALL = re.compile(r'\s*\{\s*"(name|type)"')  # how a reply begins that is a call with no tags

PROBE_CALL = {"id": "c00000000", "type": "function", "function": {"name": PROBE, "arguments": {"a": 1}}}
# That call as JSON, alone or in a list, with the word before it and the word after it.
PROBE_CALL_IN_TAGS = re.compile(rf'(\S*?)\s*(?:\[\s*)?\{{\s*"name": ?"{PROBE}".*\}}\]?\s*(\S*)', re.DOTALL)


class MalformedCall(Exception):
    """A tool call that cannot be read. The message is short, and is meant for the model."""


class CallParser:
    """Turns a reply into an assistant's message with its tool calls.

    It uses transformers' response template, if the tokenizer or the settings have one. Otherwise a call is JSON between
    tags, which come from the settings or else from how the chat template writes a call.
    """

    def __init__(self, renderer: Renderer, config: AgentConfig) -> None:
        self._renderer = renderer
        self._given_tags = config.tool_call_tags

        self._response_template: dict[str, Any] | None = None
        if config.response_template:
            self._response_template = self._read_response_template(config.response_template)
        elif not config.tool_call_tags:
            self._response_template = getattr(renderer.tokenizer, "response_template", None)

    def check(self) -> None:
        """Raise `BadMessages` if no call could ever be read."""
        self.parse("", "", ())

    def parse(self, written: str, prompt: str, tools: Tools) -> Message:
        """The message for a reply to `prompt`. `written` has its special tokens, since those may be the tags."""
        if self._response_template is None:
            message, calls = self._parse_between_tags(written)
        else:
            message, calls = self._parse_by_template(written, prompt, tools)

        message["role"] = "assistant"
        message["content"] = self._renderer.without_special(message.get("content") or "")
        if calls:
            message["tool_calls"] = [_checked_call(call) for call in calls]
        return message

    def _read_response_template(self, file: str) -> dict[str, Any]:
        try:
            template = json.loads(Path(file).read_bytes())
            self._renderer.tokenizer.parse_response("", template, prefix="")  # to find its faults at the start
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise UsageError(f"agent.response_template: {file}: {error}") from None
        return template

    def _parse_by_template(self, written: str, prompt: str, tools: Tools) -> tuple[Message, list[object]]:
        """The message without its calls, and the calls as the model wrote them."""
        tokenizer = self._renderer.tokenizer
        try:
            message = tokenizer.parse_response(written, self._response_template, prefix=prompt, tools=list(tools))
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise MalformedCall(f"the tool call cannot be read ({first_line(error):.100})") from None

        calls = message.pop("tool_calls", None) or ()
        return message, [call.get("function", call) for call in calls]

    def _parse_between_tags(self, written: str) -> tuple[Message, list[object]]:
        """The message without its calls, and the calls as the model wrote them."""
        if self._tags.opening:
            content, *bodies = written.split(self._tags.opening)
        elif BARE_CALL.match(self._renderer.without_special(written)):
            content = ""
            bodies = [written]
        else:
            content = written
            bodies = []

        calls = [call for body in bodies for call in self._calls_in(body)]
        return {"role": "assistant", "content": content.rstrip() if calls else content}, calls

    def _calls_in(self, body: str) -> list[object]:
        """The call, or list of calls, in the text that follows an opening tag."""
        if self._tags.closing:
            body = body.partition(self._tags.closing)[0]
        try:
            parsed = from_json(self._renderer.without_special(body), allow_inf_nan=False)
        except ValueError as error:
            raise MalformedCall(f"the tool call is not valid JSON ({error})") from None
        return parsed if isinstance(parsed, list) and parsed else [parsed]

    @functools.cached_property
    def _tags(self) -> Tags:
        if self._given_tags:
            return Tags(*self._given_tags)

        written = self._renderer.probe({"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]})
        if PROBE not in written:  # the template does not write calls
            return USUAL_TAGS

        if closing_token := self._renderer.closing_token:
            written = written.partition(closing_token)[0]
        if match := PROBE_CALL_IN_TAGS.search(written):
            return Tags(match[1], match[2])
        raise BadMessages(
            "The chat template writes tool calls in a form other than JSON, and the tokenizer cannot parse them. "
            "Set agent.response_template."
        )


def _checked_call(written: object) -> ToolCall:
    """A call as the model wrote it, in OpenAI's form."""
    if not isinstance(written, dict) or not isinstance(written.get("name"), str):
        raise MalformedCall('a tool call must be a JSON object with "name" and "arguments"')

    arguments = written.get("arguments", written.get("parameters", {}))
    if not isinstance(arguments, dict):
        raise MalformedCall("a tool call's arguments must be a JSON object")
    return {"type": "function", "function": {"name": written["name"], "arguments": arguments}}
