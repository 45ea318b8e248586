"""The Responses API's kinds of tool, as the plain functions that a chat template can show."""

import json
from dataclasses import dataclass

from skerry.agents.gateway.dialect import Function, Json, new_id
from skerry.chat.messages import ToolCall

USUAL_NAMESPACE = "functions"
CUSTOM_INPUT = "input"  # the one argument of a tool that takes free text


@dataclass(frozen=True)
class ClientTool:
    """A tool that the client runs, and the function that stands for it."""

    function: Function
    name: str
    namespace: str | None = None
    is_custom: bool = False

    def call_item(self, call: ToolCall) -> Json:
        """The output item for the model's call."""
        item = {"call_id": call["id"], "name": self.name, "status": "completed"}
        if self.namespace:
            item["namespace"] = self.namespace

        arguments = call["function"]["arguments"]
        if not self.is_custom:
            return item | {"type": "function_call", "id": new_id("fc_"), "arguments": json.dumps(arguments)}
        text = arguments.get(CUSTOM_INPUT)
        text = text if isinstance(text, str) else json.dumps(arguments)
        return item | {"type": "custom_tool_call", "id": new_id("ctc_"), "input": text}


class ToolTable:
    """A request's tools. `hosted` are the types of those that come with no schema, such as web search."""

    def __init__(self, tools: list[Json]) -> None:
        self.by_function: dict[str, ClientTool] = {}
        self.hosted: list[str] = []
        for tool in tools:
            if tool["type"] != "namespace":
                self._add(tool, None)
                continue
            for member in tool["tools"]:
                description = "\n".join(filter(None, (tool.get("description"), member.get("description"))))
                self._add(member | {"description": description}, tool["name"])

    def call_item(self, call: ToolCall) -> Json:
        """A call of a tool that does not exist is passed on, for the client to answer with an error."""
        name = call["function"]["name"]
        return self.by_function.get(name, ClientTool(Function(name=name), name)).call_item(call)

    def _add(self, tool: Json, namespace: str | None) -> None:
        if tool["type"] not in ("function", "custom"):
            self.hosted.append(tool["type"])
            return
        is_custom = tool["type"] == "custom"
        name = function_name(tool["name"], namespace)
        parameters = _custom_parameters(tool) if is_custom else tool.get("parameters")
        function = Function(name=name, description=tool.get("description"), parameters=parameters)
        self.by_function[name] = ClientTool(function, tool["name"], namespace, is_custom)


def function_name(name: str, namespace: str | None) -> str:
    """What the model calls a tool."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace and namespace != USUAL_NAMESPACE else name


def call_in(item: Json) -> ToolCall:
    """The call that an input item reports."""
    arguments = {CUSTOM_INPUT: item["input"]} if item["type"] == "custom_tool_call" else item["arguments"]
    name = function_name(item["name"], item.get("namespace"))
    return {"id": item["call_id"], "function": {"name": name, "arguments": arguments}}


def _custom_parameters(tool: Json) -> Json:
    description = "The tool's whole input, as plain text."
    grammar = tool.get("format") or {}
    if "definition" in grammar:
        description += f" It must follow this {grammar.get('syntax', '')} grammar:\n{grammar['definition']}"
    properties = {CUSTOM_INPUT: {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": [CUSTOM_INPUT]}
