"""Scoring episodes, in worker processes."""

import copy
import math
import os
from collections.abc import Sequence
from typing import Any

from skerry.agents.reward_parts import RewardPart, RewardParts, failed
from skerry.agents.scores import record
from skerry.config_agent import AgentConfig
from skerry.records import Episode, Message, Task
from skerry.runtime.hosts import WorkerDied, WorkerError
from skerry.runtime.workers import Workers

STOP_SECONDS = 2


class Rewards:
    """`own` names the part that the agent scores by itself."""

    def __init__(self, config: AgentConfig, own: str | None = None, local: bool = False) -> None:
        self._config, self._parts, self._local = config, RewardParts(config), local
        self._weights = {name: part.weight for name, part in self._parts.items()} | ({own: 1.0} if own else {})
        self.columns = {name: part.signature.label for part in self._parts.values() for name in part.columns}
        self.takes = {name for part in self._parts.values() for name in part.signature.args}
        self.trainer_state: dict[str, Any] = {"global_step": 0, "max_steps": 0}
        args = {name: value for name, value in config.args.items() if name in self.takes}
        guest, size = (RewardParts, AgentConfig(reward=config.reward, args=args)), min(os.cpu_count() or 1, 8)
        self._workers = Workers(
            "agent.reward", guest, config.workers or size, STOP_SECONDS, config, self._parts if local else None
        )

    async def start(self) -> None:
        for shared in {part.is_async for part in self._parts.values()}:
            await self._workers.warm_up(shared)

    async def close(self) -> None:
        await self._workers.close()

    async def score_episode(self, task: Task, episode: Episode, seed: int) -> None:
        arguments = task.row | {
            "task": task.row,
            "prompt": task.prompt,
            "answer": task.answer,
            "completion": episode.completion,
            "solution_str": episode.completion,  # verl's name
            "messages": episode.messages,
            "truncated": episode.truncated,
            "seed": seed,
        }
        for part in self._parts.values():
            if not part.per_group and _is_open(episode):
                await self._apply(part, arguments, [episode])

    async def score_group(self, task: Task, episodes: Sequence[Episode]) -> None:
        """Run the functions in TRL's form, then add up each episode's parts."""
        for part in self._parts.values():
            if part.per_group and (usable := [episode for episode in episodes if _is_open(episode)]):
                await self._apply(part, self._trl_arguments(task, usable), usable)
        for episode in episodes:
            if _is_open(episode) and self._weights:
                self._total(episode)

    def _trl_arguments(self, task: Task, episodes: Sequence[Episode]) -> dict[str, Any]:
        columns = task.row | {"prompts": task.prompt} | ({} if task.answer is None else {"answer": task.answer})
        return {name: [value] * len(episodes) for name, value in columns.items() if name != "prompt"} | {
            "completions": [
                e.completion if isinstance(task.prompt, str) else _replies(task.prompt, e) for e in episodes
            ],
            "completion_ids": [[token for turn in episode.turns for token in turn.ids] for episode in episodes],
            "trainer_state": self.trainer_state,
        }

    async def _apply(self, part: RewardPart, arguments: dict[str, Any], episodes: Sequence[Episode]) -> None:
        arguments, seconds, count = part.signature.select(arguments), self._config.timeout, len(episodes)
        if self._local:  # so that here too the function cannot change what is stored, or what its siblings get
            arguments = copy.deepcopy(arguments)
        method, timed_out = "score_async" if part.is_async else "score", False
        try:
            scores = await self._workers.call(part.is_async, seconds, method, part.name, arguments, count)
        except TimeoutError:
            scores, timed_out = failed(f"it ran past agent.timeout = {seconds:g} s", count), True
        except (WorkerDied, WorkerError) as error:
            scores = failed(str(error), count)
        for episode, score in zip(episodes, scores, strict=True):
            record(episode, part.name, score, self._weights)
            if timed_out:
                episode.drop_reason = "timeout"

    def _total(self, episode: Episode) -> None:
        terms = [weight * episode.parts[name] for name, weight in self._weights.items() if name in episode.parts]
        success = self._config.success
        if not terms:
            episode.drop_reason = "unscored"
        elif not math.isfinite(sum(terms)):
            episode.drop_reason, episode.error = "reward_error", f"The weighted sum of {terms} is not finite."
        elif success and success not in episode.parts and success not in self._weights:
            episode.drop_reason = "reward_error"
            episode.error = f'agent.success = "{success}", but the rewards gave only: {", ".join(episode.parts)}.'
        else:
            episode.reward = math.fsum(terms)
            episode.success = episode.parts.get(success) if success else episode.reward


def _is_open(episode: Episode) -> bool:
    """One that timed out may have its reward already."""
    return episode.drop_reason is None and episode.reward is None


def _replies(prompt: list[Message], episode: Episode) -> list[Message]:
    """What follows the prompt, which may have been given a system message."""
    is_system = [[message["role"] for message in chat[:1]] == ["system"] for chat in (episode.messages, prompt)]
    return episode.messages[len(prompt) + (is_system == [True, False]) :] or episode.messages[-1:]
