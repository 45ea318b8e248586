"""An episode's turns as text and as ids, so that a request that extends a turn gets the ids that were sampled."""

import bisect
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from skerry.chat.messages import THINK_END, THINK_START
from skerry.chat.rendering import Renderer, Tools
from skerry.chat.tool_calls import CallParser, Malformed
from skerry.records import Message, Turn


@dataclass(frozen=True)
class SampledReply:
    """One reply. Templates trim text and write tool calls anew, so its history need not hold `written` exactly."""

    prompt: str
    written: str  # with special tokens
    stop_token: str  # the end of `written`, or empty
    message: Message
    turn: Turn

    @property
    def is_still_thinking(self) -> bool:
        """Whether the prompt opened the thinking and the reply never closed it. The reply alone does not show that."""
        return self.prompt.rstrip().endswith(THINK_START) and THINK_END not in self.written


class Transcript:
    def __init__(self, renderer: Renderer, parser: CallParser, max_context_tokens: int) -> None:
        self._renderer, self._parser = renderer, parser
        self._limit = max_context_tokens
        self._said: list[SampledReply] = []  # by the length of the prompt
        self._pieces: dict[str, list[int]] = {}

    def add(self, said: SampledReply) -> None:
        bisect.insort(self._said, said, key=lambda said: len(said.prompt))

    def encode(self, text: str, tools: Tools, images: Mapping[str, bytes]) -> list[int]:
        """Only what follows the latest reply that `text` still holds is encoded."""
        best, end = None, 0
        for said in reversed(self._said):
            if best and len(said.prompt) < len(best.prompt):
                break
            if text.startswith(said.prompt) and (found := self._end_of(said, text, tools)) > end:
                best, end = said, found
        return self.extend(best.turn if best else None, text[end:], images)

    def extend(self, turn: Turn | None, text: str, images: Mapping[str, bytes]) -> list[int]:
        before = turn.sequence.tolist() if turn else []
        return before + self._renderer.encode(text, before[-1] if before else None, images, self._pieces, self._limit)

    def _end_of(self, said: SampledReply, text: str, tools: Tools) -> int:
        """Where the part of `text` that the reply stands for ends; 0 if `text` has another reply there."""
        start = len(said.prompt)
        if said.written and text.startswith(said.written, start):
            return start + len(said.written)
        closers = {said.stop_token, self._renderer.closing_token or ""} - {""}
        found = [(at, closer) for closer in closers if (at := text.find(closer, start)) >= 0]
        if not found:
            return 0
        at, closer = min(found)
        if not self._is_same(said, text[start:at], tools):
            return 0
        return at + len(closer) if closer == said.stop_token else at

    def _is_same(self, said: SampledReply, shown: str, tools: Tools) -> bool:
        if "tool_calls" not in said.message:
            return _words(shown) == _words(self._renderer.without_special(said.written.removesuffix(said.stop_token)))
        with contextlib.suppress(Malformed):
            return _gist(self._parser.parse(shown, said.prompt, tools)) == _gist(said.message)
        return False


def _words(text: str) -> str:
    return "".join(text.split())


def _gist(message: Message) -> dict[str, Any]:
    texts = {key: _words(value) for key, value in message.items() if isinstance(value, str) and value.strip()}
    return texts | {"calls": [call["function"] for call in message.get("tool_calls", ())]}
