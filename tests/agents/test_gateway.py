"""The gateway, through the real SDKs."""

import asyncio
import contextlib
import json

import aiohttp
import anthropic
import openai
import pytest
from puppet import Puppet, user
from templates import HERMES

from skerry.agents.gateway.server import Gateway
from skerry.agents.session import Session
from skerry.config import GatewayConfig


def serve(puppet, main, config=None, **limits):
    """`main` gets the gateway and a function that opens a session."""

    async def run():
        async with contextlib.AsyncExitStack() as stack:
            gateway, sampler = Gateway(GatewayConfig(**config or {}), "tiny"), puppet.sampler(**limits)
            await gateway.start(stack)
            return await main(gateway, lambda: Session(sampler, 0, 0))

    return asyncio.run(run())


def with_clients(puppet, main, **settings):
    """What `main(openai's client, anthropic's)` returns, and the episode."""

    async def run(gateway, new_session):
        with gateway.admit(session := new_session()) as key:
            async with (
                openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=key, max_retries=0) as first,
                anthropic.AsyncAnthropic(base_url=gateway.url, api_key=key, max_retries=0) as second,
            ):
                return await main(first, second), session.episode

    return serve(puppet, run, **settings)


def test_the_runs_sampling_wins_but_an_agents_token_limit_and_stop_strings_hold():
    async def main(first, second):
        ask = {"model": "any", "messages": [user("Hi")]}
        cut = await first.chat.completions.create(**ask, max_tokens=3, temperature=0, top_p=0.1)
        stopped = await first.chat.completions.create(**ask, stop="tw", max_completion_tokens=10**6)
        partial = await first.responses.create(model="any", input="Hi", max_output_tokens=3)
        ended = await second.messages.create(**ask, max_tokens=100, stop_sequences=["tw"])
        counted = await second.messages.count_tokens(**ask)
        assert [(r.choices[0].message.content, r.choices[0].finish_reason) for r in (cut, stopped)] == [
            ("one", "length"),
            ("one ", "stop"),
        ]
        assert (partial.output_text, partial.status) == ("one", "incomplete")
        assert (ended.content[0].text, ended.stop_reason, ended.stop_sequence) == ("one ", "stop_sequence", "tw")
        assert [model.id async for model in first.models.list()] == ["tiny"]
        return cut.usage.prompt_tokens, counted.input_tokens, stopped.usage.completion_tokens, ended.usage.output_tokens

    puppet = Puppet(["one two"])
    usage, episode = with_clients(puppet, main)
    assert usage == (len(episode.turns[0].context),) * 2 + (6, 6)
    assert {(r.sampling.temperature, r.sampling.top_p) for r in puppet.requests} == {(1, 1)}
    assert [request.sampling.max_new_tokens for request in puppet.requests] == [3, 200, 3, 100]


def test_a_response_can_go_on_from_an_earlier_one_by_its_id():
    async def main(client, _):
        tools = [{"type": "function", "name": "look", "parameters": None}]
        first = await client.responses.create(model="any", input="Hi", instructions="Be kind.", tools=tools)
        output = [{"type": "function_call_output", "call_id": first.output[1].call_id, "output": "seen"}]
        await client.responses.create(
            model="any", input=output, instructions="Be kind.", tools=tools, previous_response_id=first.id
        )

    _, episode = with_clients(Puppet(["Let me see.\n" + HERMES % ("look", "{}"), "Done."]), main)
    assert [message["role"] for message in episode.messages] == ["system", "user", "assistant", "tool", "assistant"]
    assert len(episode.samples()) == 1


def test_an_overflow_has_each_apis_own_shape():
    async def main(first, second):
        long = [user("x" * 500)]
        for request in (
            first.chat.completions.create(model="m", messages=long, stream=True),
            first.responses.create(model="m", input=long),
        ):
            with pytest.raises(openai.BadRequestError, match="maximum context length is 100 tokens") as refused:
                await request
            assert refused.value.code == "context_length_exceeded"
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 5\d\d tokens > 99 maximum"):
            await second.messages.create(model="m", messages=long, max_tokens=5)

    assert with_clients(Puppet(["a"]), main, context=100)[1].turns == []


