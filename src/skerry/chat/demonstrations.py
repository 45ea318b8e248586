"""Written chats as episodes, in the tokens that a session would have had if the model had said them."""

import os
from collections.abc import Collection, Sequence
from typing import Any

from skerry.chat.messages import normalise
from skerry.chat.rendering import CHEAP_CHARACTERS, DIGEST_MARK, Renderer, Tools
from skerry.chat.sizes import USUAL_TOKEN_CHARACTERS, HugePrompt, count_characters, is_large, to_store
from skerry.errors import BadMessages, ContextOverflow
from skerry.records import Episode, Message, Turn


class Demonstrator:
    """Turns the rows of supervised training into episodes."""

    def __init__(self, renderer: Renderer, stop_ids: Collection[int], max_context_tokens: int | None) -> None:
        self._renderer, self._limit = renderer, max_context_tokens or 2**62
        self._stop_tokens = {renderer.decode([token], special=True) for token in stop_ids} - {""}

    def episode(self, chat: Sequence[Any], replies: int, tools: Tools) -> Episode:
        """The assistant's messages among the last `replies` become turns, which have no log-probs."""
        episode = Episode()
        episode.messages = normalise(chat, episode.images)
        try:
            self._add_turns(episode, len(episode.messages) - replies, tools)
        except HugePrompt as overflow:
            if not episode.turns:
                return Episode(messages=to_store(episode.messages), drop_reason="prompt_too_long", error=str(overflow))
            return self.fitted(episode, is_cut=True)
        return self.fitted(episode)

    def _add_turns(self, episode: Episode, first: int, tools: Tools) -> None:
        """Add a turn for each reply from the message `first` on. Raises `HugePrompt` where the rest cannot fit."""
        renderer, messages = self._renderer, episode.messages
        if is_large(messages):
            messages = renderer.capacity(self._limit).cut(messages)
        known: dict[str, list[int]] = {}
        text, ids = "", list[int]()
        for index in range(first, len(messages)):
            if messages[index]["role"] != "assistant":
                continue
            prompt, reply = self._split(messages[: index + 1], tools)
            if not prompt.startswith(text):  # the template has rewritten an earlier turn
                text, ids = "", []
            after = ids[-1] if ids else None
            context = ids + renderer.encode(prompt[len(text) :], after, episode.images, known, self._limit)
            if not context:
                raise BadMessages("A reply has nothing before it.")
            is_huge = renderer.exceeds(reply, self._limit)
            if is_huge:  # in any usual text, this much reaches the limit
                reply = reply[: max(CHEAP_CHARACTERS, 2 * USUAL_TOKEN_CHARACTERS * self._limit)]
            said = renderer.encode(reply, context[-1], {}, known)
            episode.turns.append(Turn(context, said, [], [], "stop"))
            text, ids = prompt + reply, context + said
            # A little past the limit, a later turn may fit again, once the template has dropped the thinking.
            if is_huge or (len(context) > 2 * self._limit and len(prompt) > CHEAP_CHARACTERS):
                raise HugePrompt(len(ids), self._limit)
        if len(messages) < len(episode.messages):
            raise renderer.capacity(self._limit).refusal(count_characters(episode.messages))

    def fitted(self, episode: Episode, is_cut: bool = False) -> Episode:
        """Only what a model could learn from by imitation, cut at the limit of the context.

        `is_cut` says that turns beyond that limit are missing already.
        """
        turns = [
            Turn(turn.context, turn.ids[: self._limit - len(turn.context)], [], [], turn.finish)
            for turn in episode.turns
            if len(turn.context) < self._limit and turn.ids
        ]
        kept = Episode(turns, episode.messages, branches=episode.branches, images=episode.images)
        if not turns:
            error = ContextOverflow(len(episode.turns[0].context), self._limit)
            kept.drop_reason, kept.error = "prompt_too_long", str(error)
        else:
            kept.limited = is_cut or kept.action_tokens < episode.action_tokens
        if kept.drop_reason or kept.limited:
            kept.messages = to_store(kept.messages)
        return kept

    def _split(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        """The text before the last message, and that message up to the token that ends it."""
        renderer = self._renderer
        prompt, whole = renderer.render(messages[:-1], tools, "open"), renderer.render(messages, tools, "closed")
        start = len(prompt)
        if not whole.startswith(prompt):
            # The template writes a finished chat in another way. What another reply would change is this one.
            other = renderer.render([*messages[:-1], {"role": "assistant", "content": DIGEST_MARK}], tools, "closed")
            start = renderer.token_start(whole, len(os.path.commonprefix([other, whole])))  # noqa: RUF071
        reply = whole[start:]
        if any(str(call["function"].get("name")) not in reply for call in messages[-1].get("tool_calls", ())):
            raise BadMessages("The model's chat template ignores tool calls. Set chat_template to one that shows them.")
        for closers in ({renderer.closing_token or ""} - {""}, self._stop_tokens):
            if ends := [reply.rindex(closer) + len(closer) for closer in closers if closer in reply]:
                return whole[:start], reply[: max(ends)]
        return whole[:start], reply + (renderer.tokenizer.eos_token or "")
