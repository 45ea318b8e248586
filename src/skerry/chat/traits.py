"""What a chat template does. It is found by rendering known chats, since fine-tunes change names and details."""

import functools
from typing import NamedTuple

from skerry.chat import thinking
from skerry.chat.messages import THINKING_KEYS
from skerry.chat.rendering import NO_VARIABLES, Renderer, Tools, Variables
from skerry.errors import BadMessages
from skerry.records import Message

# Texts that no template has of its own, to see where a template puts them. They survive a change of letter case.
QUESTION = "_90817_01_"
THOUGHT = "_90817_02_"
ANSWER = "_90817_03_"
FOLLOW_UP = "_90817_04_"
TOOL_NAME = "probe_tool"

ASKS: Message = {"role": "user", "content": QUESTION}
ANSWERS: Message = {"role": "assistant", "content": ANSWER}
ASKS_AGAIN: Message = {"role": "user", "content": FOLLOW_UP}
THINKING_ON = {"enable_thinking": True, "thinking": True}

ARGUMENT_TYPES = {"code": "string", "digits": "string", "number": "integer", "nested": "object"}
ARGUMENTS = [
    {"code": "  if a:\n    b", "digits": "12", "nested": {"list": [1.5, "x", None, True]}, "number": 3},
    {"code": "c"},
]
PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": kind, "description": name} for name, kind in ARGUMENT_TYPES.items()},
    "required": ["code"],
}
TOOLS: Tools = [{"type": "function", "function": {"name": TOOL_NAME, "description": "?", "parameters": PARAMETERS}}]


class Closers(NamedTuple):
    """The tokens with which a template ends an assistant's turn. Each is empty if it has none."""

    after_text: str = ""
    after_calls: str = ""
    in_history: str = ""  # after text that another turn follows
    opens_next_turn: frozenset[str] = frozenset()  # those that are also the start of the next message, as in GLM

    @property
    def tokens(self) -> frozenset[str]:
        return frozenset({self.after_text, self.after_calls, self.in_history} - {""})


