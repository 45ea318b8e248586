"""Plain functions as tools: their JSON schemas, and calling them with the model's arguments."""

import annotationlib
import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any

import docstring_parser
import pydantic

from skerry.agents.observations import Observation, from_tool
from skerry.config import AgentConfig, credentials
from skerry.config.agent import MAX_RESULT_TOKENS
from skerry.errors import UsageError, first_line
from skerry.workers.functions import is_async, reraise_if_stopping, resolve

ERROR_CHARACTERS = 500

Arguments = dict[str, Any]  # JSON values that the model wrote, by name


class Tool:
    """A function that the model may call. The model fills the parameters that `args` does not."""

    def __init__(
        self, function: Callable[..., Any], args: Mapping[str, Any], max_result_tokens: int = MAX_RESULT_TOKENS
    ) -> None:
        self.function = function
        self.name = getattr(function, "__name__", "")
        self.is_async = is_async(function)
        self._max_result_tokens = max_result_tokens

        description, meanings = _read_docstring(function)
        try:
            parameters = _named_parameters(function)
            self.args = {name: value for name, value in args.items() if name in parameters}
            open_parameters = [parameter for name, parameter in parameters.items() if name not in self.args]
            self._validator = _make_validator(function, open_parameters, meanings)
            schema = _parameters_schema(self._validator)
        except Exception as error:
            raise UsageError(f'The tool "{self.name or function}" has no JSON schema: {first_line(error)}') from None
        self.schema = {
            "type": "function",
            "function": {"name": self.name, "description": description, "parameters": schema},
        }

    def use(self, arguments: Arguments, *instance: object) -> Observation:
        """What the model is shown: the result, or the error. A method needs its `instance`."""
        try:
            return from_tool(self.function(*instance, **self._validated(arguments)), self._max_result_tokens)
        except (Exception, SystemExit) as error:
            return self._describe_failure(error)

    async def use_async(self, arguments: Arguments, *instance: object) -> Observation:
        """`use`, on an event loop."""
        if not self.is_async:
            return self.use(arguments, *instance)
        try:
            return from_tool(await self.function(*instance, **self._validated(arguments)), self._max_result_tokens)
        except BaseException as error:
            reraise_if_stopping(error)
            return self._describe_failure(error)

    def _validated(self, arguments: Arguments) -> dict[str, Any]:
        values = self._validator.model_validate(arguments)
        fields = self._validator.model_fields.items()
        return {str(field.alias): getattr(values, name) for name, field in fields} | self.args

    def _describe_failure(self, error: BaseException) -> Observation:
        if isinstance(error, pydantic.ValidationError):
            cause = "; ".join(f"{'.'.join(map(str, wrong['loc']))}: {wrong['msg']}" for wrong in error.errors())
        else:
            cause = f"{type(error).__name__}: {error}"
        cause = credentials.scrub(cause, self.args, only_credentials=True)  # the model reads it, and the run stores it
        return from_tool(f"Error: {cause:.{ERROR_CHARACTERS}}", ERROR_CHARACTERS)


class Toolbox(dict[str, Tool]):
    """The tools of `agent.tools` by name. Each worker process builds its own."""

    def __init__(self, config: AgentConfig) -> None:
        tools = [Tool(resolve(name, "agent.tools", {}), config.args, config.max_result_tokens) for name in config.tools]
        super().__init__({tool.name: tool for tool in tools})
        if len(self) < len(tools):
            raise UsageError("agent.tools: two tools have the same name.")

    def use(self, name: str, arguments: Arguments) -> Observation:
        return self[name].use(arguments)

    async def use_async(self, name: str, arguments: Arguments) -> Observation:
        return await self[name].use_async(arguments)


def _read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The function's description and each argument's meaning. A docstring not in Google's style is all description."""
    text = inspect.getdoc(function) or ""
    try:
        # After a line break, so that a first line such as "Args:" keeps the indentation of what follows it.
        parsed = docstring_parser.parse(f"\n{text}", docstring_parser.DocstringStyle.GOOGLE)
    except docstring_parser.ParseError:
        return text, {}
    meanings = {parameter.arg_name: " ".join((parameter.description or "").split()) for parameter in parsed.params}
    return (parsed.description or "").strip(), meanings


def _named_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return {
        name: parameter
        for name, parameter in inspect.signature(
            function, annotation_format=annotationlib.Format.FORWARDREF
        ).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and name != "self"
    }


def _make_validator(
    function: Callable[..., Any], parameters: list[inspect.Parameter], meanings: Mapping[str, str]
) -> type[pydantic.BaseModel]:
    """A model with a field for each parameter. The fields go by aliases, since pydantic keeps some names for itself."""
    hints = typing.get_type_hints(function, include_extras=True)
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(parameters):
        default = ... if parameter.default is parameter.empty else parameter.default
        field = pydantic.Field(default, alias=parameter.name, description=meanings.get(parameter.name))
        fields[f"field{index}"] = (hints.get(parameter.name, Any), field)
    name = getattr(function, "__name__", "")
    return pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)


def _parameters_schema(validator: type[pydantic.BaseModel]) -> dict[str, Any]:
    """The validator's JSON schema, without the titles that pydantic makes up."""
    full = validator.model_json_schema()
    for described in full["properties"].values():
        described.pop("title", None)
    schema = {"type": "object", "properties": full["properties"], "required": full.get("required", [])}
    if "$defs" in full:
        schema["$defs"] = full["$defs"]
    return schema
