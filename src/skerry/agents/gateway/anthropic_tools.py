"""Schemas for the tools that Anthropic's clients run but send without one, since Claude knows them by heart."""

from skerry.agents.gateway.dialect import Function, Json

TEXT = {"type": "string"}
INTEGER = {"type": "integer"}
INTEGERS = {"type": "array", "items": INTEGER}
FILE_COMMANDS = ["view", "create", "str_replace", "insert"]
FILE_ARGUMENTS = {
    "path": TEXT,
    "view_range": INTEGERS | {"description": "For view: the first and the last line."},
    "file_text": TEXT | {"description": "For create."},
    "old_str": TEXT | {"description": "For str_replace: text that occurs exactly once."},
    "new_str": TEXT | {"description": "For str_replace."},
    "insert_line": INTEGER | {"description": "For insert: the line to insert after."},
    "insert_text": TEXT | {"description": "For insert."},
}
MOUSE_ACTIONS = ["left_click", "right_click", "double_click", "mouse_move", "scroll"]

# By the start of a tool's type: its description, its arguments, and those that are required.
CLIENT_TOOLS: dict[str, tuple[str, Json, list[str]]] = {
    "bash_": (
        "Run a command in a lasting shell, or restart it.",
        {"command": TEXT, "restart": {"type": "boolean"}},
        [],
    ),
    "text_editor_": (
        "View, create and edit text files.",
        {"command": TEXT | {"enum": FILE_COMMANDS}} | FILE_ARGUMENTS,
        ["command", "path"],
    ),
    "memory_": (
        "Keep notes in files under /memories.",
        {"command": TEXT | {"enum": [*FILE_COMMANDS, "delete", "rename"]}, "old_path": TEXT, "new_path": TEXT}
        | FILE_ARGUMENTS,
        ["command"],
    ),
    "computer_": (
        "Use the screen, the mouse and the keyboard.",
        {
            "action": TEXT | {"enum": ["screenshot", "type", "key", *MOUSE_ACTIONS]},
            "coordinate": INTEGERS | {"description": "x and y, in pixels."},
            "text": TEXT,
            "scroll_direction": TEXT | {"enum": ["up", "down", "left", "right"]},
            "scroll_amount": INTEGER,
        },
        ["action"],
    ),
}


def client_tool(tool: Json) -> Function | None:
    """The function for a tool such as `{"type": "bash_20250124", "name": "bash"}`, if it is one of these."""
    for kind, (description, properties, required) in CLIENT_TOOLS.items():
        if tool["type"].startswith(kind):
            if "display_width_px" in tool:
                description += f" The screen has {tool['display_width_px']} by {tool['display_height_px']} pixels."
            parameters = {"type": "object", "properties": properties, "required": required}
            return Function(name=tool["name"], description=description, parameters=parameters)
    return None
