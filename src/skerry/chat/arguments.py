"""A tool call's arguments, from the notations in which models write them."""

import ast
import json
import re
from collections.abc import Mapping

from pydantic_core import from_json

Arguments = dict[str, object]
Schema = Mapping[str, object]  # a JSON schema

JSON_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
CONSTANTS = {"true": True, "false": False, "null": None}  # JSON's, which templates mix with Python's

PYTHON_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
GEMMA_STRING = r'<\|"\|>(?P<string>.*?)<\|"\|>'
GEMMA_ITEM = re.compile(rf'{GEMMA_STRING}|(?<=[{{,])\s*+(?P<key>[^{{}}\[\]:,<"]++):|(?P<none>\bNone\b)', re.DOTALL)

LITERAL_ERRORS = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


class MalformedCall(Exception):
    """A tool call that cannot be read. The message is short, and is meant for the model."""


def read_json(text: str) -> object:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise MalformedCall(f"the tool call is not valid JSON ({error})") from None


def typed(text: str, schema: object) -> object:
    """The value of an argument that was written with no quotes, so that only its schema tells `1` from `"1"`.

    Text that does not have the schema's type stays text, for the tool to refuse.
    """
    allowed = _allowed_types(schema)
    if allowed == {"string"}:
        return text
    try:
        value = _literal(_parse_python(text.strip())) if not _is_json(text) else from_json(text)
    except LITERAL_ERRORS:
        return text

    if isinstance(value, str):
        return text
    has_other_type = "string" in allowed and not allowed & JSON_TYPES[type(value)]
    return text if has_other_type else value


def read_python_calls(text: str) -> list[dict[str, object]]:
    """Calls such as `f(a=1)`, in a list or on a line each. Nothing is run."""
    # Some templates leave the line breaks in a string unescaped.
    escaped = re.sub(PYTHON_STRING, lambda string: string[0].replace("\n", r"\n"), text.strip(), flags=re.DOTALL)
    try:
        calls: list[dict[str, object]] = []
        for statement in ast.parse(escaped).body:
            value = statement.value if isinstance(statement, ast.Expr) else None
            calls += map(_python_call, value.elts if isinstance(value, ast.List) else [value])
    except LITERAL_ERRORS as error:
        raise MalformedCall(f"the tool call is not a Python call with literal arguments ({error!s:.100})") from None
    return calls


def read_gemma(text: str) -> object:
    """Gemma's notation: JSON with bare keys, and with its own quotes around strings that are not escaped."""

    def as_json(item: re.Match[str]) -> str:
        if item["key"] is not None:
            return json.dumps(item["key"].strip()) + ":"
        return json.dumps(item["string"])  # "null" for None

    return read_json(GEMMA_ITEM.sub(as_json, text))


def _is_json(text: str) -> bool:
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError:
        return False
    return True


def _allowed_types(schema: object) -> set[str]:
    """The JSON types that a schema names. With none, any value will do."""
    if not isinstance(schema, Mapping):
        return set()
    stated = schema.get("type") or []
    allowed = {str(name) for name in (stated if isinstance(stated, list) else [stated])}
    for keyword in ("anyOf", "oneOf"):
        if isinstance(options := schema.get(keyword), list):
            allowed.update(*(_allowed_types(option) or {"object"} for option in options))
    if not allowed and isinstance(choices := schema.get("enum"), list):
        allowed.update(*(JSON_TYPES.get(type(choice), ()) for choice in choices))
    return allowed | {"null"} if allowed and schema.get("nullable") else allowed


def _parse_python(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _python_call(node: ast.expr | None) -> dict[str, object]:
    if not isinstance(node, ast.Call) or node.args or any(keyword.arg is None for keyword in node.keywords):
        raise ValueError("write name(argument=value)")
    arguments = {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    return {"name": ast.unparse(node.func), "arguments": arguments}


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(CONSTANTS[node.id]) if node.id in CONSTANTS else node


def _literal(node: ast.expr) -> object:
    """The value of a Python literal, as JSON would hold it."""
    value = ast.literal_eval(_JsonConstants().visit(node))
    return from_json(json.dumps(value, allow_nan=False))
