"""Scoring episodes, in worker processes."""

import asyncio
import copy
import math
import os
from collections.abc import Sequence
from typing import Any

from skerry.agents.failures import mark_timeout, score_failures
from skerry.agents.reward_parts import AS_CHATS, RewardPart, RewardParts, failed
from skerry.agents.scores import Score, record
from skerry.answers.final import open_marker
from skerry.config import AgentConfig
from skerry.records import Episode, Message, Task
from skerry.workers.rpc import RpcClient, WorkerDied, WorkerError
from skerry.workers.worker_pool import WorkerPool

STOP_SECONDS = 2  # for a function that is interrupted, before its process is killed
MOST_DEFAULT_WORKERS = 8


class Rewards:
    """Scores episodes with the functions of `agent.reward`. `own` names the part that the agent scores by itself."""

    def __init__(self, config: AgentConfig, own: str | None = None, local: bool = False) -> None:
        self._config = config
        self._parts = RewardParts(config)
        self._local = local
        self._weights = {name: part.weight for name, part in self._parts.items()} | ({own: 1.0} if own else {})
        self.columns = {name: part.signature.label for part in self._parts.values() for name in part.columns}
        self.takes = {name for part in self._parts.values() for name in part.signature.args}
        self.takes_environments = any(part.environment_class for part in self._parts.values())
        self.trainer_state: dict[str, Any] = {"global_step": 0, "max_steps": 0}
        args = {name: value for name, value in config.args.items() if name in self.takes}
        self._workers = WorkerPool(
            "agent.reward",
            RewardParts,
            AgentConfig(reward=config.reward, args=args, env=config.env if self.takes_environments else None),
            config,
            size=config.workers or min(os.cpu_count() or 1, MOST_DEFAULT_WORKERS),
            grace=STOP_SECONDS,
            local=self._parts if local else None,
        )

    async def start(self) -> None:
        for shared in {part.is_async for part in self._parts.values()}:
            await self._workers.warm_up(shared)

    async def close(self) -> None:
        await self._workers.close()

    async def score_episode(self, task: Task, episode: Episode, seed: int) -> None:
        """Run the functions that score one episode at a time."""
        # A column of either name reaches a function with **kwargs. One that names it is refused at the start.
        arguments = {"reasoning": episode.reply.reasoning, "content": episode.reply.content} | task.row
        arguments |= {
            "task": task.row,
            "prompt": task.prompt,
            "answer": task.answer,
            "completion": episode.reply.completion,
            "solution_str": episode.reply.completion,  # verl's name
            "messages": episode.messages,
            "truncated": episode.truncated,
            "unfinished_thinking": episode.unfinished_thinking,
            "seed": seed,
        }
        # A built-in reward needs no more than the text, and is then right in every chat format. Of a prefill it gets
        # only the marker, so that an answer which the prompt holds is never paid.
        text = open_marker(episode.reply.prefill) + episode.reply.content
        for part in self._parts.values():
            if not part.per_group and _is_open(episode):
                own = {"completion": text} if part.is_built_in else {}
                scores = await self._call(part, arguments | own, 1)
                self._record(part, episode, scores[0] if scores else None)

    async def score_group(self, task: Task, episodes: Sequence[Episode]) -> None:
        """Run the functions in TRL's form, add up each episode's parts, and give the failures their rewards."""
        for part in self._parts.values():
            if part.per_group and (usable := [episode for episode in episodes if _is_open(episode)]):
                scores = await self._call_together(part, task, usable) or await self._call_apart(part, task, usable)
                for episode, score in zip(usable, scores, strict=True):
                    self._record(part, episode, score)
        if not self._weights:  # distillation needs no rewards
            return
        for episode in filter(_is_open, episodes):
            self._total(episode)
        score_failures(episodes, self._config)

    async def _call_together(self, part: RewardPart, task: Task, episodes: Sequence[Episode]) -> list[Score] | None:
        return await self._call(part, self._trl_arguments(part, task, episodes), len(episodes))

    async def _call_apart(self, part: RewardPart, task: Task, episodes: Sequence[Episode]) -> list[Score | None]:
        """Score a group whose call timed out. Only the episodes that also time out alone get None."""
        if len(episodes) == 1:
            return [None]
        alone = await asyncio.gather(*(self._call_together(part, task, [episode]) for episode in episodes))
        scores = [result[0] if result else None for result in alone]
        innocent = [index for index, score in enumerate(scores) if score is not None]
        if 1 < len(innocent) < len(episodes):  # together again, since the function may compare them
            together = await self._call_together(part, task, [episodes[index] for index in innocent])
            for index, score in zip(innocent, together or (), strict=False):
                scores[index] = score
        return scores

    def _trl_arguments(self, part: RewardPart, task: Task, episodes: Sequence[Episode]) -> dict[str, Any]:
        """The arguments as TRL gives them: a list for each, with an entry for each episode."""
        columns = task.row | {"prompts": task.prompt}
        if task.answer is not None:
            columns["answer"] = task.answer
        arguments: dict[str, Any] = {name: [value] * len(episodes) for name, value in columns.items()}
        arguments.pop("prompt", None)
        arguments["completion_ids"] = [[token for turn in episode.turns for token in turn.ids] for episode in episodes]
        arguments["trainer_state"] = self.trainer_state
        if part.environment_class:
            arguments["environments"] = [episode.environment for episode in episodes]

        chat = [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else task.prompt
        as_chats = {"prompts": [chat] * len(episodes), "completions": [_replies(chat, episode) for episode in episodes]}
        if isinstance(task.prompt, str):
            return arguments | {"completions": [episode.reply.completion for episode in episodes], AS_CHATS: as_chats}
        return arguments | as_chats

    async def _call(self, part: RewardPart, arguments: dict[str, Any], count: int) -> list[Score] | None:
        """The scores of `count` episodes, or None if the call timed out."""
        as_chats = {AS_CHATS: arguments[AS_CHATS]} if AS_CHATS in arguments else {}
        arguments = part.signature.select(arguments) | as_chats
        if self._local:  # so that here too the function cannot change what is stored, or what its siblings get
            arguments = copy.deepcopy(arguments)

        async def call(worker: RpcClient[RewardParts]) -> list[Score]:
            async with asyncio.timeout(self._config.timeout):
                if part.is_async:
                    return await worker.call(RewardParts.score_async, part.name, arguments, count)
                return await worker.call(RewardParts.score, part.name, arguments, count)

        try:
            return await self._workers.run(part.is_async, call)
        except TimeoutError:
            return None
        except (WorkerDied, WorkerError) as error:
            return failed(str(error), count)

    def _record(self, part: RewardPart, episode: Episode, score: Score | None) -> None:
        if score is None:
            cause = f'The reward "{part.name}" ran past agent.timeout = {self._config.timeout:g} s.'
            mark_timeout(episode, self._config, cause)
        else:
            record(episode, part.name, score, self._weights)

    def _total(self, episode: Episode) -> None:
        """Set the episode's reward and success from its parts, or say why it has none."""
        terms = [weight * episode.parts[name] for name, weight in self._weights.items() if name in episode.parts]
        success = self._config.success
        lost_a_part = episode.truncated and len(terms) < len(self._weights)  # and with it, perhaps, its success
        if not terms and episode.truncated:
            episode.failure = "limit"
            episode.error = "An episode ran out of context, turns or tokens, and nothing scored it."
        elif not terms:
            episode.drop_reason = "unscored"
        elif not math.isfinite(sum(terms)):
            episode.drop("reward_error", f"The weighted sum of {terms} is not finite.")
        elif success and success not in episode.parts and success not in self._weights and not lost_a_part:
            episode.drop_reason = "reward_error"
            episode.error = f'agent.success = "{success}", but the rewards gave only: {", ".join(episode.parts)}.'
        else:
            episode.reward = math.fsum(terms)
            episode.success = episode.parts.get(success) if success else episode.reward


def _is_open(episode: Episode) -> bool:
    """Whether the episode is still to be scored."""
    return episode.drop_reason is None and episode.failure is None


def _replies(prompt: list[Message], episode: Episode) -> list[Message]:
    """The messages that follow the prompt, which may have been given a system message."""
    got_system_message = _has_system_message(episode.messages) and not _has_system_message(prompt)
    return episode.messages[len(prompt) + got_system_message :] or episode.messages[-1:]


def _has_system_message(chat: list[Message]) -> bool:
    return bool(chat) and chat[0]["role"] == "system"
