"""The vocabulary: the records that pass between the parts of Skerry.

    Task     one row of data, with the prompt that is made from it
    Group    the episodes that were sampled for one task, whose rewards are compared with each other
    Episode  one attempt at a task: its turns, its conversation and its reward
    Turn     one call of the model: the tokens that it read, and those that it sampled
    Sample   one token sequence for the trainer, which holds one turn or several

A run draws tasks, plays a group for each, and trains on the samples of the groups' episodes.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

from skerry.tokens import TokenSequence, TokenStore
from skerry.tokens.prefix_index import PrefixIndex

# A message of a chat as OpenAI's API and chat templates have it: "role", "content", and whatever else its author adds.
Message = dict[str, Any]
Prompt = str | list[Message]

# Why a turn ended: at a stop token or stop string, or at a limit on tokens.
Finish = Literal["stop", "length"]

# Why an episode is left out of its group.
EpisodeDrop = Literal[
    "empty_tokens",
    "no_action_tokens",
    "logprob_misalign",
    "vlm_media_unresolved",
    "vlm_truncation",
    "bad_row",
    "agent_error",
    "timeout",
    "reward_error",
    "unscored",
]

# Why a whole group is not trained. The audit adds "unmerged", for groups whose steps an island could not merge.
GroupDrop = Literal["prompt_too_long", "incomplete_group", "stale", "dynamic_filter", "interrupted"]


@dataclass(frozen=True, slots=True)
class Task:
    """One row of data, at its place in the run's order of tasks."""

    position: int
    row: dict[str, Any]
    prompt: Prompt
    answer: Any = None
    images: tuple[Any, ...] = ()  # as the row has them: paths, bytes or Pillow images
    setup: int = 0  # which of the run's agent setups plays it
    problem: str | None = None  # why its row cannot be used


@dataclass(frozen=True)
class Feedback:
    """What an environment's `step` returns. Numbers in `info` become curves, and the rest is stored."""

    observation: Any = None
    reward: float = 0.0
    done: bool = False
    truncated: bool = False
    info: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True, init=False)
class Turn:
    """One call of the model. Each sampled id has its log-prob and the version of the policy that sampled it.

    The context may be given as a list. In an episode, the turns' contexts share the tokens that they have in common.
    """

    context: TokenSequence  # [context tokens], all that the model read
    ids: list[int]  # [sampled tokens]
    logprobs: list[float]  # [sampled tokens]
    versions: list[int]  # [sampled tokens]
    finish: Finish

    def __init__(
        self, context: Sequence[int], ids: list[int], logprobs: list[float], versions: list[int], finish: Finish
    ) -> None:
        object.__setattr__(self, "context", TokenSequence(context))
        object.__setattr__(self, "ids", ids)
        object.__setattr__(self, "logprobs", logprobs)
        object.__setattr__(self, "versions", versions)
        object.__setattr__(self, "finish", finish)

    @property
    def sequence(self) -> TokenSequence:
        """The context, and then the sampled ids."""
        return self.context + self.ids

    def stored_in(self, store: TokenStore) -> Turn:
        """The same turn, with a context that points into the store that its episode's turns share."""
        context = store.add(self.sequence)[: len(self.context)]
        return Turn(context, self.ids, self.logprobs, self.versions, self.finish)


@dataclass(slots=True)
class Sample:
    """One token sequence for the trainer, and the turns that were sampled along it."""

    ids: TokenSequence
    turns: list[Turn]


@dataclass(frozen=True, slots=True)
class LastReply:
    """An episode's last reply, as rewards get it."""

    completion: str = ""  # all of it, with any special tokens but the one that ended it
    reasoning: str = ""
    content: str = ""  # without its thinking and its tool calls
    prefill: str = ""  # the text that `content` goes on from, if the prompt began the reply


