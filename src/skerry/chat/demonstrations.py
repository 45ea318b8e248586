"""Written chats as episodes, in the tokens that a session would have had if the model had said them."""

from collections.abc import Collection, Sequence

from skerry.chat.messages import normalise
from skerry.chat.rendering import CHEAP_CHARACTERS, DIGEST_MARK, Renderer, Tools
from skerry.chat.sizes import USUAL_TOKEN_CHARACTERS, HugePrompt, count_characters, is_large, to_store
from skerry.errors import BadMessages, ContextOverflow
from skerry.records import Episode, Message, Turn
from skerry.tokens import TokenStore
from skerry.tokens.deltas import common_length

NO_LIMIT = 2**62


class Demonstrator:
    """Turns the rows of supervised training into episodes."""

    def __init__(self, renderer: Renderer, stop_ids: Collection[int], max_context_tokens: int | None) -> None:
        self._renderer = renderer
        self._limit = max_context_tokens or NO_LIMIT
        self._stop_tokens = {renderer.decode([token], special=True) for token in stop_ids} - {""}

    def episode(self, chat: Sequence[object], replies: int, tools: Tools) -> Episode:
        """The episode of a chat. The assistant's messages among the last `replies` become turns, with no log-probs."""
        episode = Episode()
        episode.messages = normalise(chat, episode.images)
        try:
            self._add_turns(episode, len(episode.messages) - replies, tools)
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

    def _add_turns(self, episode: Episode, first: int, tools: Tools) -> None:
        """Add a turn for each reply from the message `first` on. Raises `HugePrompt` where the rest cannot fit."""
        renderer = self._renderer
        messages = episode.messages
        if is_large(messages):
            messages = renderer.capacity(self._limit).cut(messages)

        store = TokenStore()
        encoded_pieces: dict[str, list[int]] = {}
        text_so_far = ""
        ids_so_far: list[int] = []
        for index in range(first, len(messages)):
            if messages[index]["role"] != "assistant":
                continue

            prompt, reply = self._split_last_message(messages[: index + 1], tools)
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

    def _split_last_message(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        """The text before the last message, and that message up to the token that ends it."""
        open_prompt = self._renderer.render(messages[:-1], tools, "open")
        whole = self._renderer.render(messages, tools, "closed")
        start = len(open_prompt) if whole.startswith(open_prompt) else self._find_reply_start(whole, messages, tools)
        reply = whole[start:]

        names = [str(call["function"].get("name")) for call in messages[-1].get("tool_calls", ())]
        if any(name not in reply for name in names):
            raise BadMessages("The model's chat template ignores tool calls. Set chat_template to one that shows them.")
        return whole[:start], self._up_to_stop_token(reply)

    def _find_reply_start(self, whole: str, messages: list[Message], tools: Tools) -> int:
        """Where the last message starts, for a template that writes a finished chat in another way than a prompt.

        That is the first place that another reply would change.
        """
        other_reply = {"role": "assistant", "content": DIGEST_MARK}
        other = self._renderer.render([*messages[:-1], other_reply], tools, "closed")
        return self._renderer.token_start(whole, common_length(other, whole))

    def _up_to_stop_token(self, reply: str) -> str:
        """The reply up to the template's closing token, or else its last stop token. With neither, it gets EOS."""
        closing_token = self._renderer.closing_token
        if closing_token and closing_token in reply:
            closers = [closing_token]
        else:
            closers = [token for token in self._stop_tokens if token in reply]

        if not closers:
            return reply + (self._renderer.tokenizer.eos_token or "")
        return reply[: max(reply.rindex(closer) + len(closer) for closer in closers)]
