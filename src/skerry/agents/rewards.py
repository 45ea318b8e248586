"""Scoring episodes: synchronous functions in worker processes, asynchronous ones on the event loop."""

import asyncio
import copy
import math
import os
from collections.abc import Sequence
from typing import Any

import cloudpickle

from skerry.agents.reward_parts import RewardPart, RewardParts, Score
from skerry.config import AgentConfig
from skerry.errors import UsageError
from skerry.records import Episode, Task
from skerry.runtime.hosts import WorkerDied, WorkerError
from skerry.runtime.pool import Pool


class Rewards:
    def __init__(self, config: AgentConfig) -> None:
        self._config, self._parts = config, RewardParts(config)
        self.columns = self._parts.columns
        self.trainer_state: dict[str, Any] = {"global_step": 0, "max_steps": 0}
        blocking = {name: config.reward[name] for name, part in self._parts.items() if not part.is_async}
        args = {key: value for key, value in config.args.items() if any(self._parts[n].takes(key) for n in blocking)}
        in_workers = config.model_copy(update={"reward": blocking, "args": args})
        try:
            cloudpickle.dumps(in_workers)
        except Exception as error:
            raise UsageError(
                f"agent.reward cannot be sent to a worker process ({error}). "
                'Name it as "file.py:function", or make it async, which runs it in this process.'
            ) from None
        self._pool = Pool(config.workers or min(os.cpu_count() or 1, 8), RewardParts, in_workers)
        self._needs_pool = bool(blocking)

    async def start(self) -> None:
        if self._needs_pool:
            await self._pool.warm_up()

    async def close(self) -> None:
        await self._pool.close()

    async def score_episode(self, task: Task, episode: Episode, seed: int) -> None:
        arguments = task.row | {
            "task": task.row,
            "prompt": task.prompt,
            "answer": task.answer,
            "completion": episode.completion,
            "messages": episode.messages,
            "truncated": episode.truncated,
            "seed": seed,
        }
        for part in self._parts.values():
            if not part.per_group and episode.drop_reason is None:
                await self._apply(part, arguments, [episode])

    async def score_group(self, task: Task, episodes: Sequence[Episode]) -> None:
        """Run the functions in TRL's form, then add up each episode's parts."""
        for part in self._parts.values():
            if part.per_group and (usable := [episode for episode in episodes if episode.drop_reason is None]):
                await self._apply(part, self._trl_arguments(task, usable), usable)
        for episode in episodes:
            if episode.drop_reason is None:
                self._total(episode)

    def _trl_arguments(self, task: Task, episodes: Sequence[Episode]) -> dict[str, Any]:
        columns = task.row | {"prompts": task.prompt} | ({} if task.answer is None else {"answer": task.answer})
        return {name: [value] * len(episodes) for name, value in columns.items() if name != "prompt"} | {
            "completions": [e.completion if isinstance(task.prompt, str) else _replies(task, e) for e in episodes],
            "completion_ids": [[token for turn in episode.turns for token in turn.ids] for episode in episodes],
            "trainer_state": self.trainer_state,
        }

    async def _apply(self, part: RewardPart, arguments: dict[str, Any], episodes: Sequence[Episode]) -> None:
        arguments = {name: value for name, value in arguments.items() if part.takes(name)}
        seconds, count, reason = self._config.timeout, len(episodes), "reward_error"
        try:
            if part.is_async:
                async with asyncio.timeout(seconds):
                    # A copy, so that the function cannot change what is stored, or what its siblings get.
                    scores = await part.score_async(copy.deepcopy(arguments), count)
            else:
                scores = await self._pool.call(seconds, "score", part.name, arguments, count)
        except TimeoutError:
            scores, reason = part.failed(f"it ran past agent.timeout = {seconds:g} s", count), "timeout"
        except (WorkerDied, WorkerError) as error:
            scores = part.failed(str(error), count)
        for episode, score in zip(episodes, scores, strict=True):
            self._record(part, score, episode)
            if score.error is not None:
                episode.drop_reason, episode.error = "timeout" if reason == "timeout" else "reward_error", score.error

    def _record(self, part: RewardPart, score: Score, episode: Episode) -> None:
        if score.value is not None:
            episode.parts[part.name] = score.value
        for name, value in score.curves.items():
            episode.parts[f"{part.name}/{name}" if name in self._parts or name in episode.parts else name] = value
        episode.info |= score.info

    def _total(self, episode: Episode) -> None:
        terms = [part.weight * episode.parts[name] for name, part in self._parts.items() if name in episode.parts]
        success = self._config.success
        if not terms:
            episode.drop_reason = "unscored"
        elif not math.isfinite(sum(terms)):
            episode.drop_reason, episode.error = "reward_error", f"The weighted sum of {terms} is not finite."
        elif success and success not in episode.parts and success not in self._parts:
            episode.drop_reason = "reward_error"
            episode.error = f'agent.success = "{success}", but the rewards gave only: {", ".join(episode.parts)}.'
        else:
            episode.reward = math.fsum(terms)
            episode.success = episode.parts.get(success) if success else episode.reward


def _replies(task: Task, episode: Episode) -> list[dict[str, Any]]:
    """What follows the prompt, which may have been given a system message."""
    first = episode.messages[:1]
    added_system = first != task.prompt[:1] and bool(first) and first[0]["role"] == "system"
    return episode.messages[len(task.prompt) + added_system :]
