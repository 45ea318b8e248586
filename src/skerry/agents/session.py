"""One episode's conversations with the model. It alone turns messages into tokens."""

import asyncio
import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from skerry.agents.clock import OwnClock
from skerry.chat import images
from skerry.chat.messages import digests_in, normalise
from skerry.chat.rendering import Renderer, Tools
from skerry.chat.sizes import Capacity, HugePrompt, count_characters, is_large, to_store
from skerry.chat.tool_calls import CallParser, Malformed
from skerry.chat.transcript import SampledReply, Transcript
from skerry.engines.protocol import Engine, Request, Sampling
from skerry.errors import ContextOverflow, ImageCut, LimitReached, Refusal
from skerry.records import Episode, Message, Turn, derive_seed
from skerry.tokens import TokenStore

EMPTY_REPLIES = 64  # past its limit, an agent gets this many before an error
NO_TURN = Turn([], [], [], [], "length")


@dataclasses.dataclass(frozen=True)
class Sampler:
    """The model as sessions see it."""

    engine: Engine
    renderer: Renderer
    parser: CallParser
    sampling: Sampling
    max_context_tokens: int
    max_turns: int
    max_episode_tokens: int | None = None

    @property
    def capacity(self) -> Capacity:
        return self.renderer.capacity(self.max_context_tokens)


@dataclasses.dataclass(frozen=True)
class Reply:
    messages: list[Message]  # the conversation, which ends with this reply
    text: str  # what this call sampled, unparsed
    said: SampledReply
    stop_string: str | None = None  # the caller's own, if one ended the reply
    malformed: str | None = None  # what is wrong with its tool call

    @property
    def calls(self) -> list[dict[str, Any]]:
        return self.said.message.get("tool_calls", [])


