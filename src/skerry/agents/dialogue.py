"""A conversation that Skerry drives, in which the model's replies and observations take turns."""

from skerry.agents.observations import Observation
from skerry.agents.session import Reply, Session
from skerry.chat.messages import ToolCall, is_chat
from skerry.chat.rendering import Tools
from skerry.errors import ContextOverflow, LimitReached
from skerry.records import Message


class Dialogue:
    """Starts with `messages`. `observe_as` is the value of `agent.observations`: "user", "tool" or "inline"."""

    def __init__(self, session: Session, messages: list[Message], observe_as: str, tools: Tools = ()) -> None:
        self._session = session
        self._observe_as = observe_as
        self.tools = tools
        self._messages = session.normalise(messages)
        self._reply: Reply | None = None
        self._inline_text: str | None = None  # to append to that reply before the model goes on

    async def next_reply(self) -> Reply | None:
        """Sample the model's next turn. None if a limit has ended the episode."""
        session = self._session
        try:
            if self._reply and self._inline_text is not None:
                self._reply = await session.continue_reply(self._reply, self._inline_text, self.tools)
            else:
                self._reply = await session.sample(self._messages, self.tools)
        except ContextOverflow, LimitReached:
            if not session.episode.turns:
                raise
            return None
        session.commit(self._reply)
        self._messages = self._reply.messages
        self._inline_text = None
        return self._reply

    def observe(self, content: Observation, call: ToolCall | None = None) -> None:
        """Add what the model reads next, as the answer to `call` if there is one."""
        is_reply_open = self._reply is not None and not self._reply.sampled.stop_token
        if self._observe_as == "inline" and is_reply_open and isinstance(content, str):
            self._inline_text = (self._inline_text or "") + content
            return

        added: object
        if is_chat(content):
            added = content
        elif self._observe_as == "tool":
            answers = {"name": call["function"]["name"], "tool_call_id": call["id"]} if call else {}
            added = [{"role": "tool", "content": content} | answers]
        else:
            added = [{"role": "user", "content": content}]
        self._messages = self._messages + self._session.normalise(added)
        self._session.episode.messages = self._messages
