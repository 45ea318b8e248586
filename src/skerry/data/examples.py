"""Rows for supervised training: whole chats, or prompts with their completions."""

from typing import Any

from skerry.chat.rows import SHAREGPT_COLUMN, as_chat, chat_in, tools_of
from skerry.config import Config, Source
from skerry.data.rows import Row, Rows
from skerry.data.tasks import TaskSet, missing_column, prompt_problem
from skerry.errors import UsageError
from skerry.records import Message, Prompt

# This and ShareGPT's column are read in a row that has neither the chat nor the prompt that the settings name.
TEXT_COLUMN = "text"


class ExampleSet(TaskSet):
    """One source's examples, as tasks whose prompt is the whole chat."""

    def __init__(self, source: Source, config: Config, setting: str, setup: int) -> None:
        self._sft = config.sft
        self.structured = (
            *TaskSet.structured,
            config.sft.messages,
            SHAREGPT_COLUMN,
            config.sft.completion or "completion",
        )
        super().__init__(source, config.data, setting, {}, setup=setup)

    def replies(self, row: Row) -> int:
        """How many of the chat's last messages may be trained. 0 if the row is one text, which holds its replies."""
        if self._is_text(row):
            return 0
        return len(row.get(self._chat_column(row)) or _as_chat(row[self._completion(row)], "assistant"))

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
        if self._is_text(row):
            return _as_chat(row[TEXT_COLUMN], "user")
        whole = chat_in(row, self._chat_column(row))
        return whole or _as_chat(super()._prompt(row), "user") + _as_chat(row[self._completion(row)], "assistant")

    def _question(self, row: Row, prompt: Prompt) -> Any:
        """The chat up to the first reply that is trained."""
        chat = _as_chat(prompt, "user")
        if self._is_text(row):
            return super()._question(row, chat)
        trained = range(len(chat) - self.replies(row), len(chat))
        first_reply = next(index for index in trained if chat[index]["role"] == "assistant")
        return super()._question(row, chat[:first_reply])

    def _is_chat(self, row: Row) -> bool:
        return bool(row.get(self._chat_column(row))) or self._is_text(row) or super()._is_chat(row)

    def _has_usual_columns(self, row: Row) -> bool:
        return bool(row.get(self._sft.messages) or self._template) or self._config.prompt in row

    def _chat_column(self, row: Row) -> str:
        """The name of the column that would hold a whole chat."""
        is_sharegpt = row.get(SHAREGPT_COLUMN) and not self._has_usual_columns(row)
        return SHAREGPT_COLUMN if is_sharegpt else self._sft.messages

    def _is_text(self, row: Row) -> bool:
        """Whether the row is a chat that a template has made one text of. That begins with a token, such as <s>."""
        text = row.get(TEXT_COLUMN)
        has_a_chat = self._has_usual_columns(row) or row.get(SHAREGPT_COLUMN)
        return isinstance(text, str) and text.lstrip().startswith(("<", "[")) and not has_a_chat

    def _completion(self, row: Row) -> str:
        """The name of the column with the completion."""
        return self._sft.completion or ("completion" if "completion" in row else self._config.answer)

    def _problem(self, row: Row) -> str | None:
        prompt = self._config.prompt
        if self._is_text(row):
            return None
        column = self._chat_column(row)  # the one that holds the replies
        if row.get(column):
            value = row[column]
            if not isinstance(value, list):
                return f'column "{column}" must be a list of messages, not {type(value).__name__}.'
        elif prompt not in row and not self._template:
            found = ", ".join(row)
            return (
                f'no chat in "{column}" and no column "{prompt}" (found: {found}). '
                "Set sft.messages or data.prompt, or join several columns with data.template."
            )
        elif problem := super()._problem(row):
            return problem
        elif (column := self._completion(row)) not in row:
            return missing_column(row, self._sft.completion or "completion", "sft.completion", taken=prompt)
        else:
            value = str(row[column]) if isinstance(row[column], int | float) else row[column]
        if isinstance(value, list) and any(isinstance(item, str | int | float) for item in value):
            return f'column "{column}" is a list of values. Give one reply, or a list of messages.'
        if problem := prompt_problem(as_chat(value)):
            return f'column "{column}" {problem}.'
        chat = self._prompt(row)
        if not any(message["role"] == "assistant" for message in chat[-self.replies(row) :]):
            return f'column "{column}" has no message with the role "assistant", so nothing would be trained.'
        if chat[0]["role"] == "assistant":
            return f'column "{column}" starts with the assistant. Put a user or system message before it.'
        if row.get("tools") not in (None, "", "[]", []) and not tools_of(row):
            return 'column "tools" must be a list of schemas.'
        return None


def _as_chat(value: Any, role: str) -> list[Message]:
    return as_chat(value) if isinstance(value, list) else [{"role": role, "content": str(value)}]


def _is_at_least(reward: Any, least: float) -> bool:
    try:
        return float(reward) >= least  # it is text in a CSV file
    except TypeError, ValueError:
        return False
