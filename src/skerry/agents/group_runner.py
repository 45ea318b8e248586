"""Plays a group: runs each episode's agent in a session, checks what it left, and has it scored."""

import asyncio
import dataclasses
import functools
import math
import re
from typing import Any

from skerry.agents.agent import Agent
from skerry.agents.failures import mark_timeout
from skerry.agents.rewards import Rewards
from skerry.agents.session import Sampler, Session
from skerry.chat.rows import variables_of
from skerry.chat.sizes import to_store
from skerry.config import AgentConfig, credentials
from skerry.errors import ContextOverflow, ImageCut, LimitReached, MediaUnresolved, SkerryError
from skerry.records import Episode, EpisodeDrop, Group, Task, derive_seed
from skerry.workers.functions import reraise_if_stopping, user_traceback
from skerry.workers.rpc import WorkerDied, WorkerError

# How an overflow reads in a traceback: from session.chat, from OpenAI's clients and from Anthropic's.
OVERFLOW_WORDS = re.compile("no room for a reply|maximum context length|prompt is too long|request_too_large")


@dataclasses.dataclass(frozen=True)
class GroupRunner:
    """Plays groups with one agent. `slots` bounds the episodes that run at once, over all groups."""

    agent: Agent[Any]
    sampler: Sampler
    rewards: Rewards
    config: AgentConfig
    group_size: int
    seed: int
    slots: asyncio.Semaphore

    async def play(self, group: Group) -> None:
        """Fill in the group's episodes. One that fails gets a drop reason; only a `RunError` is raised."""
        if group.task.problem:
            group.episodes = [Episode(drop_reason="bad_row", error=group.task.problem) for _ in range(self.group_size)]
            return
        seed = derive_seed(self.seed, group.task.position) % 2**31  # small enough for any library's generator
        episodes = [asyncio.create_task(self._play_one(group, index, seed)) for index in range(self.group_size)]
        try:
            group.episodes = await asyncio.gather(*episodes)
        except BaseException:
            for episode in episodes:
                if not episode.cancelling():  # a second time would cut its cleaning up short
                    episode.cancel()
            await asyncio.gather(*episodes, return_exceptions=True)
            raise
        await self.rewards.score_group(group.task, group.episodes)
        for finished in group.episodes:
            self._scrub_errors(finished)
            finished.environment = None
        if all(episode.drop_reason == "prompt_too_long" for episode in group.episodes):
            task = group.task
            group.task = dataclasses.replace(task, row=to_store(task.row), prompt=to_store(task.prompt))

    def _scrub_errors(self, episode: Episode) -> None:
        """Take the secrets among the arguments out of the episode's errors, which are stored."""
        for args in (self.config.args, *(part.args for part in self.config.reward.values())):
            episode.error = episode.error and credentials.scrub(episode.error, args)
            if isinstance(episode.info.get("close_error"), str):
                episode.info["close_error"] = credentials.scrub(episode.info["close_error"], args)

    async def _play_one(self, group: Group, index: int, seed: int) -> Episode:
        sampling_seed = derive_seed(self.seed, group.task.position, group.attempt, index)
        async with self.slots:
            episode = await self.agent.with_worker(functools.partial(self._attempt, group.task, seed, sampling_seed))
            await self.rewards.score_episode(group.task, episode, seed)
        return episode

    async def _attempt(self, task: Task, seed: int, sampling_seed: int, worker: object) -> Episode:
        session = Session(self.sampler, seed, sampling_seed)
        episode = session.episode
        try:
            session.variables = variables_of(task.row)
            async with session.clock.deadline(self.config.timeout):
                await self.agent.play(task, session, worker)
            if session.refusal:
                _note_refusal(session.refusal, episode)
        except BaseException as error:
            reraise_if_stopping(error)
            if session.clock.expired:
                mark_timeout(episode, self.config, f"An episode ran past agent.timeout = {self.config.timeout:g} s.")
                episode.limited |= episode.failure is not None
            elif isinstance(error, WorkerDied):
                episode.drop("agent_error", f"The agent failed: {error}.")
            elif not _note_refusal(_cause(error, session), episode):
                has_traceback = isinstance(error, SkerryError | WorkerError)
                episode.drop("agent_error", str(error) if has_traceback else user_traceback(error))
        finally:
            session.close()
        episode.drop_reason = episode.drop_reason or _defect(episode)
        return episode


def _cause(error: BaseException, session: Session) -> BaseException:
    """The refusal that an agent died of, or else its error. With parallel calls, that need not be the last request."""
    if session.overflow and OVERFLOW_WORDS.search(str(error)):
        return session.refusal or session.overflow
    return session.refusal or error


def _note_refusal(cause: BaseException, episode: Episode) -> bool:
    """If `cause` is the session's refusal of a request, note what that means for the episode, and return True."""
    if isinstance(cause, MediaUnresolved):
        episode.drop_reason = "vlm_media_unresolved"
    elif not isinstance(cause, ContextOverflow | LimitReached):
        return False
    elif episode.turns:
        episode.limited = True
        return True
    else:
        episode.drop_reason = "vlm_truncation" if isinstance(cause, ImageCut) else "prompt_too_long"
    episode.error = str(cause)
    return True


def _defect(episode: Episode) -> EpisodeDrop | None:
    """What is wrong with the episode's tokens, if anything."""
    if not episode.turns or not all(turn.context for turn in episode.turns):
        return "empty_tokens"
    if not episode.action_tokens:
        return "no_action_tokens"
    for turn in episode.turns:
        if not (len(turn.ids) == len(turn.logprobs) == len(turn.versions) and math.isfinite(sum(turn.logprobs))):
            return "logprob_misalign"
    return None