def calling(count: int, content: str = "") -> Message:
    """An assistant's message with this many calls."""
    calls = [
        {"id": f"c{number:08}", "type": "function", "function": {"name": TOOL_NAME, "arguments": arguments}}
        for number, arguments in enumerate(ARGUMENTS[:count])
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


class Traits:
    """The traits of a renderer's template. Each is found when it is first needed."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer

    def written(self, reply: Message, tools: Tools = ()) -> str:
        """How the template writes a reply, with all that follows it. Empty if it refuses the reply."""
        return self._after_question([reply], tools, variables=THINKING_ON).removeprefix(self.turn_header)

    # Turns

    @functools.cached_property
    def turn_header(self) -> str:
        """What stands between a user's text and the reply, short of any thinking tag."""
        header = self._after_question([], is_open=True)
        for layout in thinking.LAYOUTS:
            header = header.partition(layout.opening)[0].partition(layout.sign)[0]
        return header

    @functools.cached_property
    def closers(self) -> Closers:
        after_text = self._ending(self.written(ANSWERS).partition(ANSWER)[2])
        between_turns = self._after_question([ANSWERS, ASKS_AGAIN], is_open=True).partition(ANSWER)[2]
        in_history = self._ending(between_turns.partition(FOLLOW_UP)[0], is_preferred_only=bool(after_text))
        opens_next_turn = set() if after_text else {in_history}

        after_calls = ""
        if self.calls_per_message:
            call = calling(1)
            written = self.written(call, TOOLS)
            last_tokens = self._renderer.added_tokens_in(written)[-1:]
            after_calls = self._ending("".join(token for token in last_tokens if written.rstrip().endswith(token)))
            if not after_text:
                result = {"role": "tool", "content": FOLLOW_UP, "name": TOOL_NAME, "tool_call_id": "c00000000"}
                after_calls = self._ending(self._after_question([call, result], TOOLS).rpartition(written[-20:])[2])
                opens_next_turn.add(after_calls)
        return Closers(after_text or in_history, after_calls, in_history, frozenset(opens_next_turn))

    @functools.cached_property
    def shows_later_system_messages(self) -> bool:
        """Whether a second system message is written where it stands."""
        first, second = ({"role": "system", "content": text} for text in (THOUGHT, TOOL_NAME))
        text = self._render([first, ASKS, ANSWERS, second, ASKS_AGAIN], is_open=True)
        return 0 <= text.find(THOUGHT) < text.find(ANSWER) < text.find(TOOL_NAME)

    # Thinking

    @functools.cached_property
    def own_layout(self) -> thinking.Layout | None:
        """How the model's replies are divided, if the template or the vocabulary knows of thinking."""
        thoughtful = ANSWERS | dict.fromkeys(THINKING_KEYS, THOUGHT)
        written = self._after_question([thoughtful], variables=THINKING_ON)
        prompt = self._after_question([], is_open=True, variables=THINKING_ON)
        for layout in thinking.LAYOUTS:
            if layout.sign in written or layout.opening in prompt:
                return layout

        # It may only remove thinking, or leave it to the model.
        for layout in thinking.LAYOUTS:
            is_a_token = self._renderer.added_tokens_in(layout.sign) == [layout.sign]
            if isinstance(layout, thinking.Tags) and (is_a_token or layout.sign in self._renderer.template_source):
                return layout
        return None

    @property
    def layout(self) -> thinking.Layout:
        """A model that has no thinking of its own may be taught the usual tags."""
        return self.own_layout or thinking.THINK

    @functools.cached_property
    def thinking_key(self) -> str | None:
        """The key under which the template reads a message's thinking. None if it takes it only within the content."""
        for reply, tools in [(ANSWERS, ()), (calling(1), TOOLS)]:
            for key in THINKING_KEYS:
                if THOUGHT in self.written(reply | {key: THOUGHT}, tools):
                    return key
        return None

    @functools.cached_property
    def opened_thinking(self) -> str:
        """What the prompt for a turn has after its header, if that opens the thinking."""
        lead = self._after_question([], is_open=True).removeprefix(self.turn_header)
        return lead if self.layout.still_open(lead) else ""

    # Tools

    @functools.cached_property
    def shows_tools(self) -> bool:
        """Whether it writes the tools' schemas into the prompt."""
        return TOOL_NAME in self.prompt_with_tools

    @functools.cached_property
    def prompt_with_tools(self) -> str:
        return self._render([ASKS], TOOLS, is_open=True)

    @functools.cached_property
    def calls_per_message(self) -> int:
        """How many of a message's two calls it writes."""
        one, two = (self.written(calling(count), TOOLS).count(TOOL_NAME) for count in (1, 2))
        if not one:
            return 0
        return 2 if two > one else 1

    @functools.cached_property
    def needs_a_call_for_a_result(self) -> bool:
        """Whether it takes a tool's message only as the answer to a call."""
        result = {"role": "tool", "content": FOLLOW_UP}
        return bool(self.calls_per_message) and FOLLOW_UP not in self._after_question([ANSWERS, result], TOOLS, True)

    @functools.cached_property
    def refuses_thinking_with_text_and_calls(self) -> bool:
        """Whether a message with calls may have only one of the two, as in gpt-oss."""
        key = self.thinking_key
        return bool(key and self.calls_per_message and not self.written(calling(1, ANSWER) | {key: THOUGHT}, TOOLS))

    def _ending(self, text: str, is_preferred_only: bool = False) -> str:
        """The token in `text` that ends a turn: at best one that ends a user's too, and none that a reply can hold."""
        tokens = [token for token in self._renderer.added_tokens_in(text) if token not in self._tokens_within_replies]
        ends_question = self._renderer.added_tokens_in(self.turn_header)[:1]
        preferred = [token for token in tokens if token in ends_question or token == self._renderer.tokenizer.eos_token]
        return next(iter(preferred if is_preferred_only else preferred or tokens), "")

    @functools.cached_property
    def _tokens_within_replies(self) -> set[str]:
        thought = {self.thinking_key: THOUGHT} if self.thinking_key else {}
        before_text = self.written(ANSWERS | thought).partition(ANSWER)[0]
        before_last_call = self.written(calling(self.calls_per_message) | thought, TOOLS).rpartition(TOOL_NAME)[0]
        return {*self._renderer.added_tokens_in(before_text), *self._renderer.added_tokens_in(before_last_call)}

    def _after_question(
        self, rest: list[Message], tools: Tools = (), is_open: bool = False, variables: Variables = NO_VARIABLES
    ) -> str:
        return self._render([ASKS, *rest], tools, is_open, variables).partition(QUESTION)[2]

    def _render(
        self, messages: list[Message], tools: Tools = (), is_open: bool = False, variables: Variables = NO_VARIABLES
    ) -> str:
        """The template's text, or nothing if there is no template or it refuses the chat."""
        if not self._renderer.has_template:
            return ""
        try:
            return self._renderer.apply_template(messages, tools, is_open, variables)
        except BadMessages:
            return ""
