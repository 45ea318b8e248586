"""Rows for supervised training: whole chats, or prompts with their completions."""

from typing import Any

from skerry.config import Config, Source
from skerry.data.rows import Row, Rows
from skerry.data.tasks import TaskSet, missing_column, prompt_problem
from skerry.errors import UsageError
from skerry.records import Message, Prompt


class ExampleSet(TaskSet):
    """One source's examples, as tasks whose prompt is the whole chat."""

    def __init__(self, source: Source, config: Config, setting: str, setup: int) -> None:
        self._sft = config.sft
        self.structured = ("tools", config.sft.messages, config.sft.completion or "completion")
        super().__init__(source, config.data, setting, {}, setup=setup)

    def replies(self, row: Row) -> int:
        """How many of the chat's last messages may be trained."""
        return len(row.get(self._sft.messages) or _as_chat(row[self._completion(row)], "assistant"))

    def _read(self, source: Source | int, setting: str) -> Rows:
        rows = super()._read(source, setting)
        least = self._sft.min_reward
        if least is None or setting != "data.train":
            return rows
        kept = [index for index, row in rows.scan(everything=True) if _is_at_least(row.get("reward"), least)]
        if not kept:
            raise UsageError(f'sft.min_reward = {least:g}: no row of {setting} has a column "reward" that high.')
        return rows.only(kept)

    def _prompt(self, row: Row) -> list[Message]:
        whole = row.get(self._sft.messages)
        return whole or _as_chat(super()._prompt(row), "user") + _as_chat(row[self._completion(row)], "assistant")

    def _question(self, row: Row, prompt: Prompt) -> Any:
        """The chat up to the first reply that is trained."""
        chat = _as_chat(prompt, "user")
        trained = range(len(chat) - self.replies(row), len(chat))
        first_reply = next(index for index in trained if chat[index]["role"] == "assistant")
        return super()._question(row, chat[:first_reply])

    def _is_chat(self, row: Row) -> bool:
        return bool(row.get(self._sft.messages)) or super()._is_chat(row)

    def _completion(self, row: Row) -> str:
        """The name of the column with the completion."""
        return self._sft.completion or ("completion" if "completion" in row else self._config.answer)

    def _problem(self, row: Row) -> str | None:
        prompt = self._config.prompt
        column = self._sft.messages  # the one that holds the replies
        if row.get(column):
            value = row[column]
            if not isinstance(value, list):
                return f'column "{column}" must be a list of messages, not {type(value).__name__}.'
        elif prompt not in row and not self._template:
            found = ", ".join(row)
            return f'no chat in "{column}" and no column "{prompt}" (found: {found}). Set sft.messages or data.prompt.'
        elif problem := super()._problem(row):
            return problem
        elif (column := self._completion(row)) not in row:
            return missing_column(row, self._sft.completion or "completion", "sft.completion", taken=prompt)
        else:
            value = str(row[column]) if isinstance(row[column], int | float) else row[column]
        if problem := prompt_problem(value):
            return f'column "{column}" {problem}.'
        chat = self._prompt(row)
        tools = row.get("tools") or []
        if not any(message["role"] == "assistant" for message in chat[-self.replies(row) :]):
            return f'column "{column}" has no message with the role "assistant", so nothing would be trained.'
        if chat[0]["role"] == "assistant":
            return f'column "{column}" starts with the assistant. Put a user or system message before it.'
        if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            return 'column "tools" must be a list of schemas.'
        return None


def _as_chat(value: Any, role: str) -> list[Message]:
    return value if isinstance(value, list) else [{"role": role, "content": str(value)}]


def _is_at_least(reward: Any, least: float) -> bool:
    try:
        return float(reward) >= least  # it is text in a CSV file
    except (TypeError, ValueError):
        return False
