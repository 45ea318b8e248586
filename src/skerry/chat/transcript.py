"""An episode's earlier replies, so that a prompt that holds one gets the ids that were sampled for it.

Encoding a reply's text again may give other ids than the model sampled. The next turn would then not extend this one,
in the engine's cache or in training.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from skerry.chat.rendering import Renderer, Tools
from skerry.chat.replies import SampledReply
from skerry.chat.tool_calls import CallParser, MalformedCall
from skerry.records import Message, Turn
from skerry.tokens.prefix_index import PrefixIndex

REMEMBERED_PROMPTS = 4  # encoded pieces are forgotten when they hold this many times the text of the longest prompt


@dataclass(frozen=True, slots=True)
class PastReply:
    """What is needed to know a reply again in a later prompt.

    It has lengths and digests in place of texts, since the texts of all turns grow with the square of their number.
    """

    turn: Turn
    prompt_length: int
    written_length: int
    written_digest: bytes
    words_digest: bytes  # of its text without special tokens and white space
    stop_token: str
    message_with_calls: Message | None  # None if it called no tool


class Transcript:
    """Encodes the prompts of one episode. Where a prompt holds an earlier reply, it keeps that turn's ids."""

    def __init__(self, renderer: Renderer, parser: CallParser, max_context_tokens: int) -> None:
        self._renderer = renderer
        self._parser = parser
        self._max_context_tokens = max_context_tokens
        self._replies_by_prompt = PrefixIndex[PastReply]()
        self._encoded_pieces: dict[str, list[int]] = {}
        self._longest_prompt = 0  # in characters

    def add(self, reply: SampledReply) -> None:
        """Remember a reply, for the prompts to come."""
        past = PastReply(
            turn=reply.turn,
            prompt_length=len(reply.prompt),
            written_length=len(reply.written),
            written_digest=_digest(reply.written),
            words_digest=_digest(_words(self._renderer.without_special(reply.body))),
            stop_token=reply.stop_token,
            message_with_calls=reply.message if "tool_calls" in reply.message else None,
        )
        self._replies_by_prompt.add(_as_bytes(reply.prompt), past)

    def encode(self, prompt: str, tools: Tools, images: Mapping[str, bytes]) -> list[int]:
        """The ids of a prompt. Only what follows the latest reply that it still holds is tokenized."""
        self._limit_encoded_pieces(prompt)
        turn, end = self._latest_turn_in(prompt, tools)
        return self.extend(turn, prompt[end:], images)

    def extend(self, turn: Turn | None, text: str, images: Mapping[str, bytes]) -> list[int]:
        """The ids of a turn, with its context, and then those of `text`."""
        before = turn.sequence.tolist() if turn else []
        last_token = before[-1] if before else None
        return before + self._renderer.encode(text, last_token, images, self._encoded_pieces, self._max_context_tokens)

    def _limit_encoded_pieces(self, prompt: str) -> None:
        """Forget the pieces if they are many: an agent that rewrites one long message makes a new one each turn."""
        self._longest_prompt = max(self._longest_prompt, len(prompt))
        if sum(map(len, self._encoded_pieces)) > REMEMBERED_PROMPTS * self._longest_prompt:
            self._encoded_pieces.clear()

    def _latest_turn_in(self, prompt: str, tools: Tools) -> tuple[Turn | None, int]:
        """The latest turn whose own prompt and reply `prompt` begins with, if any, and where that reply ends."""
        latest: PastReply | None = None
        latest_end = 0
        for past in reversed(self._replies_by_prompt.prefixes_of(_as_bytes(prompt))):
            if latest and past.prompt_length < latest.prompt_length:
                break
            end = self._end_of(past, prompt, tools)
            if end > latest_end:
                latest = past
                latest_end = end
        return latest.turn if latest else None, latest_end

    def _end_of(self, past: PastReply, prompt: str, tools: Tools) -> int:
        """Where the part of `prompt` that the reply stands for ends; 0 if `prompt` has another reply there."""
        start = past.prompt_length
        end = start + past.written_length
        if past.written_length and _digest(prompt[start:end]) == past.written_digest:
            return end

        # Templates trim text and write tool calls anew, so the prompt need not hold exactly what was written.
        closers = {closer for closer in (past.stop_token, self._renderer.closing_token) if closer}
        places = [(prompt.find(closer, start), closer) for closer in closers]
        found = [(place, closer) for place, closer in places if place >= 0]
        if not found:
            return 0

        place, closer = min(found)
        if not self._says_the_same(past, prompt[:place], tools):
            return 0
        was_sampled = closer == past.stop_token
        return place + len(closer) if was_sampled else place

    def _says_the_same(self, past: PastReply, text: str, tools: Tools) -> bool:
        """Whether what follows the reply's prompt in `text` has the reply's words and tool calls."""
        shown = text[past.prompt_length :]
        if past.message_with_calls is None:
            return _digest(_words(shown)) == past.words_digest

        try:
            message = self._parser.parse(shown, text[: past.prompt_length], tools)
        except MalformedCall:
            return False
        return _meaning(message) == _meaning(past.message_with_calls)


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _digest(text: str) -> bytes:
    return hashlib.sha256(_as_bytes(text)).digest()


def _words(text: str) -> str:
    return "".join(text.split())


def _meaning(message: Message) -> dict[str, object]:
    """A message without what a template may change: white space, and the ids of its calls."""
    meaning: dict[str, object] = {
        key: _words(value) for key, value in message.items() if isinstance(value, str) and value.strip()
    }
    meaning["calls"] = [call["function"] for call in message.get("tool_calls", ())]
    return meaning
