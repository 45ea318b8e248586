"""The `agent` workload's environment, for Skerry."""

import asyncio
from collections import Counter

from workloads import OBSERVATION, delay

import skerry

STARTED = Counter[str]()  # episodes by question; async environments share one process


class Environment:
    async def reset(self, prompt: list[dict[str, str]], median_delay: float, turns: int) -> None:
        self._chat, self._median, self._turns, self._turn = prompt, median_delay, turns, 0
        self._episode = STARTED[prompt[-1]["content"]]
        STARTED[prompt[-1]["content"]] += 1

    async def step(self, action: str) -> skerry.Feedback:
        await asyncio.sleep(self._median * delay(self._chat, self._episode, self._turn))
        self._turn += 1
        return skerry.Feedback(OBSERVATION, done=self._turn == self._turns)
