"""The ways in which models set their thinking apart from the rest of a reply."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol


class Split(NamedTuple):
    """A reply's thinking, and the rest of it."""

    reasoning: str
    text: str  # it may hold tool calls
    calls: str = ""  # tool calls that the layout itself sets apart from the text
    is_unfinished: bool = False  # whether the reply ends within its thinking


class Layout(Protocol):
    """One family's way to divide a reply."""

    @property
    def opening(self) -> str:
        """What begins the thinking."""

    @property
    def sign(self) -> str:
        """Text by which a chat template shows that it has this layout."""

    def split(self, written: str, call_opening: re.Pattern[str] | None = None) -> Split:
        """Divide a reply. Thinking tags that come after a `call_opening` are only text in the call."""

    def split_message(self, content: str) -> Split | None:
        """Divide a message that someone wrote. None if it does not begin with thinking."""

    def still_open(self, begun: str) -> str:
        """What to put before the rest of a turn that has `begun`, so that the rest can be split on its own."""


@dataclass(frozen=True)
class Tags:
    """Thinking stands between two tags."""

    opening: str
    closing: str

    @property
    def sign(self) -> str:
        return self.closing

    def split(self, written: str, call_opening: re.Pattern[str] | None = None) -> Split:
        thoughts: list[str] = []
        texts: list[str] = []
        at = 0
        while tag := self._next_tag(written, at, call_opening):
            before = written[at : tag.start()]
            if tag[0] == self.closing:  # the model began to think without a tag
                thoughts.append(before)
                at = tag.end()
                continue

            texts.append(before)
            end = written.find(self.closing, tag.end())
            if end < 0:
                return Split(_joined([*thoughts, written[tag.end() :]]), "", is_unfinished=True)
            thoughts.append(written[tag.end() : end])
            at = end + len(self.closing)

        text = "".join(texts) + written[at:]
        return Split(_joined(thoughts), text.lstrip() if thoughts else text)

    def split_message(self, content: str) -> Split | None:
        """Tags that come later are only text, as in an answer that explains them."""
        thought, closing, text = content.partition(self.closing)
        before, opening, _ = thought.partition(self.opening)
        begins_with_thinking = not before.strip() if opening else bool(closing)
        if not begins_with_thinking:
            return None
        reasoning = thought.lstrip().removeprefix(self.opening).strip()
        return Split(reasoning, text.lstrip(), is_unfinished=not closing)

    def still_open(self, begun: str) -> str:
        return self.opening if begun.rfind(self.opening) > begun.rfind(self.closing) else ""

    def ending(self, after: str) -> str:
        """The closing tag with its white space. It has a line of its own if the thinking began `after` a line break."""
        if not after.endswith("\n"):
            return self.closing
        return f"\n{self.closing}\n\n" if self == THINK else f"\n{self.closing}"

    def _next_tag(self, written: str, at: int, call_opening: re.Pattern[str] | None) -> re.Match[str] | None:
        tag = re.compile(f"{re.escape(self.opening)}|{re.escape(self.closing)}").search(written, at)
        is_in_call = tag and call_opening and call_opening.search(written, at, tag.start())
        return None if is_in_call else tag


@dataclass(frozen=True)
class Channels:
    """A reply is several messages, and the header of each says whether it is thinking, text or a tool call.

    `as_call` gives the text from which a call is read, given a message's header and body, or "" if it is no call.
    """

    opening: str
    sign: str
    header_end: str  # this and the next two are regular expressions
    body_end: str
    thinking_header: str
    as_call: Callable[[str, str], str]

    def split(self, written: str, call_opening: re.Pattern[str] | None = None) -> Split:
        thoughts: list[str] = []
        texts: list[str] = []
        calls: list[str] = []
        is_thinking = False
        for message in re.split(self.body_end, written):
            header, body = self._divide(message)
            is_thinking = False
            if call := self.as_call(header, body):
                calls.append(call)
            elif re.search(self.thinking_header, header):
                thoughts.append(body)
                is_thinking = True
            elif header or message == written:  # between messages, only a header is left out
                texts.append(body)
        text = "\n\n".join(filter(None, texts))
        return Split(_joined(thoughts), "" if is_thinking else text, "".join(calls), is_thinking)

    def split_message(self, content: str) -> Split | None:
        has_channels = self.sign in content or content.lstrip().startswith(self.opening)
        return self.split(content) if has_channels else None

    def still_open(self, begun: str) -> str:
        header, _ = self._divide(re.split(self.body_end, begun)[-1])
        return header

    def _divide(self, message: str) -> tuple[str, str]:
        """A message's header, which is empty if it has none, and its body."""
        match = re.search(self.header_end, message)
        end = match.end() if match else 0
        return message[:end], message[end:]


def _harmony_call(header: str, body: str) -> str:
    """The recipient may stand before the channel or after it."""
    recipient = re.search(r"\bto=([^\s<]+)", header)
    return f"<|start|>to={recipient[1]}<|message|>{body}<|call|>" if recipient else ""


def _muse_call(header: str, body: str) -> str:
    recipient = re.search(r"\bto=([^\s<]+)", header)
    return body if recipient and recipient[1] not in ("self", "user", "commentary") else ""


def _inkling_call(header: str, body: str) -> str:
    kind = "<|content_invoke_tool_json|>"
    return f"{kind}{body}<|end_message|>" if header.endswith(kind) else ""


def _joined(thoughts: list[str]) -> str:
    return "\n\n".join(filter(None, map(str.strip, thoughts)))


THINK = Tags("<think>", "</think>")  # also the form in which Skerry's own messages hold any model's thinking

LAYOUTS: tuple[Layout, ...] = (
    Channels(  # gpt-oss
        opening="<|channel|>analysis<|message|>",
        sign="<|channel|>final<|message|>",
        header_end=r"<\|message\|>",
        body_end=r"<\|(?:end|call|return)\|>",
        thinking_header=r"<\|channel\|>analysis",
        as_call=_harmony_call,
    ),
    Channels(  # Muse
        opening=" to=self<|message|>",
        sign="to=self<|message|>",
        header_end=r"<\|message\|>",
        body_end=r"<\|eo[mt]\|>",
        thinking_header=r"to=self\b",
        as_call=_muse_call,
    ),
    Channels(  # Inkling
        opening="<|content_thinking|>",
        sign="<|content_thinking|>",
        header_end=r"<\|content_\w+\|>",
        body_end=r"<\|end_message\|>",
        thinking_header=r"<\|content_thinking\|>",
        as_call=_inkling_call,
    ),
    Tags("<|channel>thought", "<channel|>"),  # Gemma 4
    Tags("[THINK]", "[/THINK]"),  # Mistral
    Tags("<seed:think>", "</seed:think>"),
    THINK,
)


def inline(reasoning: str, text: str, is_unfinished: bool = False) -> str:
    """Thinking and text as one message's content."""
    if is_unfinished:
        return f"{THINK.opening}\n{reasoning}"
    return f"{THINK.opening}\n{reasoning}\n{THINK.closing}\n\n{text}" if reasoning else text
