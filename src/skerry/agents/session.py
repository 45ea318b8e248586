"""One episode's conversations with the model. Only a session turns an agent's messages into tokens."""

import asyncio
import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Sequence

from skerry.agents.clock import OwnClock
from skerry.chat import images
from skerry.chat.format import ChatFormat, ParsedReply
from skerry.chat.history import continued
from skerry.chat.messages import ToolCall, image_digests, normalise
from skerry.chat.rendering import NO_VARIABLES, Renderer, Tools, Variables
from skerry.chat.replies import ReplyReader, SampledReply
from skerry.chat.sizes import Capacity, HugePrompt, count_characters, is_large, to_store
from skerry.chat.transcript import Transcript
from skerry.engines.protocol import Engine, Request, Sampling
from skerry.errors import ContextOverflow, ImageCut, LimitReached, Refusal
from skerry.records import Episode, LastReply, Message, Turn, derive_seed
from skerry.storage.branches import BranchWriter
from skerry.tokens import TokenStore

EMPTY_REPLIES = 64  # past its limit, an agent gets this many before an error
NO_TURN = Turn([], [], [], [], "length")  # the turn of such a reply
NO_LIMIT = 2**62
CALL_ID_LETTERS = 9  # as Mistral's template requires


@dataclasses.dataclass(frozen=True)
class Sampler:
    """The model as sessions see it: its engine, its chat format, and the run's settings for sampling."""

    engine: Engine
    format: ChatFormat
    sampling: Sampling
    max_context_tokens: int
    max_turns: int
    max_episode_tokens: int | None = None

    @property
    def renderer(self) -> Renderer:
        return self.format.renderer

    @property
    def capacity(self) -> Capacity:
        """The most text that a context could hold."""
        return self.renderer.capacity(self.max_context_tokens)


@dataclasses.dataclass(frozen=True)
class Reply:
    """The answer to one request: what was sampled, and the conversation that ends with it."""

    messages: list[Message]
    sampled: SampledReply
    for_rewards: LastReply = dataclasses.field(default_factory=LastReply)

    @property
    def parsed(self) -> ParsedReply:
        return self.sampled.parsed

    @property
    def text(self) -> str:
        """What this request sampled, with its thinking."""
        return self.parsed.text

    @property
    def calls(self) -> list[ToolCall]:
        return self.parsed.calls

    @property
    def stop_string(self) -> str | None:
        """The request's own stop string, if one ended the reply."""
        return self.sampled.stop_string

    @property
    def malformed(self) -> str | None:
        """What is wrong with its tool call."""
        return self.parsed.malformed


