"""Reading a reply: from the ids that were sampled to text and to an assistant's message."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from skerry.chat.messages import THINK_END, THINK_START
from skerry.chat.rendering import Renderer, Tools
from skerry.chat.tool_calls import CallParser, MalformedCall
from skerry.records import Message, Turn


@dataclass(frozen=True)
class SampledReply:
    """One turn as text and as a message."""

    turn: Turn
    prompt: str  # the text of the turn's context
    written: str  # all that was sampled, with special tokens
    stop_token: str  # the end of `written`, or empty if no stop token ended it
    text: str  # up to the stop string and without special tokens, but not parsed
    message: Message
    stop_string: str | None = None  # the caller's own, if one ended the reply
    malformed: str | None = None  # what is wrong with its tool call

    @property
    def body(self) -> str:
        """What was written before the stop token."""
        return self.written.removesuffix(self.stop_token)

    @property
    def is_still_thinking(self) -> bool:
        """Whether the prompt opened the thinking and the reply never closed it. The reply alone does not show that."""
        return self.prompt.rstrip().endswith(THINK_START) and THINK_END not in self.written


@dataclass(frozen=True)
class ReplyReader:
    """Reads the replies of one model, with the run's stop ids and stop strings."""

    renderer: Renderer
    parser: CallParser
    stop_ids: Collection[int]
    stop_strings: Sequence[str]

    def read(self, turn: Turn, prompt: str, tools: Tools, caller_stops: Sequence[str]) -> SampledReply:
        """The reply that `turn` holds. Tool calls are looked for only if there are `tools`."""
        body, stop_token = self._decode(turn.ids)
        end, stop_string = self._find_end(body, caller_stops)
        text = self.renderer.without_special(body[:end])

        message: Message = {"role": "assistant", "content": text}
        malformed = None
        if tools:
            try:
                message = self.parser.parse(body[:end], prompt, tools)
            except MalformedCall as error:
                malformed = str(error)
        return SampledReply(turn, prompt, body + stop_token, stop_token, text, message, stop_string or None, malformed)

    def _decode(self, ids: list[int]) -> tuple[str, str]:
        """The text before the stop token, and that token, which is empty if there is none."""
        if ids and ids[-1] in self.stop_ids:
            return self.renderer.decode(ids[:-1], special=True), self.renderer.decode(ids[-1:], special=True)
        return self.renderer.decode(ids, special=True), ""

    def _find_end(self, body: str, caller_stops: Sequence[str]) -> tuple[int, str]:
        """Where the first stop string ends the text, and that string if it is the caller's.

        The run's stop strings stay in the text. The caller's are left out, as its API promises.
        """
        ends = [(len(body), "")]
        ends += [(body.index(stop) + len(stop), "") for stop in self.stop_strings if stop in body]
        ends += [(body.index(stop), stop) for stop in caller_stops if stop in body]
        return min(ends)