@dataclass(slots=True)
class Episode:
    """One attempt at a task."""

    turns: list[Turn] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # the latest conversation

    reward: float | None = None  # None until it is scored, and for good if it cannot be
    success: float | None = None  # the score that pass rates count
    parts: dict[str, float] = field(default_factory=dict)  # the reward's parts, by name
    info: dict[str, Any] = field(default_factory=dict)  # what the agent, environment and rewards report

    drop_reason: EpisodeDrop | Literal["prompt_too_long"] | None = None  # why it is not trained
    error: str | None = None

    branches: Sequence[list[Message]] = field(default_factory=list)  # earlier conversations that the agent rewrote
    turn_rewards: list[float] = field(default_factory=list)  # an environment's reward for each turn
    images: dict[str, bytes] = field(default_factory=dict)  # those that its messages show, by digest

    limited: bool = False  # a limit on turns, tokens or time ended it
    failure: Literal["limit", "timeout"] | None = None  # what left it with no score, if it is trained as a failure
    spoiled: bool = False  # it is such a failure, and no setting names its reward: it has its group's lowest, or 0
    unfinished_thinking: bool = False  # the last reply ends within its thinking

    # These two are for the rewards, and are not stored.
    reply: LastReply = field(default=LastReply(), compare=False)
    environment: bytes | None = field(default=None, compare=False)  # a snapshot, if a reward takes `environments`

    @property
    def action_tokens(self) -> int:
        """How many tokens the model sampled."""
        return sum(len(turn.ids) for turn in self.turns)

    @property
    def truncated(self) -> bool:
        """Whether a limit ended the episode or cut off its last reply."""
        if self.limited:
            return True
        return bool(self.turns) and self.turns[-1].finish == "length"

    @property
    def has_timed_out_unscored(self) -> bool:
        """Whether a time-out left it with no score.

        If that is true of every episode, the likely cause is a service that is down, and not the model.
        """
        return self.failure == "timeout" and self.spoiled

    def drop(self, reason: EpisodeDrop, error: str) -> None:
        """Leave the episode out of its group, because of an error."""
        self.drop_reason = reason
        self.error = error

    def samples(self) -> list[Sample]:
        """The sequences to train on, with each turn in exactly one.

        A turn extends the longest sample that its context begins with. If there is none, it begins a sample.
        """
        if not self.turns:
            return []
        if all(later.context.startswith(earlier.sequence) for earlier, later in pairwise(self.turns)):
            return [Sample(self.turns[-1].sequence, list(self.turns))]  # the usual case, which needs no search
        return _split_into_samples(self.turns)


@dataclass(slots=True)
class Group:
    """The episodes that were sampled for one draw of a task."""

    id: str
    task: Task
    attempt: int  # rises each time that the task is drawn again because its group went stale
    version: int  # of the policy when the group started: no token of it is older
    episodes: list[Episode] = field(default_factory=list)

    @property
    def usable(self) -> list[Episode]:
        """The episodes that were not dropped."""
        return [episode for episode in self.episodes if episode.drop_reason is None]


def derive_seed(*parts: object) -> int:
    """A seed that depends on nothing but `parts`, so that no random state needs saving or sharing."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def _split_into_samples(turns: list[Turn]) -> list[Sample]:
    """The samples of an episode whose agent rewrote its history."""
    samples: list[Sample] = []
    index = PrefixIndex[tuple[int, int]]()  # each sample's number, with each length that it has had
    for turn in turns:
        ids = turn.sequence.toarray()
        prefixes = index.prefixes_of(ids[: len(turn.context)].tobytes())
        extendable = sorted(number for number, length in prefixes if len(samples[number].ids) == length)

        if extendable:
            number = max(extendable, key=lambda number: len(samples[number].ids))
            samples[number].ids = turn.sequence
            samples[number].turns.append(turn)
        else:
            number = len(samples)
            samples.append(Sample(turn.sequence, [turn]))
        index.add(ids.tobytes(), (number, len(ids)))
    return samples
