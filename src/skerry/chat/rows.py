"""Chats, tools and template variables as data sets hold them."""

import json
from collections.abc import Mapping
from typing import Any

from skerry.chat.messages import is_chat, role_of, with_system
from skerry.errors import BadMessages
from skerry.records import Message

Row = Mapping[str, Any]

SHAREGPT_COLUMN = "conversations"
SHAREGPT_KEYS = {"from": "role", "value": "content"}


def as_chat(value: Any) -> Any:
    """A list of messages with the usual keys and roles. Anything else is returned as it is."""
    if not isinstance(value, list):
        return value
    return [_as_message(item) if isinstance(item, dict) else item for item in value]


def chat_in(row: Row, column: str) -> Any:
    """A column's value, as for `as_chat`. A ShareGPT chat also gets the system prompt that its row keeps apart."""
    value = row.get(column)
    chat = as_chat(value)
    is_sharegpt = is_chat(chat) and (column == SHAREGPT_COLUMN or not is_chat(value))
    system = row.get("system")
    return with_system(chat, system) if is_sharegpt and system and isinstance(system, str) else chat


def tools_of(row: Row) -> list[dict[str, Any]]:
    """The schemas in a row's column "tools", in OpenAI's form. A column that holds something else gives none."""
    tools = row.get("tools")
    if not isinstance(tools, list) or not all(map(_is_schema, tools)):
        return []
    return [_as_openai_tool(tool) for tool in tools]


def variables_of(row: Row) -> dict[str, object]:
    """The variables in a row's column "chat_template_kwargs"."""
    variables = row.get("chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise BadMessages(f'column "chat_template_kwargs" must be a JSON object, not {variables!r:.80}.')
    return {name: value for name, value in variables.items() if value is not None}


def _as_message(given: dict[str, Any]) -> Message:
    message = given
    if "role" not in given:
        message = {SHAREGPT_KEYS.get(str(key).casefold(), str(key).casefold()): value for key, value in given.items()}

    role = message.get("role")
    if not isinstance(role, str):
        return given
    if role.casefold() == "function_call" and (calls := _sharegpt_calls(message.get("content"))):
        return {"role": "assistant", "content": "", "tool_calls": calls}
    if isinstance(message.get("function_call"), dict) and not message.get("tool_calls"):  # OpenAI's older form
        message = dict(message)
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    return message if role_of(role) == role else message | {"role": role_of(role)}


def _sharegpt_calls(content: Any) -> list[dict[str, Any]]:
    """The calls of a message whose text is one call as JSON, or a list of them."""
    try:
        functions = json.loads(content)
    except TypeError, ValueError:
        return []
    return [
        {"type": "function", "function": each} for each in (functions if isinstance(functions, list) else [functions])
    ]


def _is_schema(tool: object) -> bool:
    if not isinstance(tool, dict):
        return False
    is_bare = isinstance(tool.get("name"), str) and not tool.keys().isdisjoint(
        {"parameters", "input_schema", "description"}
    )
    return is_bare or isinstance(tool.get("function"), dict)


def _as_openai_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool:
        return {"type": "function"} | tool
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}
