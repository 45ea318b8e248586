"""Rows checked and turned into tasks."""

from collections.abc import Mapping
from typing import Any

from skerry.config import DataConfig, Source
from skerry.data import sources
from skerry.errors import UsageError, nearest
from skerry.records import Prompt, Task


class TaskSet:
    """One source's tasks. Every row is checked at once, so that a bad one cannot stop a run hours in.

    `needed` maps the arguments that must come from columns to who needs them.
    """

    def __init__(self, source: Source, config: DataConfig, setting: str, needed: Mapping[str, str]) -> None:
        self._rows = sources.read(source, setting, "train" if setting == "data.train" else "test")
        self._config, self.weight, self.fingerprint = config, source.weight, self._rows.fingerprint
        self.has_chats = config.system is not None
        for index in range(len(self)):
            row = self._rows.get(index)
            if problem := self._problem(row, needed):
                raise UsageError(f"{self._rows.where(index)}: {problem}")
            self.has_chats |= isinstance(row[config.prompt], list)

    def __len__(self) -> int:
        return self._rows.count

    def task(self, index: int, position: int) -> Task:
        row = self._rows.get(index)
        return Task(position, row, row[self._config.prompt], row.get(self._config.answer))

    def _problem(self, row: dict[str, Any], needed: Mapping[str, str]) -> str | None:
        prompt, answer = self._config.prompt, self._config.answer
        if prompt not in row:
            return _missing(row, prompt, "data.prompt", taken=answer)
        if problem := _prompt_problem(row[prompt]):
            return f'column "{prompt}" {problem}.'
        for name, user in needed.items():
            if name == "answer" and answer not in row:
                return _missing(row, answer, "data.answer", taken=prompt)
            if name == "answer" and row[answer] is None:
                return f'column "{answer}" is null, but {user} needs it.'
            if name != "answer" and name not in row:
                match = nearest(name, [*row, "completion", "messages", "truncated"])
                advice = f'Did you mean "{match}"?' if match else "Add the column, or give it in agent.args."
                return f'{user} takes "{name}", but there is no such column (found: {", ".join(row)}). {advice}'
        return None


def _missing(row: dict[str, Any], column: str, setting: str, taken: str) -> str:
    others = [name for name in row if name != taken]
    match = nearest(column, others) or (others[0] if len(others) == 1 else None)
    advice = f'Set {setting} = "{match}".' if match else f"Set {setting} to one of them."
    return f'no column "{column}" (found: {", ".join(row)}). {advice}'


def _prompt_problem(prompt: Prompt) -> str | None:
    if not isinstance(prompt, str | list):
        return f"must be text or a list of messages, not {'null' if prompt is None else type(prompt).__name__}"
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        return "is empty"
    for message in prompt if isinstance(prompt, list) else ():
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            return 'has a message with no "role"'
        if not (isinstance(message.get("content"), str) or message.get("tool_calls")):
            return 'has a message whose "content" is not text'
    return None
