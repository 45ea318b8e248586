"""Rows checked and turned into tasks."""

import copy
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from skerry.chat.rows import as_chat, chat_in, variables_of
from skerry.config import DataConfig, Source
from skerry.data import holdout, sources
from skerry.data.columns import Columns, Unreadable
from skerry.data.rows import Fingerprint, Row, Rows, digest
from skerry.data.template import PromptTemplate
from skerry.errors import BadMessages, UsageError, nearest
from skerry.records import Prompt, Task

IMAGE_FILE = re.compile(r"^data:image/|\.(png|jpe?g|webp|gif|bmp|tiff?)$", re.IGNORECASE)
IMAGE_SIGNATURES = (b"\x89PNG", b"\xff\xd8", b"RIFF", b"GIF8", b"BM", b"II*\0", b"MM\0*")  # of those formats
IMAGE_CELL_KEYS = ("bytes", "image", "path", "image_url", "url")


class TaskSet:
    """One source's tasks. They are checked at once; of very many, a sample is, and the rest as they are drawn.

    `needed` maps the arguments that must come from columns to who needs them. `source` may be a count of blank rows.
    `check` says what else is wrong with a row, if anything is. With `checks_late`, that only drops it when it is drawn.
    """

    structured: tuple[str, ...] = ("tools", "chat_template_kwargs")  # columns that may be JSON text, besides the prompt

    def __init__(
        self,
        source: Source | int,
        config: DataConfig,
        setting: str,
        needed: Mapping[str, str],
        needs_prompt: bool = True,
        setup: int = 0,
        check: Callable[[Row], str | None] | None = None,
        checks_late: bool = False,
    ) -> None:
        self._check = None if checks_late else check
        self.setup = setup  # the index of the agent setup that plays them
        self._config = config
        self._needed = needed
        self._needs_prompt = needs_prompt
        self._template = PromptTemplate(config.template) if config.template else None
        names = [config.answer, config.images or "images", *needed, *(self._template.names if self._template else ())]
        self._columns = Columns(names, (config.prompt, *self.structured), config.rename)
        self._rows = self._read(source, setting)
        self.weight = source.weight if isinstance(source, Source) else None
        self.has_chats = config.system is not None
        self.has_images = False
        as_read = Fingerprint(len(self))
        as_saved = Fingerprint(len(self))
        unrenamed = Columns(names, (config.prompt, *self.structured), {})
        for index, saved in self._rows.scan():
            as_saved.add({name: value for name, value in saved.items() if name != config.answer})
            row, prompt = self._checked(index, dict(saved))
            as_read.add(unrenamed.read(saved) if config.rename else row)
            self.has_chats |= self._is_chat(row)
            self.has_images |= bool(self._images(row)) or any(_image_parts(prompt))
        self._check = check
        # Either shows that the tasks are the same: the first in any file format, the second under any settings for
        # the columns, and with corrected answers.
        self.fingerprint = str(as_read)
        self.saved_fingerprint = str(as_saved)
        self.held_out: str | None = None  # a digest of which rows it gave up

    def __len__(self) -> int:
        return self._rows.count

    def task(self, index: int, position: int) -> Task:
        """The task of a row, at a position in the run. A bad row gives one with a `problem`."""
        try:
            row, prompt = self._checked(index, self._rows.get(index))
        except UsageError as error:
            return Task(position, {}, "", setup=self.setup, problem=str(error))
        if self.has_images and isinstance(prompt, list):
            prompt = copy.deepcopy(prompt)
            for part in _image_parts(prompt):
                part |= {key: self._located(part[key]) for key in ("image", "path", "url") if key in part}
        images = tuple(map(self._located, self._images(row)))
        return Task(position, row, prompt, row.get(self._config.answer), images, self.setup)

    @property
    def content(self) -> str:
        """A digest of the tasks that it holds now. Scores are comparable only between sets with the same one."""
        tasks = hashlib.sha256(str(len(self)).encode())
        for _, row, prompt in self._usable(everything=False):
            tasks.update(digest([row, prompt, row.get(self._config.answer)]))
        return tasks.hexdigest()

    def prompt_keys(self) -> holdout.Keys:
        """A number for each row, equal for rows that ask the same. It reads every row."""
        keys = self._keys(self._question)
        if not self._needs_prompt and (keys == keys[0]).all():
            # An agent that makes its own messages tells such tasks apart by their other columns.
            return self._keys(lambda row, prompt: row)
        return keys

    def hold_out(self, indices: holdout.Indices) -> Self:
        """Gives up these rows, and returns them as a set of their own."""
        if len(self) < 2:
            raise UsageError(f"data.holdout: {self._rows.where(0)} is the only row, so none can be held out.")
        kept = np.setdiff1d(np.arange(len(self)), indices)
        if not len(kept):
            raise UsageError(
                f"data.holdout: {self._rows.where(0)}: equal prompts stay on one side, which leaves no row of this "
                "source to train on. Add other prompts, or give data.eval in place of data.holdout."
            )
        held = copy.copy(self)
        held._rows = self._rows.only(indices)
        self._rows = self._rows.only(kept)
        self.held_out = digest(sorted(map(int, indices))).hex()
        return held

    def _keys(self, identity: Callable[[Row, Prompt], Any]) -> holdout.Keys:
        keys = np.arange(len(self), dtype=np.int64)  # a bad row equals no other of its source
        for index, row, prompt in self._usable(everything=True):
            keys[index] = int.from_bytes(digest(identity(row, prompt)), signed=True)
        return keys

    def _question(self, row: Row, prompt: Prompt) -> Any:
        """What the model is asked, in one form for text and for chats."""
        if not prompt:
            return row
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = [(message["role"], _trimmed(message.get("content")), message.get("tool_calls")) for message in chat]
        return messages, [self._located(image) for image in self._images(row)]

    def _usable(self, everything: bool) -> Iterator[tuple[int, Row, Prompt]]:
        """The rows that can be used. The others are named when they are drawn."""
        for index, saved in self._rows.scan_readable(everything):
            try:
                row = self._columns.read(saved)
                if not self._problem(row):
                    yield index, row, self._prompt(row)
            except Unreadable, RecursionError:
                continue

    def _read(self, source: Source | int, setting: str) -> Rows:
        split = "train" if setting == "data.train" else "test"
        names = {name.partition(".")[0] for name in self._columns.names} | self._config.rename.keys()
        return sources.blank(source) if isinstance(source, int) else sources.read(source, setting, split, names)

    def _checked(self, index: int, saved: Row) -> tuple[Row, Prompt]:
        try:
            row = self._columns.read(saved)
            if problem := self._problem(row):
                raise Unreadable(problem)
            variables_of(row)  # to refuse bad ones with their row
            return row, self._prompt(row)
        except (Unreadable, BadMessages, RecursionError) as error:
            raise UsageError(f"{self._rows.where(index)}: {error}") from None

    def _prompt(self, row: Row) -> Prompt:
        return self._template.fill(row) if self._template else chat_in(row, self._config.prompt) or ""

    def _is_chat(self, row: Row) -> bool:
        return isinstance(row.get(self._config.prompt), list)

    def _images(self, row: Row) -> list[Any]:
        """The row's images. A column "image" may as well name a container, so its values must look like images."""
        column = self._config.images
        value = row.get(column) if column else row.get("images") or row.get("image")
        images = [_image_in(cell) for cell in (value if isinstance(value, list) else [value]) if cell]
        return images if column else list(filter(_looks_like_image, images))

    def _located(self, image: object) -> object:
        """An image, with its path made absolute if it is one."""
        if isinstance(image, str) and image and not re.match(r"data:|\w+://", image):
            return str(self._rows.folder / image)
        return image

    def _problem(self, row: Row) -> str | None:
        """Why the row cannot be used, if there is a reason."""
        prompt, answer = self._config.prompt, self._config.answer
        if self._template:
            if absent := min(self._template.names - row.keys(), default=None):
                return f'data.template uses "{absent}", but there is no such column (found: {", ".join(row)}).'
        elif prompt not in row and (self._needs_prompt or prompt != "prompt"):
            return missing_column(row, prompt, "data.prompt", taken=answer)
        elif prompt in row and (problem := prompt_problem(as_chat(row[prompt]))):
            return f'column "{prompt}" {problem}.'
        if self._config.images and self._config.images not in row:
            return missing_column(row, self._config.images, "data.images", taken=prompt)
        for name, user in self._needed.items():
            if name == "answer" and answer not in row:
                return missing_column(row, answer, "data.answer", taken=prompt)
            if name == "answer" and row[answer] is None:
                return f'column "{answer}" is null or empty, but {user} needs it.'
            if name != "answer" and name not in row:
                match = nearest(name, [*row, "completion", "messages", "truncated"])
                advice = f'Did you mean "{match}"?' if match else "Add the column, or give it in agent.args."
                return f'{user} takes "{name}", but there is no such column (found: {", ".join(row)}). {advice}'
        return self._check(row) if self._check else None


