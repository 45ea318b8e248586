"""Plain functions as tools: their schemas, and the loop that calls them."""

import asyncio
import functools
import inspect
import re
import typing
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import pydantic

from skerry.agents.agent import Agent, Dialogue
from skerry.agents.observations import from_tool
from skerry.agents.session import Session
from skerry.chat.messages import opening
from skerry.chat.rendering import Renderer
from skerry.config import AgentConfig, credentials
from skerry.config.agent import MAX_RESULT_TOKENS
from skerry.errors import UsageError, first_line
from skerry.records import Task
from skerry.workers.functions import is_async, reraise_if_stopping, resolve
from skerry.workers.rpc import WorkerDied, WorkerError
from skerry.workers.worker_pool import WorkerPool

STOP_SECONDS = 2
ERROR_CHARACTERS = 500


class Tool:
    """A function that the model may call. It fills the parameters that `args` does not."""

    def __init__(
        self, function: Callable[..., Any], args: Mapping[str, Any], max_result_tokens: int = MAX_RESULT_TOKENS
    ) -> None:
        self._max_result_tokens = max_result_tokens
        self.function, self.is_async, self.name = function, is_async(function), getattr(function, "__name__", "")
        summary, meanings = _read_docstring(inspect.getdoc(function) or "")
        try:
            hints, listed = typing.get_type_hints(function, include_extras=True), inspect.signature(function).parameters
            named = {n: p for n, p in listed.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and n != "self"}
            self.args = {name: value for name, value in args.items() if name in named}
            # By alias, because pydantic keeps some names for itself.
            fields: dict[str, Any] = {
                f"field{index}": (
                    hints.get(name, Any),
                    pydantic.Field(
                        ... if p.default is p.empty else p.default, alias=name, description=meanings.get(name)
                    ),
                )
                for index, (name, p) in enumerate(named.items())
                if name not in self.args
            }
            self._model = pydantic.create_model(self.name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)
            schema = self._model.model_json_schema()
        except Exception as error:
            raise UsageError(f'The tool "{self.name or function}" has no JSON schema: {first_line(error)}') from None
        properties = {name: {k: v for k, v in s.items() if k != "title"} for name, s in schema["properties"].items()}
        parameters = {"type": "object", "properties": properties, "required": schema.get("required", [])}
        parameters |= {"$defs": schema["$defs"]} if "$defs" in schema else {}
        self.schema = {
            "type": "function",
            "function": {"name": self.name, "description": summary, "parameters": parameters},
        }

    def use(self, arguments: dict[str, Any], *instance: Any) -> Any:
        """What the model is shown: the result, or the error."""
        try:
            return from_tool(self.function(*instance, **self._checked(arguments)), self._max_result_tokens)
        except (Exception, SystemExit) as error:
            return _failure(error, self.args)

    async def use_async(self, arguments: dict[str, Any], *instance: Any) -> Any:
        if not self.is_async:
            return self.use(arguments, *instance)
        try:
            return from_tool(await self.function(*instance, **self._checked(arguments)), self._max_result_tokens)
        except BaseException as error:
            reraise_if_stopping(error)
            return _failure(error, self.args)

    def _checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        values = self._model.model_validate(arguments)
        return {str(field.alias): getattr(values, name) for name, field in self._model.model_fields.items()} | self.args


class Toolbox(dict[str, Tool]):
    def __init__(self, config: AgentConfig) -> None:
        tools = [Tool(resolve(name, "agent.tools", {}), config.args, config.max_result_tokens) for name in config.tools]
        super().__init__({tool.name: tool for tool in tools})
        if len(self) < len(tools):
            raise UsageError("agent.tools: two tools have the same name.")

    def use(self, name: str, arguments: dict[str, Any]) -> Any:
        return self[name].use(arguments)

    async def use_async(self, name: str, arguments: dict[str, Any]) -> Any:
        return await self[name].use_async(arguments)