class Session:
    """`seed` is equal across a group, so that siblings get the same problem. `sampling_seed` is this episode's own."""

    def __init__(self, sampler: Sampler, seed: int, sampling_seed: int) -> None:
        self.sampler, self.seed, self.episode, self.clock = sampler, seed, Episode(), OwnClock()
        self.refusal: Refusal | None = None  # of the last request
        self.overflow: Refusal | None = None  # of the latest request that passed a limit
        self._sampling_seed = sampling_seed
        self._transcript = Transcript(sampler.renderer, sampler.parser, sampler.max_context_tokens)
        self._tokens = TokenStore()
        self._messages_read = 0  # of the episode's messages, by the model
        self._calls = self._empty_replies = self._sampled = 0
        self._under_way: dict[asyncio.Task[Any], int] = {}  # the tokens that each may still take

    async def chat(self, messages: Any) -> str:
        """Sample the assistant's next turn, and return its text.

        For messages that are too large to be worth sending, an agent's process sends their `HugePrompt`.
        """
        if isinstance(messages, HugePrompt):
            self.note(messages)
            raise messages
        reply = await self.serve(self.adopt(messages))
        self.commit(reply)
        return reply.text

    def adopt(self, messages: Any, read_files: bool = True) -> list[Message]:
        """Messages in the shape that the other methods take."""
        with self._noting_refusal():
            return normalise(messages, self.episode.images, read_files)

    async def serve(
        self, messages: list[Message], tools: Tools = (), max_tokens: int | None = None, stop: Sequence[str] = ()
    ) -> Reply:
        """For an agent with a loop of its own. Past a limit its replies are empty, so it can still score itself."""
        try:
            return await self.sample(messages, tools, max_tokens, stop)
        except LimitReached:
            self._empty_replies += 1
            if self._empty_replies > EMPTY_REPLIES:
                raise
            message = {"role": "assistant", "content": ""}
            return Reply([*messages, message], "", SampledReply("", "", "", message, NO_TURN))

    async def sample(
        self, messages: list[Message], tools: Tools = (), max_tokens: int | None = None, stop: Sequence[str] = ()
    ) -> Reply:
        """The reply is not part of the episode until it is committed."""
        self.episode.messages = self.episode.messages or messages
        with self._noting_refusal():
            prompt, context = self.encode(messages, tools)
            turn = await self._generate(context, messages, max_tokens, stop)
        return self._read(turn, prompt, messages, tools, stop)

    async def resume(self, before: Reply, text: str, tools: Tools = ()) -> Reply:
        """Append untrained text to a reply that is still open, and sample on."""
        with self._noting_refusal():
            context = self._transcript.extend(before.said.turn, text, {})
            turn = await self._generate(context, before.messages, None, ())
        reply = self._read(turn, before.said.prompt + before.said.written + text, before.messages[:-1], tools, ())
        so_far = self.sampler.renderer.without_special(before.said.written) + text
        whole = {"role": "assistant", "content": so_far + reply.text}
        written = before.said.written + text + reply.said.written
        said = dataclasses.replace(reply.said, prompt=before.said.prompt, written=written)
        return dataclasses.replace(reply, messages=[*reply.messages[:-1], whole], said=said)

    def encode(self, messages: list[Message], tools: Tools = ()) -> tuple[str, list[int]]:
        """The prompt as text and as ids. One that is far beyond the context raises `HugePrompt`."""
        if is_large(messages, tools):
            self._refuse_if_huge(messages, tools)
        prompt = self.sampler.renderer.render(messages, tools)
        return prompt, self._transcript.encode(prompt, tools, self.episode.images)

    def commit(self, reply: Reply) -> None:
        episode, kept = self.episode, len(self.episode.messages) - 1
        if reply.said.turn is NO_TURN:
            return
        if episode.turns and (reply.messages[:kept] != episode.messages[:kept] or not self._goes_on(reply)):
            episode.branches = [*episode.branches, episode.messages]
        episode.turns.append(reply.said.turn)
        episode.messages = reply.messages
        self._messages_read = len(reply.messages)
        episode.unfinished_thinking = reply.said.is_still_thinking
        self._sampled += len(reply.said.turn.ids)
        self._transcript.add(reply.said)

    def revoke(self, reply: Reply) -> None:
        """Take back a reply that did not reach the agent."""
        self.episode.turns = [turn for turn in self.episode.turns if turn is not reply.said.turn]
        if self.episode.messages is reply.messages:
            self.episode.messages = reply.messages[:-1]

    def note(self, refusal: Refusal) -> None:
        """Remember that a request was refused, in case the agent dies of it."""
        self.refusal = copy.copy(refusal)  # without its traceback, whose frames hold the request
        if isinstance(refusal, ContextOverflow | LimitReached):
            self.overflow = self.refusal

    def close(self) -> None:
        """Cancel the requests that the agent did not wait for. Forget huge unread text, and images not shown."""
        for task in self._under_way:
            task.cancel()
        episode = self.episode
        episode.messages = episode.messages[: self._messages_read] + to_store(episode.messages[self._messages_read :])
        if episode.images:
            shown = {digest for messages in (episode.messages, *episode.branches) for digest in digests_in(messages)}
            shown |= {images.locate(token)[0] for turn in episode.turns for token in turn.context if token < 0}
            episode.images = {digest: content for digest, content in episode.images.items() if digest in shown}

    def _refuse_if_huge(self, messages: list[Message], tools: Tools) -> None:
        """Raise `HugePrompt` for a chat that cannot fit, before a template makes several copies of it."""
        capacity = self.sampler.capacity
        if overflow := capacity.overflow(messages, tools):
            raise overflow
        for message in messages:
            is_shown_whole = message["role"] != "assistant" and isinstance(message["content"], str)
            if is_shown_whole and self.sampler.renderer.exceeds(message["content"], capacity.tokens):
                raise capacity.refusal(count_characters([messages, tools]))

    def _goes_on(self, reply: Reply) -> bool:
        earlier = self.episode.turns[-1].context
        return len(reply.messages) > len(self.episode.messages) or len(reply.said.turn.context) > len(earlier)

    @contextlib.contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        try:
            self.refusal = None
            yield
        except Refusal as refusal:
            self.note(refusal)
            raise

    async def _generate(
        self, context: list[int], messages: list[Message], max_tokens: int | None, stop: Sequence[str]
    ) -> Turn:
        sampler, task, sampling = self.sampler, asyncio.current_task(), self.sampler.sampling
        assert task is not None
        left = (sampler.max_episode_tokens or 2**62) - self._sampled - sum(self._under_way.values())
        if left < 1 or len(self.episode.turns) + len(self._under_way) >= sampler.max_turns:
            self.episode.limited = True
            raise LimitReached("The episode has reached agent.max_turns or rollout.max_episode_tokens.")
        if (room := sampler.max_context_tokens - len(context)) < 1:
            # An image's tokens have markers among them, so the next one after the limit tells.
            splits_image = next((images.locate(token)[1] for token in context[len(context) + room :] if token < 0), 0)
            raise (ImageCut if splits_image else ContextOverflow)(len(context), sampler.max_context_tokens)
        most = min(sampling.max_new_tokens, room, left, max_tokens or room)
        if stop or most < sampling.max_new_tokens:
            sampling = dataclasses.replace(sampling, max_new_tokens=most, stop=(*sampling.stop, *stop))
        self._calls += 1
        shown = {digest: self.episode.images[digest] for digest in digests_in(messages)}
        self._under_way[task] = most
        try:
            with self.clock.stopped():
                turn = await sampler.engine.generate(
                    Request(context, sampling, derive_seed(self._sampling_seed, self._calls), shown, self.seed)
                )
        finally:
            del self._under_way[task]
        return turn.stored_in(self._tokens)

    def _read(self, turn: Turn, prompt: str, messages: list[Message], tools: Tools, stop: Sequence[str]) -> Reply:
        renderer, sampling = self.sampler.renderer, self.sampler.sampling
        has_stop_id = bool(turn.ids) and turn.ids[-1] in sampling.stop_ids
        body = renderer.decode(turn.ids[: len(turn.ids) - has_stop_id], special=True)
        stop_token = renderer.decode(turn.ids[-1:], special=True) if has_stop_id else ""
        # The run's stop strings stay in the text. The caller's are left out, as its API promises.
        ends: list[tuple[int, str]] = [(body.index(own) + len(own), "") for own in sampling.stop if own in body]
        end, stop_string = min([*ends, *((body.index(own), own) for own in stop if own in body), (len(body), "")])
        text = renderer.without_special(body[:end])
        message: Message = {"role": "assistant", "content": text}
        malformed = None
        if tools:
            try:
                message = self.sampler.parser.parse(body[:end], prompt, tools)
            except Malformed as error:
                malformed = str(error)
            for index, call in enumerate(message.get("tool_calls", ())):
                call["id"] = f"{derive_seed(self._calls, len(prompt), body, index):09x}"[:9]  # as Mistral requires
        said = SampledReply(prompt, body + stop_token, stop_token, message, turn)
        return Reply([*messages, message], text, said, stop_string or None, malformed)
