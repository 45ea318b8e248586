"""Input that is far too large for the context: how to tell without tokenizing it, and what to keep of it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from skerry.chat.messages import IMAGE_TYPES, THINKING_KEYS
from skerry.chat.thinking import THINK
from skerry.errors import ContextOverflow

# Text, or lists and dicts that hold text at any depth. What is cut keeps its shape, but tuples become lists.
Nested = Any

# A chat below these sizes is cheap to render, so the template may first decide what it shows of it.
LARGE_CHARACTERS = 2**22
LARGE_ITEMS = 2**14

# What the model never read is stored whole up to the first size, and otherwise as an excerpt of the second.
MOST_UNREAD_CHARACTERS = 2**20
EXCERPT_CHARACTERS = 2**15

USUAL_TOKEN_CHARACTERS = 4
TOOL_CHARACTERS_PER_TOKEN = 32  # generous: the exact cut comes later, where the tokenizer is

CUT_NOTE = re.compile(r"\n\[cut: (\d[\d,]*) more characters\]\Z")
LONGEST_CUT_NOTE = 48  # characters


class HugePrompt(ContextOverflow):
    """An overflow that was certain before all the text was tokenized, so `tokens` is an estimate."""

    def __str__(self) -> str:
        return super().__str__().replace("A prompt has", "A prompt has about")


@dataclass(frozen=True)
class Capacity:
    """The most that a context of `tokens` could hold, if each token had `longest_token` characters.

    It needs no tokenizer, so a worker can refuse or cut huge input before sending it anywhere.
    """

    tokens: int
    longest_token: int

    @property
    def characters(self) -> int:
        """The most characters."""
        return max(LARGE_CHARACTERS, self.tokens * self.longest_token)

    @property
    def items(self) -> int:
        """The most messages or numbers, each of which takes a token or more."""
        return max(LARGE_ITEMS, self.tokens)

    def overflow(self, messages: object, tools: Sequence[object] = ()) -> HugePrompt | None:
        """The error for a chat that cannot fit, or None if it may."""
        count = len(messages) if isinstance(messages, list | tuple) else 0
        if count > self.items:
            return HugePrompt(count, self.tokens)

        characters = count_characters([messages, tools])
        markup = count * self.longest_token  # each message takes a token besides its text
        if characters + markup > self.characters:
            return self.refusal(characters)
        return None

    def refusal(self, characters: int) -> HugePrompt:
        """The error for that many characters, which are known not to fit."""
        estimate = max(self.tokens + 1, characters // USUAL_TOKEN_CHARACTERS)
        return HugePrompt(estimate, self.tokens)

    def cut(self, value: Nested) -> Nested:
        """`value`, or if it cannot fit, a start of it that still does not, so that it is refused all the same."""
        if not self.overflow(value):
            return value
        return excerpt(value, self.characters, self.items + 1)


def is_large(messages: Sequence[object], tools: Sequence[object] = ()) -> bool:
    """Whether a chat is worth measuring against a `Capacity` before it is rendered."""
    return len(messages) > LARGE_ITEMS or count_characters([messages, tools]) > LARGE_CHARACTERS


def count_characters(value: object) -> int:
    """The length of the text in nested lists and dicts. Images do not count, nor thinking that a template may drop."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, list | tuple):
        return sum(map(count_characters, value))
    if not isinstance(value, dict) or _is_image(value):
        return 0

    total = sum(map(count_characters, value.values()))
    if value.get("role") == "assistant":
        thinking = _count_thinking(value)
        if thinking <= LARGE_CHARACTERS:  # no model wrote more than that in a turn
            total -= thinking
    return total


def excerpt(value: Nested, characters: int, items: int) -> Nested:
    """The start of a text, or of each text and list in nested lists and dicts. Images stay whole."""
    if isinstance(value, str):
        return with_cut_note(value[:characters], value) if len(value) > characters else value
    if isinstance(value, dict) and not _is_image(value):
        return {key: excerpt(item, characters, items) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value

    kept = []
    characters_left = characters
    for item in value[:items]:
        kept.append(excerpt(item, characters, items))
        characters_left -= count_characters(kept[-1])
        if characters_left < 0:
            break
    return kept


def to_store(unread: Nested) -> Nested:
    """What is stored, and shown to rewards, of input that the model never read: all of it, unless it is huge."""
    has_too_many_items = isinstance(unread, list) and len(unread) > LARGE_ITEMS
    if has_too_many_items or count_characters(unread) > MOST_UNREAD_CHARACTERS:
        return excerpt(unread, EXCERPT_CHARACTERS, LARGE_ITEMS)
    return unread


def with_cut_note(start: str, whole: str) -> str:
    """`start`, with a note of how much of `whole` is missing. That counts what an earlier cut took."""
    missing = len(whole) - len(start)
    if earlier_note := CUT_NOTE.search(whole[-LONGEST_CUT_NOTE:]):
        missing_earlier = int(earlier_note[1].replace(",", ""))
        missing += missing_earlier - len(earlier_note[0])
    return f"{start}\n[cut: {missing:,} more characters]"


def _count_thinking(message: Mapping[str, object]) -> int:
    """The characters of a message's thinking, in fields of its own and in its content."""
    characters = sum(count_characters(message.get(key)) for key in THINKING_KEYS)
    content = message.get("content")
    if isinstance(content, str):
        characters += max(0, content.rfind(THINK.closing))
    return characters


def _is_image(part: Mapping[str, object]) -> bool:
    kind = part.get("type")
    return isinstance(kind, str) and kind in IMAGE_TYPES
