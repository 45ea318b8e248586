"""Real agents, workers, sessions and gateway around an engine that says what it is told to."""

import asyncio
import contextlib

import tiny
from templates import SPECIAL, STYLES

from skerry.agents.gateway.server import Gateway
from skerry.agents.group_runner import GroupRunner
from skerry.agents.session import Sampler
from skerry.agents.setup import AgentSetup
from skerry.chat.format import ChatFormat
from skerry.chat.rendering import Renderer
from skerry.config import AgentConfig, GatewayConfig
from skerry.engines.protocol import Sampling
from skerry.records import Group, Task, Turn


class Puppet:
    """`replies` is a list, of which the last repeats, or an async function of the context's text.

    A reply is sampled byte by byte, though the tokenizer would merge "ab". It gets a stop token unless it is cut.
    """

    def __init__(self, replies, style="chatml"):
        self.style, self.replies, self.requests = STYLES[style], replies, []
        self.tokenizer = tiny.tokenizer(self.style.template, merges=[("a", "b")])
        self.tokenizer.add_special_tokens({"extra_special_tokens": SPECIAL})
        self.end = self.tokenizer.convert_tokens_to_ids(self.style.end)

    async def generate(self, request):
        self.requests.append(request)
        if callable(self.replies):
            text = await self.replies(self.text(request.context))
        else:
            text = self.replies[min(len(self.requests), len(self.replies)) - 1]
        ends = [text.index(stop) + len(stop) for stop in request.sampling.stop if stop in text]
        whole = list(text[: min(ends)].encode()) if ends else [*text.encode(), self.end]
        ids = whole[: request.sampling.max_new_tokens]
        return Turn(request.context, ids, [-1.0] * len(ids), [0] * len(ids), "stop" if ids == whole else "length")

    def text(self, ids):
        return self.tokenizer.decode(ids)

    def sampler(self, config=None, context=100_000, max_new_tokens=200, episode_tokens=None, stop=()):
        renderer, config = Renderer(self.tokenizer), config or AgentConfig()
        sampling = Sampling(max_new_tokens, stop_ids=frozenset({self.end}), stop=stop)
        return Sampler(self, ChatFormat(renderer, config), sampling, context, config.max_turns, episode_tokens)

    def play(self, count=1, limits=None, debug=False, gateway=None, row=None, **agent):
        """One episode for each of `count` tasks, whose answers are 0, 1, ..."""

        async def main():
            setup = AgentSetup(AgentConfig(**agent), None, debug)
            async with contextlib.AsyncExitStack() as stack:
                if "run" in agent:
                    setup.agent.gateway = Gateway(GatewayConfig(**gateway or {}), "tiny")
                    await setup.agent.gateway.start(stack)
                await setup.start(stack)
                sampler = self.sampler(setup.config, **limits or {})
                player = GroupRunner(setup.agent, sampler, setup.rewards, setup.config, 1, 0, asyncio.Semaphore(count))
                tasks = (Task(n, {"prompt": "Go.", "answer": n} | (row or {}), "Go.", n) for n in range(count))
                groups = [Group(str(task.position), task, 0, 0) for task in tasks]
                await asyncio.gather(*map(player.play, groups))
            return [group.episodes[0] for group in groups]

        return asyncio.run(main())

    def episode(self, **settings):
        (episode,) = self.play(**settings)
        assert episode.drop_reason is None, episode.error
        return episode


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def contents(episode, role):
    return [message["content"] for message in episode.messages if message["role"] == role]
