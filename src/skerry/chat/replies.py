"""Reading a reply: from the ids that were sampled to what it says."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from skerry.chat.format import ChatFormat, ParsedReply
from skerry.chat.rendering import Tools
from skerry.records import Turn


@dataclass(frozen=True)
class SampledReply:
    """One turn as text."""

    turn: Turn
    prompt: str  # the text of the turn's context
    written: str  # all that was sampled, with special tokens
    stop_token: str  # the end of `written`, or empty if no stop token ended it
    completion: str  # `written` up to its stop token or stop string
    parsed: ParsedReply  # of the completion
    stop_string: str | None = None  # the caller's own, if one ended the reply

    @property
    def body(self) -> str:
        """What was written before the stop token."""
        return self.written.removesuffix(self.stop_token)


@dataclass(frozen=True)
class ReplyReader:
    """Reads the replies of one model, with the run's stop ids and stop strings."""

    format: ChatFormat
    stop_ids: Collection[int]
    stop_strings: Sequence[str]

    def read(self, turn: Turn, prompt: str, tools: Tools, caller_stops: Sequence[str]) -> SampledReply:
        """The reply that `turn` holds. Tool calls are looked for only if there are `tools`."""
        body, stop_token = self._decode(turn.ids)
        end, stop_string = self._find_end(body, caller_stops)
        parsed = self.format.parse(body[:end], prompt, tools)
        return SampledReply(turn, prompt, body + stop_token, stop_token, body[:end], parsed, stop_string or None)

    def _decode(self, ids: list[int]) -> tuple[str, str]:
        """The text before the stop token, and that token, which is empty if there is none."""
        decode = self.format.renderer.decode
        if ids and ids[-1] in self.stop_ids:
            return decode(ids[:-1], special=True), decode(ids[-1:], special=True)
        return decode(ids, special=True), ""

    def _find_end(self, body: str, caller_stops: Sequence[str]) -> tuple[int, str]:
        """Where the first stop string ends the text, and that string if it is the caller's.

        The run's stop strings stay in the text. The caller's are left out, as its API promises.
        """
        ends = [(len(body), "")]
        ends += [(body.index(stop) + len(stop), "") for stop in self.stop_strings if stop in body]
        ends += [(body.index(stop), stop) for stop in caller_stops if stop in body]
        return min(ends)
