"""What an observation of 50 MB and a gateway request of 30 MB cost, with a real tokenizer. It needs Linux.

Each case runs in a new process. Memory is the growth of that process's peak, plus that of an environment's worker
beyond the observation itself. Seconds run from when the input is ready until the episode or the request has ended.
"""

import asyncio
import contextlib
import json
import multiprocessing
import random
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import aiohttp

from skerry.agents.gateway.server import Gateway
from skerry.agents.group_runner import GroupRunner
from skerry.agents.session import Sampler, Session
from skerry.agents.setup import AgentSetup
from skerry.chat.format import ChatFormat
from skerry.chat.rendering import Renderer
from skerry.config import AgentConfig, GatewayConfig
from skerry.engines.protocol import Request, Sampling
from skerry.records import Feedback, Group, Task, Turn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OBSERVATION_BYTES = 50_000_000
REQUEST_BYTES = 30_000_000
CONTEXTS = (8192, 131_072)
TEXTS: dict[str, Callable[[int], str]] = {
    "words": lambda size: "".join(f"line {n:09}: all is well here\n" for n in range(10_000)) * (size // 330_000),
    "no spaces": lambda size: random.Random(0).randbytes(size // 2).hex(),
    "one character": lambda size: " " * size,
    "Chinese": lambda size: "今天天气很好，我们去公园散步。" * (size // 45),  # noqa: RUF001
    "one emoji in it": lambda size: "word " * (size // 5) + "😀",
}
SHAPES: dict[str, Callable[[int], dict[str, Any]]] = {
    "a million messages": lambda size: {"messages": [{"role": "user", "content": "a"}] * (size // 34)},
    "125,000 messages": lambda size: {"messages": [{"role": "user", "content": "好" * (size // 430_000)}] * 125_000},
    "a tool's schema": lambda size: {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {"anyOf": [{}] * (size // 4)}}}],
    },
}


class Meter:
    """The seconds, and the growth of this process's peak memory, since it was made."""

    def __init__(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        self._megabytes = self._peak()
        self.started = time.monotonic()

    def megabytes(self) -> float:
        return self._peak() - self._megabytes

    def _peak(self) -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


class Instant:
    async def generate(self, request: Request) -> Turn:
        return Turn(request.context, [100], [-1.0], [0], "stop")


class Flood:
    """An environment whose first step returns the huge observation."""

    def reset(self, kind: str) -> str:
        self.observation = TEXTS[kind](OBSERVATION_BYTES)
        return "Go."

    def step(self, action: str) -> Feedback:
        self.meter = Meter()
        return Feedback(self.observation)

    def get_reward(self) -> dict[str, float]:
        return {"reward": 0, "started": self.meter.started, "megabytes": self.meter.megabytes()}


def sampler_for(context: int) -> Sampler:
    from skerry.models.loading import load_tokenizer  # which the environment's worker does not need

    renderer = Renderer(load_tokenizer(MODEL))
    renderer.render([{"role": "user", "content": "Compile the template."}])
    return Sampler(Instant(), ChatFormat(renderer, AgentConfig()), Sampling(8), context, 8)


async def observe(kind: str, context: int) -> tuple[float, float]:
    setup = AgentSetup(AgentConfig(env=f"{Path(__file__).resolve()}:Flood", args={"kind": kind}), None, debug=False)
    player = GroupRunner(setup.agent, sampler_for(context), setup.rewards, setup.config, 1, 0, asyncio.Semaphore())
    group = Group("0", Task(0, {}, ""), 0, 0)
    async with contextlib.AsyncExitStack() as stack:
        await setup.start(stack)
        meter = Meter()
        await player.play(group)
        (episode,) = group.episodes
        assert episode.truncated, episode.error
        return meter.megabytes() + episode.parts["megabytes"], time.monotonic() - episode.parts["started"]


async def request(kind: str, context: int) -> tuple[float, float]:
    if kind in SHAPES:
        question = SHAPES[kind](REQUEST_BYTES)
    else:
        question = {"messages": [{"role": "user", "content": TEXTS[kind](REQUEST_BYTES)}]}
    body = aiohttp.BytesPayload(json.dumps(question, ensure_ascii=False).encode())
    gateway = Gateway(GatewayConfig(), "model")
    async with contextlib.AsyncExitStack() as stack:
        await gateway.start(stack)
        key = stack.enter_context(gateway.admit(Session(sampler_for(context), 0, 0)))
        meter = Meter()
        url = f"{gateway.url}/v1/chat/completions"
        async with aiohttp.request("POST", url, data=body, headers={"x-api-key": key}) as response:
            error = (await response.json())["error"]
        assert error["code"] == "context_length_exceeded", error
        return meter.megabytes(), time.monotonic() - meter.started


def measure(case: Callable[..., Any], kind: str, context: int) -> tuple[float, float]:
    return asyncio.run(case(kind, context))


if __name__ == "__main__":
    import skerry.models.loading  # noqa: F401 (once, for all the forks)

    print("| Input | Made of | Context | Peak MB | Seconds |\n|---|---|---|---|---|", flush=True)
    cases = [("a 50 MB observation", observe, kind) for kind in TEXTS]
    cases += [("a 30 MB request", request, kind) for kind in (*TEXTS, *SHAPES)]
    for name, case, kind in cases:
        for context in CONTEXTS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                megabytes, seconds = process.submit(measure, case, kind, context).result()
            print(f"| {name} | {kind} | {context:,} | {megabytes:.0f} | {seconds:.2f} |", flush=True)
