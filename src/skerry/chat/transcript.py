"""An episode's earlier replies, so that a prompt that holds one gets the ids that were sampled for it.

Encoding a reply's text again may give other ids than the model sampled. The next turn would then not extend this one,
in the engine's cache or in training.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass

from skerry.chat.format import ChatFormat, ParsedReply
from skerry.chat.rendering import Tools
from skerry.chat.replies import SampledReply
from skerry.records import Turn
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
    meaning_digest: bytes
    stop_token: str
    has_calls: bool


class Transcript:
    """Encodes the prompts of one episode. Where a prompt holds an earlier reply, it keeps that turn's ids."""

    def __init__(self, chat_format: ChatFormat, max_context_tokens: int) -> None:
        self._format = chat_format
        self._renderer = chat_format.renderer
        self._max_context_tokens = max_context_tokens
        self._replies_by_prompt = PrefixIndex[PastReply]()
        self._encoded_pieces: dict[str, list[int]] = {}
        self._longest_prompt = 0  # in characters

    def add(self, reply: SampledReply) -> None:
        """Remember a reply, for the prompts to come."""
        has_calls = bool(reply.parsed.calls)
        is_whole = reply.completion == reply.body and not reply.parsed.malformed
        parsed = reply.parsed if has_calls or is_whole else self._format.parse(reply.body, reply.prompt)
        past = PastReply(
            turn=reply.turn,
            prompt_length=len(reply.prompt),
            written_length=len(reply.written),
            written_digest=_digest(reply.written),
            meaning_digest=_meaning(parsed),
            stop_token=reply.stop_token,
            has_calls=has_calls,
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
        closers = self._format.traits.closers
        places = [(prompt.find(closer, start), closer) for closer in closers.tokens | {past.stop_token} if closer]
        found = [(place, closer) for place, closer in places if place >= 0]
        if not found:
            return 0

        place, closer = min(found)
        is_rewritten = past.stop_token == closers.after_text != closer == closers.in_history
        if is_rewritten or not self._says_the_same(past, prompt[:place], tools):
            return 0

        # The token that the model ended its turn with stands for the template's, as Llama's <|eom_id|> does.
        is_replaced = closer == past.stop_token or (past.stop_token and closer not in closers.opens_next_turn)
        return place + len(closer) if is_replaced else place

    def _says_the_same(self, past: PastReply, text: str, tools: Tools) -> bool:
        """Whether what follows the reply's prompt in `text` has the reply's words and tool calls."""
        start = past.prompt_length
        parsed = self._format.parse(text[start:], text[:start], tools if past.has_calls else ())
        return _meaning(parsed) == past.meaning_digest


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _digest(text: str) -> bytes:
    return hashlib.sha256(_as_bytes(text)).digest()


def _words(text: str) -> str:
    return "".join(text.split())


def _meaning(reply: ParsedReply) -> bytes:
    """A digest of a reply without what a template may change: white space, and the ids and layout of its calls."""
    functions = [call["function"] for call in reply.calls]
    return _digest(json.dumps([_words(reply.reasoning), _words(reply.content), functions], sort_keys=True))