class ToolAgent(Agent):
    def __init__(self, config: AgentConfig, system: str | None, debug: bool) -> None:
        super().__init__(system)
        self._config, self._toolbox = config, Toolbox(config)
        self.tools = [tool.schema for tool in self._toolbox.values()]
        self.is_async = all(tool.is_async for tool in self._toolbox.values())
        self.takes = {name for tool in self._toolbox.values() for name in tool.args}
        local = self._toolbox if debug else None
        self.workers: WorkerPool = WorkerPool(
            "agent.tools", (Toolbox, config.without_rewards()), config.max_processes, STOP_SECONDS, config, local
        )

    async def play(self, task: Task, session: Session, host: Any) -> None:
        dialogue = Dialogue(session, opening(task, self.system), self._config.observations or "tool", self.tools)
        await converse(dialogue, session, self._config, self._toolbox, functools.partial(self._use, session), True)

    async def _use(self, session: Session, name: str, arguments: dict[str, Any]) -> Any:
        shared = self._toolbox[name].is_async
        method, seconds = "use_async" if shared else "use", self._config.tool_seconds
        try:
            return await self.workers.call(shared, seconds, method, name, arguments, waiting=session.clock.stopped)
        except WorkerDied as error:
            return f"Error: {error}."


async def converse(
    dialogue: Dialogue,
    session: Session,
    config: AgentConfig,
    tools: Mapping[str, Tool],
    use: Callable[[str, dict[str, Any]], Awaitable[Any]],
    at_once: bool,
) -> None:
    """Answer the model's calls until it makes none."""
    most_tokens = min(config.max_result_tokens, session.sampler.max_context_tokens // 4)

    async def answer(call: dict[str, Any]) -> Any:
        name = call["function"]["name"]
        if name not in tools:
            return f"Error: there is no tool {name!r:.80}. The tools are: {', '.join(tools)}."
        try:
            result = await use(name, call["function"]["arguments"])
        except TimeoutError:
            return f"Error: the tool took longer than {config.tool_seconds:g} seconds."
        except WorkerError as error:
            return f"Error: {str(error).strip().splitlines()[-1]:.{ERROR_CHARACTERS}}"
        return _shortened(result, session.sampler.renderer, most_tokens)

    while (reply := await dialogue.next()) and (reply.calls or reply.malformed):
        if reply.malformed:
            dialogue.observe(f"Error: {reply.malformed}.")
        results = await asyncio.gather(*map(answer, reply.calls)) if at_once else [await answer(c) for c in reply.calls]
        for call, result in zip(reply.calls, results, strict=True):
            dialogue.observe(result, call)


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description, and each argument's meaning, from a docstring in Google's style."""
    summary, *sections = re.split(r"^(Args|Arguments|Returns|Raises|Examples?):[ \t]*$", text, flags=re.MULTILINE)
    listed = "".join(body for name, body in zip(sections[::2], sections[1::2], strict=True) if name.startswith("Arg"))
    entries = re.split(r"^(\w+)(?: ?\(.*?\))?:", inspect.cleandoc("\n" + listed), flags=re.MULTILINE)[1:]
    return summary.strip(), {
        name: " ".join(words.split()) for name, words in zip(entries[::2], entries[1::2], strict=True)
    }


def _shortened(result: str | list[Any], renderer: Renderer, tokens: int) -> str | list[Any]:
    """A result cut to `tokens`, which the texts among its images share."""
    if isinstance(result, str):
        return renderer.shorten(result, tokens)
    share = tokens // max(1, sum(isinstance(item, str) for item in result))
    return [renderer.shorten(item, share) if isinstance(item, str) else item for item in result]


def _failure(error: BaseException, args: Mapping[str, Any]) -> str:
    if isinstance(error, pydantic.ValidationError):
        cause = "; ".join(f"{'.'.join(map(str, wrong['loc']))}: {wrong['msg']}" for wrong in error.errors())
    else:
        cause = f"{type(error).__name__}: {error}"
    cause = credentials.scrub(cause, args, only_credentials=True)  # the model reads it, and the run stores it
    return from_tool(f"Error: {cause:.{ERROR_CHARACTERS}}", ERROR_CHARACTERS)
