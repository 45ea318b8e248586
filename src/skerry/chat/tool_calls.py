"""The syntaxes in which models write tool calls. To add one, list it in `SYNTAXES`."""

import abc
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from skerry.chat import arguments
from skerry.chat.arguments import MalformedCall, Schema
from skerry.chat.messages import ToolCall
from skerry.chat.rendering import Tools

Call = object  # as the model wrote it. If it is sound, a dict with a name and arguments
Parameters = Mapping[str, Mapping[str, Schema]]  # by tool, the schema of each of its parameters

ARGUMENT_KEYS = ("arguments", "parameters", "args")
BARE_CALL = r'\A\s*(?=\{\s*"(?:name|type)")'  # how a reply begins that is a call with no tags


@dataclass(frozen=True)
class Syntax(abc.ABC):
    """One way to write calls. `opening` is a regular expression for the start of one."""

    name: str
    opening: str

    def read(self, text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        """The text without its calls, and the calls. Raises `MalformedCall`."""
        functions = [tool.get("function", tool) for tool in tools]
        parameters = {each.get("name"): (each.get("parameters") or {}).get("properties") or {} for each in functions}

        opening = re.compile(self.opening)
        texts: list[str] = []
        calls: list[Call] = []
        at = 0
        while match := opening.search(text, at):
            texts.append(text[at : match.start()])
            found, at = self._read_from(text, match.end(), parameters)
            calls += found
        if not texts:
            return text, []

        around = filter(None, map(str.strip, [*texts, text[at:]]))
        return "\n".join(around), [checked_call(call) for call in calls]

    @abc.abstractmethod
    def _read_from(self, text: str, at: int, parameters: Parameters) -> tuple[list[Call], int]:
        """The calls that follow an opening, and where they end."""


@dataclass(frozen=True)
class JsonCalls(Syntax):
    """A JSON object with the name and the arguments, or a list of those."""

    closing: str

    @classmethod
    def between(cls, opening: str, closing: str) -> JsonCalls:
        """The syntax with these tags. Either may be empty, as in Llama 3."""
        return cls("JSON", re.escape(opening) or BARE_CALL, closing)

    def _read_from(self, text: str, at: int, parameters: Parameters) -> tuple[list[Call], int]:
        value, end = _json_at(text, at, self.closing, self.opening)
        return value if isinstance(value, list) and value else [value], end


@dataclass(frozen=True)
class NameThenJson(Syntax):
    """A `head` that captures the name, and then the arguments as JSON."""

    head: str
    closing: str

    def _read_from(self, text: str, at: int, parameters: Parameters) -> tuple[list[Call], int]:
        head = _expect(self.head, text, at, "the tool's name")
        value, end = _json_at(text, head.end(), self.closing, self.opening)
        return [{"name": head[1], "arguments": value}], end


@dataclass(frozen=True)
class TaggedArguments(Syntax):
    """Each argument has tags of its own, and its value is not quoted. All fields are regular expressions.

    `head` captures the tool's name. `argument` captures a `key`, and may capture as `is_text` that it is a string.
    """

    head: str
    argument: str
    value_end: str
    call_end: str

    def _read_from(self, text: str, at: int, parameters: Parameters) -> tuple[list[Call], int]:
        head = _expect(self.head, text, at, "the tool's name")
        name = head[1].strip()
        schemas = parameters.get(name, {})

        # A value may hold its own closing tag, so only one that the call goes on after counts.
        next_argument = re.sub(r"\(\?P<\w+>", "(?:", self.argument)
        value_end = re.compile(rf"{self.value_end}(?=\s*+(?:{next_argument}|{self.call_end}))")
        argument = re.compile(rf"\s*+{self.argument}")

        values: dict[str, object] = {}
        at = head.end()
        while start := argument.match(text, at):
            end = value_end.search(text, start.end())
            if end is None:
                raise MalformedCall(f"the argument {start['key']!r:.80} of the tool call is never closed")
            key = start["key"].strip()
            value = text[start.end() : end.start()]
            is_text = start.groupdict().get("is_text")
            values[key] = value if is_text else arguments.typed(value, schemas.get(key))
            at = end.end()

        end = _expect(self.call_end, text, at, "an argument or its closing tag")
        return [{"name": name, "arguments": values}], end.end()


@dataclass(frozen=True)
class PythonCalls(Syntax):
    """Calls as Python writes them, up to a `closing` tag."""

    closing: str

    def _read_from(self, text: str, at: int, parameters: Parameters) -> tuple[list[Call], int]:
        body, end = _up_to(self.closing, arguments.PYTHON_STRING, text, at)
        calls: list[Call] = [*arguments.read_python_calls(body)]
        return calls or [None], end


@dataclass(frozen=True)
class GemmaCalls(Syntax):
    """`call:name{key:value}`, up to a `closing` tag."""

    closing: str

    def _read_from(self, text: str, at: int, parameters: Parameters) -> tuple[list[Call], int]:
        head = _expect(r"call:([^\s{]+)\s*", text, at, "the tool's name")
        body, end = _up_to(self.closing, arguments.GEMMA_STRING, text, head.end())
        return [{"name": head[1], "arguments": arguments.read_gemma(body)}], end


USUAL_TAGS = ("<tool_call>", "</tool_call>")
DSML = "\uff5cDSML\uff5c ?"

SYNTAXES: tuple[Syntax, ...] = (
    TaggedArguments(
        "Qwen's XML",
        opening=r"<tool_call>|(?=<function=)",  # Qwen3-Coder sometimes leaves the outer tag out
        head=r"<function=([^>\n]+)>",
        argument=r"<parameter=(?P<key>[^>\n]+)>\n?",
        value_end=r"\n?</parameter>",
        call_end=r"</function>(?:\s*</tool_call>)?",
    ),
    TaggedArguments(
        "arg_key and arg_value",
        opening=r"<tool_call>",
        head=r"([\w.:-]+)",
        argument=r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>",
        value_end=r"</arg_value>",
        call_end=r"</tool_call>",
    ),
    TaggedArguments(
        "DSML",
        opening=rf"<{DSML}(?:\w+_)?calls>|(?=<{DSML}invoke )",
        head=rf'<{DSML}invoke name="([^"]+)">',
        argument=rf'<{DSML}parameter name="(?P<key>[^"]+)" string="(?:(?P<is_text>true)|false)">',
        value_end=rf"</{DSML}parameter>",
        call_end=rf"</{DSML}invoke>(?:\s*</{DSML}(?:\w+_)?calls>)?",
    ),
    TaggedArguments(
        "ATEM",
        opening=r"<atem:function_calls>|(?=<atem:invoke )",
        head=r'<atem:invoke name="([^"]+)">',
        argument=r'<atem:parameter name="(?P<key>[^"]+)">',
        value_end=r"</atem:parameter>",
        call_end=r"</atem:invoke>(?:\s*</atem:function_calls>)?",
    ),
    TaggedArguments(
        "MiniCPM's XML",
        opening=r"(?=<function name=)",
        head=r'<function name="([^"]+)">',
        argument=r'<param name="(?P<key>[^"]+)">(?P<is_text><!\[CDATA\[)?',
        value_end=r"(?:\]\]>)?</param>",
        call_end=r"</function>",
    ),
    NameThenJson("harmony", r"<\|start\|>to=", head=r"(?:functions\.)?([^<]+)<\|message\|>", closing="<|call|>"),
    NameThenJson("Mistral's", r"\[TOOL_CALLS\]", head=r"([^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]", closing=""),
    PythonCalls("Python", r"<\|tool_call_start\|>", closing="<|tool_call_end|>"),
    PythonCalls("Python", r"<function_calls>", closing="</function_calls>"),
    GemmaCalls("Gemma's", r"<\|tool_call>", closing="<tool_call|>"),
    JsonCalls.between("<|content_invoke_tool_json|>", "<|end_message|>"),
    JsonCalls.between(*USUAL_TAGS),
)


def checked_call(written: Call) -> ToolCall:
    """A call as the model wrote it, in OpenAI's form."""
    if not isinstance(written, dict) or not isinstance(written.get("name"), str):
        raise MalformedCall('a tool call must be a JSON object with "name" and "arguments"')

    given: object = next((written[key] for key in ARGUMENT_KEYS if key in written), {})
    if not isinstance(given, dict):
        raise MalformedCall("a tool call's arguments must be a JSON object")
    return {"type": "function", "function": {"name": written["name"], "arguments": given}}


def _expect(pattern: str, text: str, at: int, what: str) -> re.Match[str]:
    match = re.compile(rf"\s*+(?:{pattern})").match(text, at)
    if match is None:
        raise MalformedCall(f"the tool call needs {what} before {text[at : at + 40]!r}")
    return match


def _json_at(text: str, at: int, closing: str, next_opening: str) -> tuple[object, int]:
    """The JSON value that begins at `at`, and where its closing tag ends. Tags within its strings are only text."""
    start = _expect("", text, at, "JSON").end()
    try:
        _, value_end = json.JSONDecoder().raw_decode(text, start)
    except ValueError, RecursionError:
        value_end = start  # reading it then names the fault

    ends = [re.escape(closing)] if closing else []
    end = re.compile("|".join([*ends, f"(?={next_opening})", r"\Z"])).search(text, value_end)
    assert end is not None
    return arguments.read_json(text[start : end.start()]), end.end()


def _up_to(closing: str, string: str, text: str, at: int) -> tuple[str, int]:
    """The text before the first `closing` that is in no `string`, and where that tag ends."""
    for match in re.compile(rf"{string}|{re.escape(closing)}", re.DOTALL).finditer(text, at):
        if match[0] == closing:
            return text[at : match.start()], match.end()
    return text[at:], len(text)