def test_a_wrong_or_expired_key_gets_401_and_a_right_one_reaches_only_its_own_episode():
    async def main(gateway, new_session):
        sessions = [new_session() for _ in range(3)]
        with gateway.admit(sessions[0]) as expired:
            pass
        with gateway.admit(sessions[1]) as key, gateway.admit(sessions[2]):
            for wrong in (expired, key[:-1], key + "x", "none"):
                async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=wrong) as client:
                    for request in (
                        client.chat.completions.create(model="m", messages=[user("Hi")]),
                        client.models.list(),
                    ):
                        with pytest.raises(openai.AuthenticationError):
                            await request
                async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key=wrong) as client:
                    with pytest.raises(anthropic.AuthenticationError):
                        await client.messages.create(model="m", messages=[user("Hi")], max_tokens=5)
            async with openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=key) as client:
                await client.chat.completions.create(model="m", messages=[user("Hi")])
        assert gateway.url.startswith("http://127.0.0.1:")
        return [len(session.episode.turns) for session in sessions]

    assert serve(Puppet(["a"]), main) == [0, 1, 0]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("chat/completions", "{", 400, "Invalid JSON"),
        ("chat/completions", "[" * 900, 400, "Invalid JSON"),
        ("chat/completions", {"messages": []}, 400, "at least one message"),
        ("chat/completions", {"messages": [{"content": "Hi"}]}, 400, "role"),
        ("chat/completions", {"messages": [user("Hi")], "n": 2}, 400, "n: "),
        ("chat/completions", {"messages": [user([{"type": "input_audio"}])]}, 400, "text and images"),
        ("chat/completions", {"messages": [user([{"type": "image", "path": __file__}])]}, 400, "give a data: URL"),
        ("chat/completions", {"messages": [user("x" * 2000)]}, 413, "Maximum request body size"),
        ("responses", {"input": "Hi", "previous_response_id": "resp_1"}, 400, "no response of this episode"),
        ("responses", {"input": [{"type": "function_call"}]}, 400, "lacks a field"),
        ("messages", {"messages": [user([5])]}, 400, "wrong type"),
        ("embeddings", {}, 404, "/v1/chat/completions"),
    ],
)
def test_a_bad_request_gets_its_cause(path, body, status, cause):
    async def main(gateway, new_session):
        with gateway.admit(new_session()) as key:
            data, headers = body if isinstance(body, str) else json.dumps(body), {"x-api-key": key}
            async with aiohttp.request("POST", f"{gateway.url}/v1/{path}", data=data, headers=headers) as response:
                return response.status, (await response.json())["error"]["message"]

    found, message = serve(Puppet(["a"]), main, {"max_body_bytes": 1000})
    assert (found, cause in message) == (status, True), message


def test_a_reply_that_was_never_delivered_is_not_trained():
    entered, cancelled = asyncio.Event(), asyncio.Event()

    async def replies(context):
        if "slow" in context:
            entered.set()
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.set()
        return "a"

    async def main(client, _):
        abandoned = asyncio.create_task(client.chat.completions.create(model="m", messages=[user("slow")]))
        await entered.wait()
        abandoned.cancel()
        await cancelled.wait()
        await client.chat.completions.create(model="m", messages=[user("quick")])

    puppet = Puppet(replies)
    (turn,) = with_clients(puppet, main)[1].turns
    assert "quick" in puppet.text(turn.context)


def test_a_reply_whose_connection_breaks_as_it_is_sent_is_taken_back(monkeypatch):
    async def broken(response, *_):
        response._req.transport.abort()
        raise ConnectionResetError

    async def main(client, _):
        with pytest.raises(openai.APIConnectionError):
            await client.chat.completions.create(model="m", messages=[user("Hi")])

    monkeypatch.setattr("aiohttp.web.Response.write_eof", broken)
    assert with_clients(Puppet(["a"]), main)[1].turns == []


def test_a_thousand_sessions_are_open_at_once_and_each_gets_its_own_reply():
    everyone = asyncio.Barrier(1000)

    async def replies(context):
        await everyone.wait()
        return context.split("Say ")[1].split(".")[0]

    async def solve(session, answer):
        body, headers = {"messages": [{"role": "user", "content": f"Say {answer}."}]}, {"x-api-key": session.api_key}
        async with aiohttp.request("POST", f"{session.base_url}/chat/completions", json=body, headers=headers) as reply:
            return int((await reply.json())["choices"][0]["message"]["content"])

    assert [episode.reward for episode in Puppet(replies).play(1000, run=solve)] == list(range(1000))


def test_sessions_give_out_the_public_url():
    async def solve(session):
        await session.chat([{"role": "user", "content": "Hi"}])
        return {
            "reward": 1,
            "urls": [session.base_url, session.anthropic_url],
            "shown": session.api_key in repr(session),
        }

    episode = Puppet(["a"]).episode(run=solve, gateway={"public_url": "https://gateway.test/"}, debug=True)
    assert (episode.info["urls"], episode.parts["shown"]) == (["https://gateway.test/v1", "https://gateway.test"], 0)
