"""Brings a chat to the form that one template takes, and checks that the template leaves none of it out."""

import json
from collections.abc import Iterator

from skerry.chat import thinking
from skerry.chat.messages import THINKING_KEYS, as_parts
from skerry.chat.rendering import Renderer, Tools, Variables
from skerry.chat.traits import Traits
from skerry.errors import BadMessages
from skerry.records import Message

MOST_REMEMBERED_SHAPES = 10_000


def thinking_and_text(message: Message, layout: thinking.Layout) -> thinking.Split:
    """An assistant's thinking, wherever its message holds it, and its text."""
    content = message["content"]
    for key in THINKING_KEYS:
        if isinstance(message.get(key), str) and message[key].strip():
            return thinking.Split(message[key].strip(), content)

    if isinstance(content, str):
        for candidate in (thinking.THINK, layout):
            if split := candidate.split_message(content):
                return split
    return thinking.Split("", content)


def without_thinking(message: Message, text: str) -> Message:
    """The message with `text` as its content, and no thinking."""
    return {key: value for key, value in message.items() if key not in THINKING_KEYS} | {"content": text}


def continued(begun: Message, rest: Message) -> Message:
    """The assistant's message that a prompt had `begun`, with the `rest` that the model added to it."""
    split = thinking_and_text(begun, thinking.THINK)
    start = begun["content"]
    if split.reasoning and start == split.text:  # it holds its thinking apart
        start = thinking.inline(split.reasoning, split.text, is_unfinished=not split.text)

    added = rest["content"]
    if thinking.THINK.still_open(start):
        added = added.removeprefix(f"{thinking.THINK.opening}\n")
    return rest | {"content": start + added}


