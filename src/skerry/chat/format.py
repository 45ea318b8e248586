"""One model's chat format: it writes prompts and replies as the model knows them, and reads what the model wrote."""

import functools
import re
from dataclasses import dataclass, field

from skerry.chat import thinking
from skerry.chat.arguments import MalformedCall
from skerry.chat.call_reader import CallReader
from skerry.chat.history import History, thinking_and_text, without_thinking
from skerry.chat.messages import ToolCall
from skerry.chat.rendering import NO_VARIABLES, Renderer, Tools, Variables
from skerry.chat.tool_calls import USUAL_TAGS
from skerry.chat.traits import ANSWER, ASKS, QUESTION, Traits
from skerry.config import AgentConfig
from skerry.errors import BadMessages
from skerry.records import Message
from skerry.tokens.deltas import common_length

ODD_TEXT = "\U000f5e77"  # a private-use character, with which no reply begins
# How a templated chat begins in most families, and how it opens an assistant's turn.
CHAT_START = re.compile(r"\s*<[|\uff5c][\w\u2581]+[|\uff5c]>")
ASSISTANT_HEADER = re.compile(r"[|\uff5c]>?assistant[<|\uff5c\n]", re.IGNORECASE)


@dataclass(frozen=True)
class ParsedReply:
    """What a reply says. None of it has special tokens."""

    text: str = ""  # all of it, with any thinking between <think> tags, and with its tool calls as they were written
    reasoning: str = ""
    content: str = ""  # without its thinking and its calls
    calls: list[ToolCall] = field(default_factory=list)
    is_unfinished: bool = False  # whether it ends within its thinking
    malformed: str | None = None  # what is wrong with its tool call

    def as_message(self) -> Message:
        """The reply in a conversation. Its content begins with its thinking, as most tools for chats expect."""
        if not self.calls:
            return {"role": "assistant", "content": self.text}
        return {"role": "assistant", "content": thinking.inline(self.reasoning, self.content), "tool_calls": self.calls}


