"""Written chats as episodes, in the tokens that a session would have had if the model had said them."""

import re
from collections.abc import Iterator, Sequence

from skerry.chat.format import ChatFormat
from skerry.chat.history import continued, thinking_and_text
from skerry.chat.messages import normalise
from skerry.chat.rendering import CHEAP_CHARACTERS, NO_VARIABLES, Tools, Variables
from skerry.chat.sizes import USUAL_TOKEN_CHARACTERS, HugePrompt, count_characters, is_large, to_store
from skerry.errors import BadMessages, ContextOverflow
from skerry.records import Episode, Message, Turn
from skerry.tokens import TokenStore

NO_LIMIT = 2**62

Replies = Iterator[tuple[str, str]]  # the text of each turn's prompt, and of its reply


class Demonstrator:
    """Turns the rows of supervised training into episodes."""

    def __init__(self, chat_format: ChatFormat, max_context_tokens: int | None) -> None:
        self._format = chat_format
        self._renderer = chat_format.renderer
        self._limit = max_context_tokens or NO_LIMIT

    def episode(
        self, chat: Sequence[object], replies: int, tools: Tools = (), variables: Variables = NO_VARIABLES
    ) -> Episode:
        """The episode of a chat. The assistant's messages among the last `replies` become turns, with no log-probs.

        With no `replies`, the chat is one message whose text is a whole templated chat.
        """
        episode = Episode()
        episode.messages = normalise(chat, episode.images)
        try:
            self._add_turns(episode, len(episode.messages) - replies, tools, variables)
        except HugePrompt as overflow:
            if not episode.turns:
                return Episode(messages=to_store(episode.messages), drop_reason="prompt_too_long", error=str(overflow))
            return self.fitted(episode, is_cut=True)
        return self.fitted(episode)

    def fitted(self, episode: Episode, is_cut: bool = False) -> Episode:
        """An episode cut at the limit of the context, with only what imitation needs: no rewards or log-probs.

        `is_cut` says that turns beyond that limit are missing already.
        """
        fitted = Episode(messages=episode.messages, branches=episode.branches, images=episode.images)
        for turn in episode.turns:
            room = self._limit - len(turn.context)
            if room > 0 and turn.ids:
                fitted.turns.append(Turn(turn.context, turn.ids[:room], [], [], turn.finish))

        if fitted.turns:
            fitted.limited = is_cut or fitted.action_tokens < episode.action_tokens
        else:
            fitted.drop_reason = "prompt_too_long"
            fitted.error = str(ContextOverflow(len(episode.turns[0].context), self._limit))

        if fitted.drop_reason or fitted.limited:
            fitted.messages = to_store(fitted.messages)
        return fitted

    def _add_turns(self, episode: Episode, first: int, tools: Tools, variables: Variables) -> None:
        """Add a turn for each reply from the message `first` on. Raises `HugePrompt` where the rest cannot fit."""
        renderer = self._renderer
        messages = episode.messages
        if is_large(messages):
            messages = renderer.capacity(self._limit).cut(messages)

        if first < len(episode.messages):
            replies = self._replies_of(messages, first, tools, variables)
        else:
            replies = self._replies_in_text(messages)

        store = TokenStore()
        encoded_pieces: dict[str, list[int]] = {}
        text_so_far = ""
        ids_so_far: list[int] = []
        for prompt, reply in replies:
            if not prompt.startswith(text_so_far):  # the template has rewritten an earlier turn
                text_so_far = ""
                ids_so_far = []

            new_text = prompt[len(text_so_far) :]
            last_token = ids_so_far[-1] if ids_so_far else None
            context = ids_so_far + renderer.encode(new_text, last_token, episode.images, encoded_pieces, self._limit)
            if not context:
                raise BadMessages("A reply has nothing before it.")

            is_reply_huge = renderer.exceeds(reply, self._limit)
            if is_reply_huge:  # in any usual text, this much reaches the limit
                reply = reply[: max(CHEAP_CHARACTERS, 2 * USUAL_TOKEN_CHARACTERS * self._limit)]
            reply_ids = renderer.encode(reply, context[-1], {}, encoded_pieces)
            episode.turns.append(Turn(context, reply_ids, [], [], "stop").stored_in(store))
            text_so_far = prompt + reply
            ids_so_far = context + reply_ids

            # A little past the limit, a later turn may fit again, once the template has dropped the thinking.
            is_far_past_limit = len(context) > 2 * self._limit and len(prompt) > CHEAP_CHARACTERS
            if is_reply_huge or is_far_past_limit:
                raise HugePrompt(len(ids_so_far), self._limit)

        if len(messages) < len(episode.messages):
            raise renderer.capacity(self._limit).refusal(count_characters(episode.messages))
        if not episode.turns:
            raise BadMessages("A row has no reply, so nothing would be trained.")

    def _replies_of(self, messages: list[Message], first: int, tools: Tools, variables: Variables) -> Replies:
        """The prompt and the text of each assistant's message, from number `first` on."""
        messages = list(map(self._without_end_token, messages))
        chat = self._format.with_calls_apart(messages)
        first = len(self._format.with_calls_apart(messages[:first]))

        prefilled_prompts: dict[int, str] = {}
        if first > 1 and chat[first - 1]["role"] == chat[first]["role"] == "assistant":  # the reply is begun already
            prefilled_prompts[first - 1] = self._format.prompt(chat[:first], tools, variables)
            chat[first - 1 : first + 1] = [continued(chat[first - 1], chat[first])]
            first -= 1

        for index in range(first, len(chat)):
            if chat[index]["role"] == "assistant" and chat[index].get("weight") != 0:
                yield self._reply(chat[: index + 1], prefilled_prompts.get(index), tools, variables)

    def _reply(
        self, chat: list[Message], prefilled_prompt: str | None, tools: Tools, variables: Variables
    ) -> tuple[str, str]:
        """The prompt and the text of the chat's last message."""
        if thinking_and_text(chat[-1], self._format.traits.layout).is_unfinished:
            raise BadMessages(f"A reply's thinking never ends, so it was cut off: {chat[-1]['content']!r:.60}.")
        prompt = self._format.open_turn(chat[:-1], tools, variables)
        reply = self._format.write_reply(chat, prompt, tools, variables)
        if prefilled_prompt is None:
            return prompt, reply
        if not (prompt + reply).startswith(prefilled_prompt):
            raise BadMessages("The chat template rewrites the reply that the prompt begins. Give it as one message.")
        return prefilled_prompt, (prompt + reply).removeprefix(prefilled_prompt)

    def _without_end_token(self, message: Message) -> Message:
        """A reply without the token that ends it, which people add for trainers that do not."""
        content = message["content"]
        if message["role"] != "assistant" or not isinstance(content, str):
            return message
        for token in [self._renderer.tokenizer.eos_token, *self._format.traits.closers.tokens]:
            if token and content.rstrip().endswith(token):
                content = content.rstrip().removesuffix(token)
        return message | {"content": content}

    def _replies_in_text(self, messages: list[Message]) -> Replies:
        """The same, for a message whose text is a chat that the template has written already."""
        traits = self._format.traits
        text = messages[-1]["content"]
        if len(messages) > 1:
            raise BadMessages("data.system cannot be added to rows whose text is a templated chat already.")
        if not (self._format.is_templated(text) and traits.turn_header):
            raise BadMessages(f"A row's text is no chat in this model's template: {text!r:.60}. Give it as messages.")

        text = self._format.with_bos(text)
        closers = "|".join(map(re.escape, traits.closers.tokens)) or "(?!)"
        reply = re.compile(rf"(?:{re.escape(traits.opened_thinking)})?+(.*?)({closers}|\Z)", re.DOTALL)
        for header in re.finditer(re.escape(traits.turn_header), text):
            match = reply.match(text, header.end())
            if match and match[1]:
                closer = match[2] or traits.closers.after_text or self._renderer.tokenizer.eos_token
                yield text[: match.start(1)], match[1] + closer
