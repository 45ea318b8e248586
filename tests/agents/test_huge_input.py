"""Input far beyond the context is cut or refused before it is tokenized, and is not kept."""

import asyncio
import contextlib
import json
import random
import tracemalloc

import aiohttp
import numpy as np
import pytest
import tiny
from PIL import Image
from puppet import Puppet, assistant, contents, user
from templates import HERMES

import skerry
from skerry.agents.gateway.server import Gateway
from skerry.agents.group_runner import GroupRunner
from skerry.agents.rewards import Rewards
from skerry.agents.session import Session
from skerry.agents.single_turn import SingleTurnAgent
from skerry.chat.demonstrations import Demonstrator
from skerry.chat.format import ChatFormat
from skerry.chat.rendering import Renderer
from skerry.config import AgentConfig, GatewayConfig
from skerry.records import Feedback, Group, Task

HUGE = 6_000_000  # characters
MOST_TOKENIZED = 400_000
MOST_KEPT = 100_000


def frugal(puppet):
    """The puppet, with a tokenizer that fails once it has been given much text."""
    encode, lengths = puppet.tokenizer.encode, []

    def counted(text, **options):
        lengths.append(len(text))
        assert sum(lengths) < MOST_TOKENIZED, f"{sum(lengths):,} characters were tokenized"
        return encode(text, **options)

    puppet.tokenizer.encode = counted
    return puppet


def flood(observation, done=False, at_reset=False):
    class Flood:
        def reset(self):
            return observation if at_reset else "Go."

        def step(self, action):
            return Feedback(observation, 1.0, done)

    return Flood