class ChatFormat:
    """The format that a renderer's template shows. `config` may say how tool calls are written."""

    def __init__(self, renderer: Renderer, config: AgentConfig | None = None) -> None:
        config = config or AgentConfig()
        self.renderer = renderer
        self.traits = Traits(renderer)
        self.call_reader = CallReader(renderer, self.traits, config)
        self._given_tags = config.tool_call_tags

    # Writing

    def prompt(self, messages: list[Message], tools: Tools = (), variables: Variables = NO_VARIABLES) -> str:
        """The prompt for the model's next turn. If the last message is the assistant's, the model goes on with it."""
        *earlier, last = messages
        if last["role"] != "assistant" or not earlier or not self.renderer.has_template:
            return self.open_turn(messages, tools, variables)

        prompt = self.open_turn(earlier, tools, variables)
        split = thinking_and_text(last, self.traits.layout)
        if "tool_calls" in last or not isinstance(split.text, str):
            raise BadMessages("The chat ends with an assistant's message that has more than text, so it cannot go on.")
        if not (last["content"] or split.reasoning):  # the template would take it for a reply without thinking
            return prompt
        if split.is_unfinished or (
            split.reasoning and not split.text and thinking.THINK.closing not in last["content"]
        ):
            opening = "" if self._still_open(prompt) else self._thinking_opening
            return prompt + opening + split.reasoning

        # The mark keeps the template from trimming the text.
        reply = self._write_turn([*earlier, last | {"content": last["content"] + ANSWER}], prompt, tools, variables)
        return prompt + reply.rpartition(ANSWER)[0]

    def open_turn(self, messages: list[Message], tools: Tools = (), variables: Variables = NO_VARIABLES) -> str:
        """The chat, and the start of a new turn of the assistant's."""
        return self._render(messages, tools, True, variables)

    def write_reply(self, messages: list[Message], prompt: str, tools: Tools, variables: Variables) -> str:
        """What the model must sample after `prompt` to say the last message, with the token that ends its turn."""
        reply = self._write_turn(messages, prompt, tools, variables)
        last = messages[-1]

        closers = self.traits.closers
        ends = [reply.rindex(closer) + len(closer) for closer in closers.tokens if closer in reply]
        eos = self.renderer.tokenizer.eos_token or ""
        own_closer = closers.after_calls if "tool_calls" in last else closers.after_text
        reply = reply[: max(ends)] if ends else reply + (own_closer or eos)

        if "tool_calls" in last and thinking_and_text(last, self.traits.layout).text:
            self._check_text_beside_calls(messages, tools, variables)
        return reply

    def with_calls_apart(self, messages: list[Message]) -> list[Message]:
        """The chat with a turn for each call, if the model makes only one call a turn."""
        return self._history.with_calls_apart(messages)

    def is_templated(self, text: object) -> bool:
        """Whether a user's text is in truth a chat that this template has written."""
        if not isinstance(text, str) or not self._chat_openings:
            return False
        return text.lstrip().startswith(self._chat_openings)

    def with_bos(self, templated: str) -> str:
        """A templated chat that begins with BOS if the template's do. People often leave that to the tokenizer."""
        text = templated.lstrip()
        bos = self.renderer.tokenizer.bos_token
        return bos + text if bos and self._chat_start.startswith(bos) and not text.startswith(bos) else text

    def _render(self, messages: list[Message], tools: Tools, is_open: bool, variables: Variables) -> str:
        if tools and not self.traits.shows_tools:
            raise BadMessages("The model's chat template ignores tools. Set chat_template to one that shows them.")
        if not self.renderer.has_template:
            return self.renderer.render(messages)
        if any(message["role"] == "user" and self.is_templated(message["content"]) for message in messages[:2]):
            return self._continue_templated(messages, tools, is_open, variables)
        _refuse_other_templates(messages)

        adapted = self._history.adapt(messages)
        text = self.renderer.render(adapted, tools, is_open, variables)
        self._history.check_all_shown(adapted, tools, is_open, variables)
        for tool in tools:
            name = str(tool.get("function", tool).get("name"))
            if name not in text and name.isascii():
                raise BadMessages(f"The chat template leaves out the tool {name!r:.80}.")
        return text

    def _continue_templated(self, messages: list[Message], tools: Tools, is_open: bool, variables: Variables) -> str:
        """The first message's text as it is, and then the others as the template writes them."""
        first, *rest = messages
        if tools or first["role"] != "user" or not self.is_templated(first["content"]):
            raise BadMessages(
                "The prompt has the chat template's own tokens, so no system prompt or tools can be added to it. "
                "Give it as plain text or as messages."
            )
        text = self.with_bos(first["content"])
        header = self.traits.turn_header
        following = self._render([ASKS, *rest], (), is_open, variables).partition(QUESTION)[2]
        question, found, begun = text.rpartition(header.rstrip())
        if not found or any(closer in begun for closer in self.traits.closers.tokens):  # it does not open a turn
            question = text.rstrip()
            for closer in self.renderer.added_tokens_in(header)[:1]:
                question = question.removesuffix(closer)
        elif not rest and begun.strip():
            return text
        return question + following

    def _write_turn(self, messages: list[Message], prompt: str, tools: Tools, variables: Variables) -> str:
        """The last message as it follows `prompt`, with whatever the template writes after it."""
        *earlier, last = messages
        split = thinking_and_text(last, self.traits.layout)
        whole = self._render(messages, tools, False, variables)
        if not self.renderer.has_template:
            return whole.removeprefix(prompt)

        # It may write the earlier turns in another way than in the prompt, as gpt-oss's does once an answer follows.
        if isinstance(self.traits.layout, thinking.Channels) and not whole.startswith(prompt):
            alone = self._render([ASKS, last], tools, False, variables).partition(QUESTION)[2]
            return alone.removeprefix(self.traits.turn_header)

        if whole.startswith(prompt):
            reply = whole[len(prompt) :]
            if not split.reasoning or self.traits.layout.split(self._still_open(prompt) + reply).reasoning:
                return reply

        # The template drops the thinking, or writes a finished turn in another way than it opens one.
        bare = self._render([*earlier, without_thinking(last, split.text)], tools, False, variables)
        other = self._render([*earlier, {"role": "assistant", "content": ODD_TEXT}], tools, False, variables)
        start = self.renderer.token_start(bare, common_length(other, bare))
        thought = self._write_thinking(split.reasoning, prompt)
        has_leading_space = not thought and bare[:start].endswith(prompt[-8:] + " ")
        return thought + bare[start - has_leading_space :]

    def _write_thinking(self, reasoning: str, prompt: str) -> str:
        """The thinking and its end, as they follow `prompt`."""
        layout = self.traits.layout
        is_open = bool(self._still_open(prompt))
        if not reasoning and not is_open:
            return ""
        if not isinstance(layout, thinking.Tags) or prompt.rstrip().endswith(layout.closing):
            raise BadMessages(
                "A reply has thinking, but the chat template turns thinking off, so the model could never write it. "
                "Turn it on in chat_template_kwargs, such as with enable_thinking = true."
            )
        opening = "" if is_open else self._thinking_opening
        return opening + reasoning + layout.ending(after=prompt + opening)

    def _check_text_beside_calls(self, messages: list[Message], tools: Tools, variables: Variables) -> None:
        *earlier, last = messages
        marked = last | {"content": f"{last['content']}{ANSWER}"}
        if ANSWER not in self._render([*earlier, marked], tools, False, variables):
            raise BadMessages(
                f"The chat template leaves out the text of a reply that also calls a tool: {last['content']!r:.60}. "
                "Remove that text from the row."
            )

    # Reading

    def check_calls(self) -> None:
        """Raise `BadMessages` if no tool call of this model could ever be read."""
        _ = self.call_reader.syntax

    def parse(self, written: str, prompt: str, tools: Tools = ()) -> ParsedReply:
        """What a reply to `prompt` says. `written` has its special tokens. Calls are looked for only with `tools`."""
        layout = self.traits.layout
        clean = self.renderer.without_special
        split = layout.split(self._still_open(prompt) + written, self.call_reader.opening if tools else None)
        reasoning = clean(split.reasoning)
        content = clean(split.text)

        if layout == thinking.THINK:
            text = clean(written)
        else:
            text = thinking.inline(reasoning, content + clean(split.calls), split.is_unfinished)
        if not tools or split.is_unfinished:
            return ParsedReply(text, reasoning, content, is_unfinished=split.is_unfinished)

        try:
            found = self.call_reader.read(split.text + split.calls, "" if split.reasoning else prompt, tools)
        except MalformedCall as error:
            return ParsedReply(text, reasoning, content, malformed=str(error))
        return ParsedReply(text, reasoning or clean(found.reasoning), clean(found.text), found.calls)

    def prefill(self, prompt: str) -> str:
        """The text, apart from thinking, that the prompt already holds of the model's reply."""
        return self.renderer.without_special(self.traits.layout.split(self._begun(prompt)).text)

    def _begun(self, prompt: str) -> str:
        """What the prompt already holds of the model's turn."""
        header = self.traits.turn_header
        if header and header in prompt:
            return prompt.rpartition(header)[2]
        opening = self.traits.layout.opening
        return opening if prompt.rstrip().endswith(opening) else ""

    def _still_open(self, prompt: str) -> str:
        """The tag or header that the prompt has opened for the reply, if any."""
        return self.traits.layout.still_open(self._begun(prompt))

    @property
    def _thinking_opening(self) -> str:
        layout = self.traits.layout
        return layout.opening + ("\n" if isinstance(layout, thinking.Tags) else "")

    @functools.cached_property
    def _history(self) -> History:
        tags = None
        if self._given_tags:
            tags = (self._given_tags[0], self._given_tags[1])
        elif USUAL_TAGS[0] in self.traits.prompt_with_tools:
            tags = USUAL_TAGS
        return History(self.renderer, self.traits, tags)

    @functools.cached_property
    def _chat_start(self) -> str:
        """What the template writes before a first question."""
        if not self.renderer.has_template:
            return ""
        try:
            return self.renderer.render([ASKS]).partition(QUESTION)[0]
        except BadMessages:
            return ""

    @functools.cached_property
    def _chat_openings(self) -> tuple[str, ...]:
        """The tokens with which a templated chat may begin."""
        start = self._chat_start.rstrip()
        tokens = self.renderer.added_tokens_in(start)
        return tuple(token for token in tokens if not self.renderer.without_special(token) or start.endswith(token))


def _refuse_other_templates(messages: list[Message]) -> None:
    """Raise `BadMessages` if the question is a chat in another model's template, which would be wrapped in this one."""
    text = next((message["content"] for message in messages[:2] if message["role"] == "user"), None)
    if isinstance(text, str) and CHAT_START.match(text) and ASSISTANT_HEADER.search(text):
        raise BadMessages(
            f"The prompt is a chat in another model's template: {text!r:.60}. Give it as plain text or as messages."
        )
