"""The vocabulary: a task is drawn as a group of episodes, and an episode is made of turns."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, Literal

Message = dict[str, Any]
Prompt = str | list[Message]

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
GroupDrop = Literal[
    "prompt_too_long", "incomplete_group", "stale", "dynamic_filter", "interrupted"
]  # and "unmerged": see Books


@dataclass(frozen=True, slots=True)
class Task:
    """One row of data, at its place in the run's task order."""

    position: int
    row: dict[str, Any]
    prompt: Prompt
    answer: Any = None
    images: tuple[Any, ...] = ()
    cast: int = 0  # which of the run's agents plays it
    problem: str | None = None  # why its row cannot be used


@dataclass(frozen=True)
class Feedback:
    """What an environment's `step` returns. Numbers in `info` become curves, and the rest is stored."""

    observation: Any = None
    reward: float = 0.0
    done: bool = False
    truncated: bool = False
    info: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class Turn:
    """One model call. Each sampled id has its log-prob and the version of the policy that sampled it."""

    context: list[int]
    ids: list[int]
    logprobs: list[float]
    versions: list[int]
    finish: Literal["stop", "length"]


@dataclass(slots=True)
class Sample:
    """One token sequence, and the turns that were sampled along it."""

    ids: list[int]
    turns: list[Turn]


@dataclass(slots=True)
class Episode:
    """One attempt at a task. `reward` is None until it is scored, and stays None if it cannot be."""

    turns: list[Turn] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # the latest conversation
    reward: float | None = None
    success: float | None = None
    parts: dict[str, float] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    drop_reason: EpisodeDrop | Literal["prompt_too_long"] | None = None
    error: str | None = None
    branches: list[list[Message]] = field(default_factory=list)  # the conversations that it left behind
    turn_rewards: list[float] = field(default_factory=list)  # an environment's
    images: dict[str, bytes] = field(default_factory=dict)  # by digest
    limited: bool = False  # a limit on turns, tokens or time ended it
    failure: Literal["limit", "timeout"] | None = None  # what left it with no score, if it is trained as a failure
    spoiled: bool = False  # it is such a failure, and no setting names its reward: it has its group's lowest, or 0
    unfinished_thinking: bool = False  # the last prompt opened the thinking, and the reply never closed it

    @property
    def action_tokens(self) -> int:
        return sum(len(turn.ids) for turn in self.turns)

    @property
    def truncated(self) -> bool:
        return self.limited or (bool(self.turns) and self.turns[-1].finish == "length")

    @property
    def has_timed_out_unscored(self) -> bool:
        """If every episode has, the likely cause is a service that is down and not the model."""
        return self.failure == "timeout" and self.spoiled

    @property
    def completion(self) -> str:
        """The last thing that the model said."""
        return next((message["content"] for message in reversed(self.messages) if message["role"] == "assistant"), "")

    def samples(self) -> list[Sample]:
        """Each turn in exactly one sample: a turn extends the sample that its context starts with, or begins one."""
        samples: list[Sample] = []
        for turn in self.turns:
            for sample in sorted(samples, key=lambda sample: -len(sample.ids)):
                if turn.context[: len(sample.ids)] == sample.ids:
                    sample.ids = turn.context + turn.ids
                    sample.turns.append(turn)
                    break
            else:
                samples.append(Sample(turn.context + turn.ids, [turn]))
        return samples


@dataclass(slots=True)
class Group:
    """The episodes of one draw of a task. `attempt` rises when the task is drawn again after going stale."""

    id: str
    task: Task
    attempt: int
    version: int  # of the policy when the group started: no token of it is older
    episodes: list[Episode] = field(default_factory=list)

    @property
    def usable(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.drop_reason is None]


def derive_seed(*parts: object) -> int:
    """A seed that depends on nothing but `parts`, so that no random state needs saving or sharing."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