class History:
    """Adapts chats to a template. If that writes no calls, they are written as JSON between `call_tags`."""

    def __init__(self, renderer: Renderer, traits: Traits, call_tags: tuple[str, str] | None) -> None:
        self._renderer = renderer
        self._traits = traits
        self._call_tags = call_tags
        self._checked_shapes: set[object] = set()

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The chat as the template takes it. `messages` are not changed."""
        messages = self._with_lone_results_from_user(self.with_calls_apart(messages))
        messages = self._with_one_system_message(messages)
        return [self._adapt_reply(message) if message["role"] == "assistant" else message for message in messages]

    def with_calls_apart(self, messages: list[Message]) -> list[Message]:
        """For a template that takes one call a turn, the chat with a turn for each call, followed by its result."""
        has_several = any(len(message.get("tool_calls", ())) > 1 for message in messages)
        if not has_several or self._traits.calls_per_message != 1:
            return messages

        apart: list[Message] = []
        waiting: list[Message] = []  # turns whose results are yet to come
        for message in messages:
            if message["role"] == "tool" and waiting:
                ids = [turn["tool_calls"][0].get("id") for turn in waiting]
                answered = message.get("tool_call_id")
                apart += [waiting.pop(ids.index(answered) if answered in ids else 0), message]
                continue

            apart += waiting
            waiting = []
            if len(message.get("tool_calls", ())) < 2:
                apart.append(message)
                continue
            first, *others = message["tool_calls"]
            waiting = [message | {"tool_calls": [first]}]
            waiting += [without_thinking(message, "") | {"tool_calls": [call]} for call in others]
        return apart + waiting

    def check_all_shown(self, messages: list[Message], tools: Tools, is_open: bool, variables: Variables) -> None:
        """Raise `BadMessages` if the template leaves out one of these adapted messages.

        A template may escape or trim text, so it is given a mark in place of each. That is done only for chats with a
        shape that is new.
        """
        shapes = {*_shapes(messages), (min(len(messages).bit_length(), 8), bool(tools))}
        if shapes <= self._checked_shapes:
            return

        marked = [_marked(message, number) for number, message in enumerate(messages)]
        try:
            text = self._renderer.apply_template(marked, tools, is_open, variables)
        except BadMessages:  # it reads the content, and has taken the real one
            return
        for number, message in enumerate(messages):
            if "tool_calls" in message and _mark(number) not in text:
                raise BadMessages(
                    "The model's chat template ignores tool calls. Set chat_template to one that shows them."
                )
            if message["content"] and _mark(number) not in text:
                raise BadMessages(
                    f"The chat template leaves out the message with the role {message['role']!r:.40} that reads "
                    f"{message['content']!r:.60}. Give it a role that the template knows, or set chat_template."
                )
        if len(self._checked_shapes) < MOST_REMEMBERED_SHAPES:
            self._checked_shapes |= shapes

    def _with_lone_results_from_user(self, messages: list[Message]) -> list[Message]:
        """The chat in which a result that follows no call, such as the error for a broken one, can still be shown."""
        adapted = messages[:1]
        for message in messages[1:]:
            before = adapted[-1]
            is_lone = message["role"] == "tool" and before["role"] != "tool" and "tool_calls" not in before
            is_from_user = is_lone and self._traits.needs_a_call_for_a_result
            adapted.append({"role": "user", "content": message["content"]} if is_from_user else message)
        return adapted

    def _with_one_system_message(self, messages: list[Message]) -> list[Message]:
        """For a template that takes only one, the chat with each later system message added to the message before it.

        Adding them all to the first would change the start of the prompt, and no turn would share its prefix.
        """
        has_later = any(message["role"] == "system" for message in messages[1:])
        if not has_later or self._traits.shows_later_system_messages:
            return messages

        folded = messages[:1]
        follows_reply = False  # whether the last of them was a system message that is now the user's
        for message in messages[1:]:
            is_system = message["role"] == "system"
            if (is_system and folded[-1]["role"] != "assistant") or (follows_reply and message["role"] == "user"):
                folded[-1] = folded[-1] | {"content": _joined(folded[-1]["content"], message["content"])}
                follows_reply &= is_system
            else:
                folded.append(message | {"role": "user"} if is_system else message)
                follows_reply = is_system
        return folded

    def _adapt_reply(self, message: Message) -> Message:
        """The message with its thinking and its calls where the template looks for them."""
        traits = self._traits
        if not isinstance(message["content"], str):
            return message
        split = thinking_and_text(message, traits.layout)
        has_calls = "tool_calls" in message

        if split.text == message["content"] and not split.reasoning:
            if traits.thinking_key and thinking.THINK.closing in split.text:  # or the template would split it there
                message = message | {traits.thinking_key: ""}
        elif traits.thinking_key is None:
            message = without_thinking(message, self._inline(message["content"], split))
        elif has_calls and split.text and traits.refuses_thinking_with_text_and_calls:
            message = without_thinking(message, "") | {traits.thinking_key: f"{split.reasoning}\n\n{split.text}"}
        else:
            message = without_thinking(message, split.text) | {traits.thinking_key: split.reasoning}

        if has_calls and self._call_tags and not traits.calls_per_message:
            return _with_calls_as_text(message, self._call_tags)
        return message

    def _inline(self, content: str, split: thinking.Split) -> str:
        """Content that begins with its thinking, for a template that takes it in no other way."""
        layout = self._traits.layout
        tags = layout if isinstance(layout, thinking.Tags) else thinking.THINK
        opening = self._traits.opened_thinking
        if content == split.text or (tags.opening not in content and tags.closing not in content):
            opening = opening or f"{tags.opening}\n"
            return opening + split.reasoning + tags.ending(after=opening) + split.text
        return content if tags.opening in content else opening + content


def _with_calls_as_text(message: Message, tags: tuple[str, str]) -> Message:
    texts = [message["content"]] if message["content"] else []
    for call in message["tool_calls"]:
        function = {"name": call["function"].get("name"), "arguments": call["function"]["arguments"]}
        texts.append(f"{tags[0]}\n{json.dumps(function, ensure_ascii=False)}\n{tags[1]}")
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": "\n".join(texts)}


def _joined(first: object, second: object) -> object:
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return [*as_parts(first), *as_parts("\n\n"), *as_parts(second)]


def _shapes(messages: list[Message]) -> Iterator[object]:
    """For each message, what may decide whether a template writes it."""
    kinds = [(message["role"], "tool_calls" in message, bool(message["content"])) for message in messages]
    return zip([None, *kinds], kinds, [*kinds[1:], None], strict=False)


def _mark(number: int) -> str:
    return f"_71809_{number}_"


def _marked(message: Message, number: int) -> Message:
    """The message with a mark as its last call's name, or else as its text."""
    if "tool_calls" not in message:
        return message | {"content": _mark(number)} if message["content"] else message
    *others, last = message["tool_calls"]
    last = last | {"function": last["function"] | {"name": _mark(number)}}
    return message | {"tool_calls": [*others, last]}