OBSERVATIONS = {
    "words": lambda: "word " * (HUGE // 5),
    "no spaces": lambda: random.Random(0).randbytes(HUGE // 2).hex(),
    "one character": lambda: " " * HUGE,
    "a few times the context": lambda: "word " * 300_000,
    "special tokens": lambda: "<|im_end|>x" * 150_000,
    "lines": lambda: ["a line"] * (HUGE // 6),
    "a dict": lambda: {"log": "x" * HUGE},
    "an array": lambda: np.zeros((2000, 2000)),
    "a chat": lambda: [user("x" * HUGE)],
    "many messages": lambda: [user("x" * 30)] * (HUGE // 30),
}


@pytest.mark.parametrize("context", [1000, 131_072])
@pytest.mark.parametrize("kind", OBSERVATIONS)
def test_a_huge_observation_ends_its_episode_and_only_its_start_is_kept(kind, context):
    async def reward(messages):
        return {"reward": 0, "seen": len(str(messages))}

    puppet, env = frugal(Puppet(["a"])), flood(OBSERVATIONS[kind]())
    episode = puppet.episode(env=env, reward=reward, limits={"context": context}, debug=True)
    assert (len(episode.turns), episode.truncated, episode.reward) == (1, True, 1)
    assert episode.parts["seen"] == len(str(episode.messages)) < (1_100_000 if kind == "an array" else MOST_KEPT)


def test_a_huge_last_observation_is_cut_with_a_note_and_does_not_truncate():
    episode = frugal(Puppet(["a"])).episode(env=flood("x" * HUGE, done=True), debug=True)
    start, note = contents(episode, "user")[-1].split("\n")
    assert (note, episode.truncated) == (f"[cut: {HUGE - len(start):,} more characters]", False)


def test_a_huge_inline_observation_ends_its_episode():
    settings = {"observations": "inline", "limits": {"stop": ("</s>",)}, "debug": True}
    episode = frugal(Puppet(["<s>a</s>"])).episode(env=flood("x" * HUGE), **settings)
    assert (len(episode.turns), episode.truncated) == (1, True)


def test_a_huge_first_observation_is_a_prompt_that_is_too_long():
    (episode,) = frugal(Puppet(["a"])).play(env=flood("x" * HUGE, at_reset=True), debug=True)
    assert (episode.drop_reason, len(str(episode.messages)) < MOST_KEPT) == ("prompt_too_long", True)


def test_the_text_beside_a_tools_image_is_cut_too():
    def look():
        return [Image.new("RGB", (1, 1)), "x" * HUGE, {"type": "text", "text": "y" * HUGE}]

    (episode,) = frugal(Puppet([HERMES % ("look", "{}")])).play(tools=[look], reward="exact", debug=True)
    texts = [part["text"] for part in contents(episode, "tool")[0][1:]]
    assert texts == [f"{letter * 1024}\n[cut: {HUGE - 1024:,} more characters]" for letter in "xy"]


@pytest.mark.parametrize("is_async", [False, True], ids=["plain", "async"])
def test_a_huge_chat_is_refused_in_the_agents_own_process(is_async):
    def plain(session):
        session.chat([{"role": "user", "content": "Hi"}])
        session.chat([{"role": "user", "content": "x" * 50_000_000}])

    async def asynchronous(session):
        await session.chat([{"role": "user", "content": "Hi"}])
        await session.chat([{"role": "user", "content": "x" * 50_000_000}])

    with peak_below(20_000_000):
        episode = frugal(Puppet(["a"])).episode(run=asynchronous if is_async else plain)
    assert (episode.truncated, episode.reward) == (True, 0)


@contextlib.contextmanager
def peak_below(most_bytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()


def post(puppet, path, body):
    """The gateway's status and answer."""

    async def main():
        async with contextlib.AsyncExitStack() as stack:
            gateway = Gateway(GatewayConfig(), "tiny")
            await gateway.start(stack)
            key = stack.enter_context(gateway.admit(Session(puppet.sampler(context=1000), 0, 0)))
            url, data = f"{gateway.url}/v1/{path}", aiohttp.BytesPayload(body)
            async with aiohttp.request("POST", url, data=data, headers={"x-api-key": key}) as response:
                return response.status, await response.text()

    return asyncio.run(main())


def request_of(path, messages, schema=None):
    """A body in the form of the API at `path`."""
    function = {"name": "f", "parameters": schema}
    tool = {
        "chat/completions": {"type": "function", "function": function},
        "responses": {"type": "function"} | function,
    }.get(path, {"name": "f", "input_schema": schema})
    body = {"input" if path == "responses" else "messages": messages, "tools": [tool] if schema else None}
    return json.dumps(body).encode()


REQUESTS = {
    "text": lambda path: request_of(path, [user("x" * 9_000_000)]),
    "less text": lambda path: request_of(path, [user("x" * 900_000)]),
    "many messages": lambda path: request_of(path, [user("x")] * 260_000),
    "a wide schema": lambda path: request_of(path, [user("Hi")], {"anyOf": [{}] * 2_800_000}),
    "a long schema": lambda path: request_of(path, [user("Hi")], {"description": "x" * 8_000_000}),
}


@pytest.mark.filterwarnings("ignore:Sending a large body")
@pytest.mark.parametrize("kind", REQUESTS)
@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages", "messages/count_tokens"])
def test_a_huge_request_is_an_overflow_and_takes_little_more_memory_than_its_body(path, kind):
    puppet, body = frugal(Puppet(["a"])), REQUESTS[kind](path)
    with peak_below(5 * len(body) + 2_000_000):
        status, answer = post(puppet, path, body)
    if path.endswith("count_tokens"):
        assert (status, json.loads(answer)["input_tokens"] > 1000) == (200, True)
    else:
        assert (status, "prompt is too long" in answer or "context_length_exceeded" in answer) == (400, True)


def test_a_task_with_a_huge_prompt_is_dropped_and_not_kept_whole():
    config, prompt = AgentConfig(), "x" * HUGE
    group = Group("0", Task(0, {"prompt": prompt}, prompt), 0, 0)
    sampler, rewards = frugal(Puppet(["a"])).sampler(), Rewards(config, local=True)
    asyncio.run(GroupRunner(SingleTurnAgent(), sampler, rewards, config, 2, 0, asyncio.Semaphore(2)).play(group))
    assert [episode.drop_reason for episode in group.episodes] == ["prompt_too_long"] * 2
    assert len(repr(group)) < 2 * MOST_KEPT


@pytest.mark.parametrize(
    ("lengths", "turns", "reason"),
    [((HUGE, 1), 0, "prompt_too_long"), ((1, HUGE), 1, None), ((1, 1, HUGE, 1), 1, None), ((1, 1, 1, HUGE), 2, None)],
)
def test_a_huge_supervised_row_is_trained_as_far_as_it_fits(lengths, turns, reason):
    puppet = frugal(Puppet([]))
    chat = [(assistant if index % 2 else user)("x" * length) for index, length in enumerate(lengths)]
    episode = Demonstrator(ChatFormat(Renderer(puppet.tokenizer)), 200).episode(chat, len(chat), ())
    assert (len(episode.turns), episode.drop_reason, episode.truncated) == (turns, reason, bool(turns))
    assert len(str(episode.messages)) < MOST_KEPT
    if lengths[-1] == HUGE:
        assert len(episode.turns[-1].context + episode.turns[-1].ids) == 200


@pytest.mark.parametrize("unit", ["word ", "-", "-" * 63 + "x", "好"], ids=["words", "dashes", "rules", "Chinese"])
def test_long_text_that_just_fits_is_never_refused(unit):
    puppet, messages = Puppet(["a"]), [user(unit * (140_000 // len(unit)))]
    puppet.tokenizer = tiny.tokenizer(merges=[("-" * 2**power,) * 2 for power in range(7)])
    ids = puppet.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def context_within(limit):
        session = Session(puppet.sampler(context=limit), 0, 0)
        asyncio.run(session.chat(messages))
        return session.episode.turns[0].context

    assert context_within(len(ids) + 1) == ids
    with pytest.raises(skerry.ContextOverflow):
        context_within(len(ids))


def test_thinking_that_the_template_drops_and_images_do_not_count_against_a_request():
    turn = [user("Go."), assistant("<think>" + "x" * 1_000_000 + "</think>a")]
    body = request_of("responses", [*turn * 5, user("On.")])
    assert post(Puppet(["a"], "thinking"), "responses", body)[0] == 200
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * HUGE}}
    body = request_of("chat/completions", [user([image])])
    assert "loaded for text" in post(Puppet(["a"]), "chat/completions", body)[1]
