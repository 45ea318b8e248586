"""Plays a group: runs each episode's agent in a session, checks what it left, and has it scored."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from skerry.agents.functions import reraise_if_stopping, user_traceback
from skerry.agents.rewards import Rewards
from skerry.agents.session import ContextOverflow, Sampler, Session
from skerry.records import Episode, EpisodeDrop, Group, Message, Task, derive_seed

Agent = Callable[[Task, Session], Awaitable[object]]


@dataclass(frozen=True)
class SingleTurn:
    """The agent that asks once."""

    system: str | None = None

    def messages(self, task: Task) -> list[Message]:
        messages = [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else task.prompt
        if self.system is None or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self.system}, *messages]

    async def __call__(self, task: Task, session: Session) -> None:
        await session.chat(self.messages(task))


@dataclass(frozen=True)
class Player:
    agent: Agent
    sampler: Sampler
    rewards: Rewards
    group_size: int
    seed: int
    timeout: float
    slots: asyncio.Semaphore

    async def play(self, group: Group) -> None:
        """Fill in the group's episodes. One that fails gets a drop reason; only a `RunError` is raised."""
        seed = derive_seed(self.seed, group.task.position) % 2**31  # small enough for any library's generator
        episodes = [asyncio.create_task(self._play_one(group, index, seed)) for index in range(self.group_size)]
        try:
            group.episodes = await asyncio.gather(*episodes)
        except BaseException:
            for episode in episodes:
                episode.cancel()
            await asyncio.gather(*episodes, return_exceptions=True)
            raise
        await self.rewards.score_group(group.task, group.episodes)

    async def _play_one(self, group: Group, index: int, seed: int) -> Episode:
        session = Session(self.sampler, seed, derive_seed(self.seed, group.task.position, group.attempt, index))
        episode = session.episode
        async with self.slots:
            try:
                async with session.deadline(self.timeout) as clock:
                    await self.agent(group.task, session)
                episode.drop_reason = _defect(episode)
            except BaseException as error:
                reraise_if_stopping(error)
                if clock.expired():
                    episode.drop_reason, episode.error = (
                        "timeout",
                        f"An episode ran past agent.timeout = {self.timeout:g} s.",
                    )
                elif isinstance(error, ContextOverflow) and not episode.turns:
                    episode.drop_reason, episode.error = "prompt_too_long", str(error)
                else:
                    episode.drop_reason, episode.error = "agent_error", user_traceback(error)
            await self.rewards.score_episode(group.task, episode, seed)
        return episode


def _defect(episode: Episode) -> EpisodeDrop | None:
    if not episode.turns or not all(turn.context for turn in episode.turns):
        return "empty_tokens"
    if not episode.action_tokens:
        return "no_action_tokens"
    for turn in episode.turns:
        if not (len(turn.ids) == len(turn.logprobs) == len(turn.versions) and math.isfinite(sum(turn.logprobs))):
            return "logprob_misalign"
    return None
