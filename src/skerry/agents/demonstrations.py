"""Written chats as episodes, in the tokens that a session would have had if the model had said them."""

import dataclasses
import os
from collections.abc import Collection, Sequence
from typing import Any

from skerry.agents.messages import normalise
from skerry.agents.rendering import DIGEST_MARK, Renderer, Tools
from skerry.errors import BadMessages, ContextOverflow
from skerry.records import Episode, Message, Turn


class Demonstrator:
    def __init__(self, renderer: Renderer, stop_ids: Collection[int], max_context_tokens: int | None) -> None:
        self._renderer, self._limit = renderer, max_context_tokens or 2**62
        self._stop_tokens = {renderer.decode([token], special=True) for token in stop_ids} - {""}

    def episode(self, chat: Sequence[Any], replies: int, tools: Tools) -> Episode:
        """The assistant's messages among the last `replies` become turns, which have no log-probs."""
        episode, renderer, known = Episode(), self._renderer, dict[str, list[int]]()
        episode.messages = messages = normalise(chat, episode.images)
        text, ids = "", list[int]()
        for index in range(len(messages) - replies, len(messages)):
            if messages[index]["role"] != "assistant":
                continue
            prompt, reply = self._split(messages[: index + 1], tools)
            if not prompt.startswith(text):  # the template has rewritten an earlier turn
                text, ids = "", []
            context = ids + renderer.encode(prompt[len(text) :], ids[-1] if ids else None, episode.images, known)
            if not context:
                raise BadMessages("A reply has nothing before it.")
            said = renderer.encode(reply, context[-1], {}, known)
            episode.turns.append(Turn(context, said, [], [], "stop"))
            text, ids = prompt + reply, context + said
        return self.fitted(episode)

    def fitted(self, episode: Episode) -> Episode:
        """Only what a model could learn from by imitation, cut at the limit of the context."""
        turns = [
            Turn(turn.context, turn.ids[: self._limit - len(turn.context)], [], [], turn.finish)
            for turn in episode.turns
            if len(turn.context) < self._limit and turn.ids
        ]
        kept = Episode(turns, episode.messages, branches=episode.branches, images=episode.images)
        if not turns:
            error = ContextOverflow(len(episode.turns[0].context), self._limit)
            return dataclasses.replace(kept, drop_reason="prompt_too_long", error=str(error))
        return dataclasses.replace(kept, limited=kept.action_tokens < episode.action_tokens)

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
