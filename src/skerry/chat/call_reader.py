"""Finds out how one model writes tool calls, and reads them."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from skerry.chat import traits as probes
from skerry.chat.arguments import MalformedCall
from skerry.chat.messages import THINKING_KEYS, ToolCall
from skerry.chat.rendering import Renderer, Tools
from skerry.chat.tool_calls import SYNTAXES, USUAL_TAGS, JsonCalls, Syntax, checked_call
from skerry.chat.traits import Traits
from skerry.config import AgentConfig
from skerry.errors import BadMessages, UsageError, first_line

ResponseTemplate = dict[str, Any]  # in transformers' format

# The probe's call as JSON, alone or in a list, with the word before it and the word after it.
CALL_IN_TAGS = re.compile(rf'(\S*?)\s*(?:\[\s*)?\{{\s*"name": ?"{probes.TOOL_NAME}".*\}}\]?\s*(\S*)', re.DOTALL)


class TextAndCalls(NamedTuple):
    """What is left of a reply without its calls, and the calls."""

    text: str
    calls: list[ToolCall]
    reasoning: str = ""  # if a response template has found some


class CallReader:
    """Reads calls as the settings say, or else in the first syntax that gives back calls that the template wrote."""

    def __init__(self, renderer: Renderer, traits: Traits, config: AgentConfig) -> None:
        self._renderer = renderer
        self._traits = traits
        self._given: Syntax | ResponseTemplate | None = None
        if config.response_template:
            self._given = self._load_response_template(config.response_template)
        elif config.tool_call_tags:
            self._given = JsonCalls.between(*config.tool_call_tags)

    @functools.cached_property
    def syntax(self) -> Syntax | ResponseTemplate:
        """Raises `BadMessages` if no call could ever be read."""
        if self._given:
            return self._given
        own_template = getattr(self._renderer.tokenizer, "response_template", None)

        if not self._traits.calls_per_message:
            if USUAL_TAGS[0] in self._traits.prompt_with_tools:
                return JsonCalls.between(*USUAL_TAGS)
            cause = "does not show how the model is to write a call"
        else:
            for syntax in self._candidates():
                if self._round_trips(syntax):
                    return syntax
            cause = "writes tool calls in a form that Skerry cannot read"

        if own_template:
            return own_template
        raise BadMessages(f"The chat template {cause}. Set agent.tool_call_tags or agent.response_template.")

    @functools.cached_property
    def opening(self) -> re.Pattern[str] | None:
        """The start of a call."""
        return re.compile(self.syntax.opening) if isinstance(self.syntax, Syntax) else None

    def read(self, text: str, prompt: str, tools: Tools) -> TextAndCalls:
        """The calls in the part of a reply that is not thinking. Raises `MalformedCall`."""
        if isinstance(self.syntax, Syntax):
            found = TextAndCalls(*self.syntax.read(text, tools))
        else:
            found = self._read_by_template(self.syntax, text, prompt, tools)
        return found._replace(calls=_with_strings(found.calls, self._renderer.without_special))

    def _candidates(self) -> Iterator[Syntax]:
        yield from SYNTAXES
        if match := CALL_IN_TAGS.search(self._written_calls(1)):
            yield JsonCalls.between(match[1], match[2])

    def _round_trips(self, syntax: Syntax) -> bool:
        count = self._traits.calls_per_message
        try:
            _, calls = syntax.read(self._written_calls(count), probes.TOOLS)
        except MalformedCall:
            return False
        return [call["function"] for call in calls] == [
            call["function"] for call in probes.calling(count)["tool_calls"]
        ]

    def _written_calls(self, count: int) -> str:
        """The probe's calls as the template writes them, with no thinking before them and no end of the turn."""
        written = self._traits.written(probes.calling(count), probes.TOOLS)
        if closer := self._traits.closers.after_calls:
            written = written.partition(closer)[0]
        split = self._traits.layout.split(written)
        return split.text + split.calls

    def _load_response_template(self, file: str) -> ResponseTemplate:
        try:
            template = json.loads(Path(file).read_bytes())
            self._renderer.tokenizer.parse_response("", template, prefix="")  # to find its faults at the start
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise UsageError(f"agent.response_template: {file}: {error}") from None
        return template

    def _read_by_template(self, template: ResponseTemplate, text: str, prompt: str, tools: Tools) -> TextAndCalls:
        try:
            message = self._renderer.tokenizer.parse_response(text, template, prefix=prompt, tools=list(tools))
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise MalformedCall(f"the tool call cannot be read ({first_line(error):.100})") from None

        calls = [checked_call(call.get("function", call)) for call in message.get("tool_calls") or ()]
        reasoning = next(filter(None, map(message.get, THINKING_KEYS)), "")
        return TextAndCalls(message.get("content") or "", calls, reasoning)


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A JSON value with each of its strings changed."""
    if isinstance(value, dict):
        return {change(key): _with_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