def _image_in(cell: object) -> object:
    """The image in a cell, which verl and `datasets` wrap in a record."""
    if isinstance(cell, dict):
        if isinstance(cell.get("bytes"), str) and cell["bytes"]:  # JSON holds bytes in base64
            return f"data:image/*;base64,{cell['bytes']}"
        return _image_in(next((cell[key] for key in IMAGE_CELL_KEYS if cell.get(key)), None)) or cell
    return cell.removeprefix("file://") if isinstance(cell, str) else cell


def _looks_like_image(value: object) -> bool:
    if isinstance(value, bytes):
        return value.startswith(IMAGE_SIGNATURES)
    return hasattr(value, "getpixel") or (isinstance(value, str) and bool(IMAGE_FILE.search(value)))


def _trimmed(content: Any) -> Any:
    return content.strip() if isinstance(content, str) else content


def _image_parts(prompt: Prompt) -> Iterator[dict[str, Any]]:
    chat = prompt if isinstance(prompt, list) else []
    parts = (part for message in chat if isinstance(message.get("content"), list) for part in message["content"])
    return (part for part in parts if part["type"] in ("image", "image_url"))


def missing_column(row: Row, column: str, setting: str, taken: str) -> str:
    """The message for a column that is not there. It suggests any other but `taken`."""
    others = [name for name in row if name != taken]
    match = nearest(column, others) or (others[0] if len(others) == 1 else None)
    advice = f'Set {setting} = "{match}".' if match else f"Set {setting} to one of them."
    return f'no column "{column}" (found: {", ".join(row)}). {advice}'


def prompt_problem(prompt: Prompt) -> str | None:
    if not isinstance(prompt, str | list):
        return f"must be text or a list of messages, not {'null or empty' if prompt is None else type(prompt).__name__}"
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        return "is empty"
    for message in prompt if isinstance(prompt, list) else ():
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            return 'has a message with no "role"'
        content = message.get("content")
        is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
        if not (isinstance(content, str) or is_parts or message.get("tool_calls")):
            return 'has a message whose "content" is neither text nor a list of parts'
    return None
