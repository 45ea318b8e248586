"""Times the gateway: whole calls over loopback, to an engine that answers at once, with a real tokenizer."""

import asyncio
import contextlib
import statistics
import time
from typing import Any

import aiohttp

from skerry.agents.gateway.server import Gateway
from skerry.agents.group_runner import GroupRunner
from skerry.agents.session import Sampler
from skerry.agents.setup import AgentSetup
from skerry.chat.format import ChatFormat
from skerry.chat.rendering import Renderer
from skerry.config import AgentConfig, GatewayConfig
from skerry.engines.protocol import Request, Sampling
from skerry.models.loading import load_tokenizer
from skerry.records import Group, Task, Turn

TURNS = 20


class Instant:
    """All sessions but the first wait here, each with a request open, until the first is done."""

    def __init__(self, tokenizer: Any, idle: int) -> None:
        self.ids = [*tokenizer.encode("Let me look at the next file and think it over. " * 4), tokenizer.eos_token_id]
        self.all_idle, self.done, self.answered = asyncio.Barrier(idle + 1), asyncio.Event(), 0

    async def generate(self, request: Request) -> Turn:
        if len(request.context) < 100:
            await self.all_idle.wait()
            await self.done.wait()
        elif not self.answered:
            await self.all_idle.wait()
        self.answered += 1
        if self.answered == TURNS:
            self.done.set()
        return Turn(request.context, self.ids, [-1.0] * len(self.ids), [0] * len(self.ids), "stop")


async def solve(session: Any, answer: int, path: str) -> dict[str, Any]:
    messages, seconds = [], []
    async with aiohttp.ClientSession(headers={"x-api-key": session.api_key}) as client:
        for turn in range(1 if answer else TURNS):
            text = "Hi" if answer else " ".join(f"line {session.seed % 97 + turn} word {n};" for n in range(24))
            messages.append({"role": "user", "content": text})
            started = time.perf_counter()
            body = {"input" if "responses" in path else "messages": messages}
            async with client.post(session.base_url + path, json=body) as reply:
                reply.raise_for_status()
                await reply.json()
            seconds.append(time.perf_counter() - started)
            messages.append({"role": "assistant", "content": "Let me look at the next file and think it over. " * 4})
    return {"reward": 1, "seconds": seconds[1:]}


async def measure(tokenizer: Any, path: str, idle: int) -> None:
    config, renderer = AgentConfig(run=solve, args={"path": path}), Renderer(tokenizer)
    setup, sampling = AgentSetup(config, None, debug=False), Sampling(64, stop_ids=frozenset({tokenizer.eos_token_id}))
    sampler = Sampler(Instant(tokenizer, idle), ChatFormat(renderer, config), sampling, 10**5, TURNS)
    player = GroupRunner(setup.agent, sampler, setup.rewards, config, 1, 0, asyncio.Semaphore(idle + 1))
    groups = [Group(str(index), Task(index, {}, "", index), 0, 0) for index in range(idle + 1)]
    async with contextlib.AsyncExitStack() as stack:
        setup.agent.gateway = Gateway(GatewayConfig(), "model")
        await setup.agent.gateway.start(stack)
        await setup.start(stack)
        await asyncio.gather(*map(player.play, groups))
    timed, finished = groups[0].episodes[0], sum(group.episodes[0].reward == 1 for group in groups)
    median, tokens = 1000 * statistics.median(timed.info["seconds"]), len(timed.turns[-1].context)
    print(f"| `/v1{path}` | {finished:,} | {median:.2f} | {tokens:,} |")


if __name__ == "__main__":
    print("| Path | Sessions open | Median ms a call | Tokens in the last of 20 turns |\n|---|---|---|---|")
    for path in ("/chat/completions", "/responses", "/messages"):
        asyncio.run(measure(load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"), path, idle=1000))