class Session:
    """Samples replies for an agent, and records them as the turns of its `episode`.

    A request takes three steps: `normalise` the messages, `sample` a reply, and `commit` it. `chat` does all three.

    `seed` is equal across a group, so that its episodes get the same problem. `sampling_seed` is this episode's own.
    """

    def __init__(self, sampler: Sampler, seed: int, sampling_seed: int) -> None:
        self.sampler = sampler
        self.seed = seed
        self.variables: Variables = NO_VARIABLES  # the task's own, for the chat template
        self.episode = Episode()
        self.clock = OwnClock()
        self.refusal: Refusal | None = None  # of the last request
        self.overflow: Refusal | None = None  # of the latest request that passed a limit

        self._sampling_seed = sampling_seed
        self._reader = ReplyReader(sampler.format, sampler.sampling.stop_ids, sampler.sampling.stop)
        self._transcript = Transcript(sampler.format, sampler.max_context_tokens)
        self._token_store = TokenStore()
        self._branch_writer = BranchWriter()

        self._messages_read = 0  # how many of the episode's messages the model has read or written
        self._reply_before_last = LastReply()
        self._engine_calls = 0
        self._side_sessions = 0
        self._empty_replies = 0
        self._sampled_tokens = 0
        self._running: dict[asyncio.Task[object], int] = {}  # requests, with the tokens that each may still take

    async def chat(self, messages: object) -> str:
        """Sample the assistant's next turn, and return its text.

        For messages that are too large to be worth sending, an agent's process sends their `HugePrompt`.
        """
        if isinstance(messages, HugePrompt):
            self.note_refusal(messages)
            raise messages

        reply = await self.sample_or_empty(self.normalise(messages))
        self.commit(reply)
        return reply.text

    def aside(self) -> Session:
        """A session for a request that is no part of the episode: it is not trained, and counts against no limit."""
        self._side_sessions += 1
        session = Session(self.sampler, self.seed, derive_seed(self._sampling_seed, "aside", self._side_sessions))
        session.clock = self.clock
        session.variables = self.variables
        return session

    def normalise(self, messages: object, read_files: bool = True) -> list[Message]:
        """Messages in the shape that the other methods take. Their images go into the episode."""
        with self._noting_refusal():
            return normalise(messages, self.episode.images, read_files)

    def encode(
        self, messages: list[Message], tools: Tools = (), variables: Variables = NO_VARIABLES
    ) -> tuple[str, list[int]]:
        """The prompt as text and as ids. One that is far beyond the context raises `HugePrompt`."""
        if is_large(messages, tools):
            self._refuse_if_huge(messages, tools)
        prompt = self.sampler.format.prompt(messages, tools, {**self.variables, **variables})
        if tools:
            self.sampler.format.check_calls()
        return prompt, self._transcript.encode(prompt, tools, self.episode.images)

    async def sample(
        self,
        messages: list[Message],
        tools: Tools = (),
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        variables: Variables = NO_VARIABLES,
    ) -> Reply:
        """Sample a reply, which is not part of the episode until it is committed."""
        if not self.episode.messages:  # so that an episode whose first request fails still shows it
            self.episode.messages = messages

        with self._noting_refusal():
            prompt, context = self.encode(messages, tools, variables)
            turn = await self._generate(context, messages, max_tokens, stop)

        sampled = self._read(turn, prompt, tools, stop)
        parsed = sampled.parsed
        conversation = [*messages, parsed.as_message()]
        if messages[-1]["role"] == "assistant":  # the model went on with it
            conversation[-2:] = [continued(messages[-1], conversation[-1])]
        return Reply(conversation, sampled, self._for_rewards(sampled.completion, parsed, prompt))

    async def sample_or_empty(
        self,
        messages: list[Message],
        tools: Tools = (),
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        variables: Variables = NO_VARIABLES,
    ) -> Reply:
        """As `sample`, but past a limit the reply is empty, so that an agent with its own loop can still score."""
        try:
            return await self.sample(messages, tools, max_tokens, stop, variables)
        except LimitReached:
            self._empty_replies += 1
            if self._empty_replies > EMPTY_REPLIES:
                raise

        nothing = SampledReply(NO_TURN, prompt="", written="", stop_token="", completion="", parsed=ParsedReply())
        return Reply([*messages, nothing.parsed.as_message()], nothing)

    async def continue_reply(self, before: Reply, inserted: str, tools: Tools = ()) -> Reply:
        """Append untrained text to a reply that is still open, and sample on. It all stays one message."""
        with self._noting_refusal():
            context = self._transcript.extend(before.sampled.turn, inserted, {})
            turn = await self._generate(context, before.messages, None, ())

        prompt = before.sampled.prompt
        written = before.sampled.written
        sampled = self._read(turn, prompt + written + inserted, tools, ())

        completion = written + inserted + sampled.completion
        parsed = self.sampler.format.parse(completion, prompt)
        messages = [*before.messages[:-1], parsed.as_message()]
        whole = dataclasses.replace(sampled, prompt=prompt, written=written + inserted + sampled.written)
        return Reply(messages, whole, self._for_rewards(completion, parsed, prompt))

    def commit(self, reply: Reply) -> None:
        """Make a reply the episode's next turn."""
        turn = reply.sampled.turn
        if turn is NO_TURN:
            return

        episode = self.episode
        if episode.turns and not self._continues_conversation(reply):
            self._branch_writer.add(episode.messages)
            episode.branches = self._branch_writer.branches

        episode.turns.append(turn)
        episode.messages = reply.messages
        episode.unfinished_thinking = reply.parsed.is_unfinished
        self._reply_before_last = episode.reply
        episode.reply = reply.for_rewards
        self._messages_read = len(reply.messages)
        self._sampled_tokens += len(turn.ids)
        self._transcript.add(reply.sampled)

    def revoke(self, reply: Reply) -> None:
        """Take back a committed reply that did not reach the agent."""
        self.episode.turns = [turn for turn in self.episode.turns if turn is not reply.sampled.turn]
        if self.episode.messages is reply.messages:
            self.episode.messages = reply.messages[:-1]
            self.episode.reply = self._reply_before_last

    def note_refusal(self, refusal: Refusal) -> None:
        """Remember that a request was refused, in case the agent dies of it."""
        self.refusal = copy.copy(refusal)  # without its traceback, whose frames hold the request
        if isinstance(refusal, ContextOverflow | LimitReached):
            self.overflow = self.refusal

    def close(self) -> None:
        """Cancel the requests that the agent did not wait for. Forget huge unread text, and images not shown."""
        for task in self._running:
            task.cancel()

        episode = self.episode
        read = episode.messages[: self._messages_read]
        unread = episode.messages[self._messages_read :]
        episode.messages = read + to_store(unread)

        if episode.images:
            shown = _shown_images(episode)
            episode.images = {digest: content for digest, content in episode.images.items() if digest in shown}

    @contextlib.contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        try:
            self.refusal = None
            yield
        except Refusal as refusal:
            self.note_refusal(refusal)
            raise

    def _refuse_if_huge(self, messages: list[Message], tools: Tools) -> None:
        """Raise `HugePrompt` for a chat that cannot fit, before a template makes several copies of it."""
        capacity = self.sampler.capacity
        if overflow := capacity.overflow(messages, tools):
            raise overflow

        for message in messages:
            # A template may leave out an assistant's thinking.
            is_shown_whole = message["role"] != "assistant" and isinstance(message["content"], str)
            if is_shown_whole and self.sampler.renderer.exceeds(message["content"], capacity.tokens):
                raise capacity.refusal(count_characters([messages, tools]))

    def _continues_conversation(self, reply: Reply) -> bool:
        """Whether a reply adds to the episode's latest conversation. If not, that is kept as a branch."""
        messages = self.episode.messages
        before_last = len(messages) - 1  # the agent may send the last reply back in another form
        if reply.messages[:before_last] != messages[:before_last]:
            return False

        has_more_messages = len(reply.messages) > len(messages)
        has_longer_context = len(reply.sampled.turn.context) > len(self.episode.turns[-1].context)
        return has_more_messages or has_longer_context

    async def _generate(
        self, context: list[int], messages: list[Message], max_tokens: int | None, stop: Sequence[str]
    ) -> Turn:
        """Have the engine sample one turn, within the episode's limits and the request's own."""
        sampling = self.sampler.sampling
        limit = min(self._episode_tokens_left(), self._context_tokens_left(context), max_tokens or NO_LIMIT)
        if stop or limit < sampling.max_new_tokens:
            limit = min(limit, sampling.max_new_tokens)
            sampling = dataclasses.replace(sampling, max_new_tokens=limit, stop=(*sampling.stop, *stop))

        self._engine_calls += 1
        seed = derive_seed(self._sampling_seed, self._engine_calls)
        shown = {digest: self.episode.images[digest] for digest in image_digests(messages)}
        request = Request(context, sampling, seed, shown, group=self.seed)

        task = asyncio.current_task()
        assert task is not None
        self._running[task] = sampling.max_new_tokens
        try:
            with self.clock.stopped():
                turn = await self.sampler.engine.generate(request)
        finally:
            del self._running[task]
        return turn.stored_in(self._token_store)

    def _episode_tokens_left(self) -> int:
        """How many tokens the episode may still sample. Raises `LimitReached` if it has no token or no turn left."""
        reserved = sum(self._running.values())
        tokens_left = (self.sampler.max_episode_tokens or NO_LIMIT) - self._sampled_tokens - reserved
        turns_left = self.sampler.max_turns - len(self.episode.turns) - len(self._running)
        if tokens_left < 1 or turns_left < 1:
            self.episode.limited = True
            raise LimitReached("The episode has reached agent.max_turns or rollout.max_episode_tokens.")
        return tokens_left

    def _context_tokens_left(self, context: list[int]) -> int:
        """The room for a reply behind `context`. Raises `ContextOverflow` if there is none."""
        limit = self.sampler.max_context_tokens
        if len(context) < limit:
            return limit - len(context)

        # An image's tokens have markers among them, so the next image token after the limit tells whether it is cut.
        image_token = next((token for token in context[limit:] if token < 0), None)
        if image_token is not None and images.locate(image_token).place > 0:
            raise ImageCut(len(context), limit)
        raise ContextOverflow(len(context), limit)

    def _for_rewards(self, completion: str, parsed: ParsedReply, prompt: str) -> LastReply:
        return LastReply(completion, parsed.reasoning, parsed.content, self.sampler.format.prefill(prompt))

    def _read(self, turn: Turn, prompt: str, tools: Tools, stop: Sequence[str]) -> SampledReply:
        """A turn as text and as a message. Its tool calls get ids, which are the same each time that it is played."""
        sampled = self._reader.read(turn, prompt, tools, stop)
        for index, call in enumerate(sampled.parsed.calls):
            number = derive_seed(self._engine_calls, len(prompt), sampled.body, index)
            call["id"] = f"{number:0{CALL_ID_LETTERS}x}"[:CALL_ID_LETTERS]
        return sampled


def _shown_images(episode: Episode) -> set[str]:
    """The digests of the images in an episode's conversations and in its turns' contexts."""
    digests = set(image_digests(episode.messages))
    for messages in episode.branches:
        digests.update(image_digests(messages))
    for sample in episode.samples():
        digests.update(images.locate(token).digest for token in set(sample.ids) if token < 0)
    return digests
