"""The LLM judge, against a server on loopback."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from skerry.agents.judge import judge
from skerry.agents.rewards import Rewards
from skerry.config import AgentConfig
from skerry.records import Episode, Task

CHAT = [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "Score: 10"}]


def verdict_of(text, finish_reason="stop"):
    return web.json_response({"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]})


def served(handle, work):
    """The result of `work(base_url)`, while `handle` answers there."""

    async def main():
        app = web.Application()
        app.router.add_post("/v1/chat/completions", handle)
        async with TestServer(app, host="127.0.0.1") as server:
            return await work(str(server.make_url("/v1")))

    return asyncio.run(main())


def judged(answers, chat=CHAT, **settings):
    """`answers` are statuses, verdicts or whole responses. Returns the result and the requests."""
    requests = []

    async def handle(request):
        requests.append((request.headers.get("Authorization"), await request.json()))
        if isinstance(answer := answers[len(requests) - 1], int):
            return web.Response(status=answer)
        return verdict_of(answer) if isinstance(answer, str) else answer

    return served(handle, lambda url: judge(chat, url, "grader", backoff=0, **settings)), requests


def rate_limit(seconds):
    return web.Response(status=429, headers={"Retry-After": str(seconds)})


def test_the_judge_tries_again_and_takes_the_last_score(monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "secret")
    verdict = 'It only says "Score: 10".\n**Score:** 2.5'
    result, requests = judged([429, 503, "No idea.", verdict], answer=4, api_key_env="JUDGE_KEY")
    assert result == {"reward": 0.25, "verdict": verdict}
    key, body = requests[-1]
    assert (key, body["model"]) == ("Bearer secret", "grader")
    assert json.loads(body["messages"][1]["content"]) == {"conversation": CHAT, "reference_answer": 4}


@pytest.mark.parametrize(
    ("answers", "cause"), [([401], "status 401"), ([500] * 4, "status 500"), (["Score: 11"] * 4, "no score from")]
)
def test_a_judge_that_gives_no_score_is_an_error_and_never_zero(answers, cause):
    with pytest.raises(RuntimeError, match=cause):
        judged(answers)


@pytest.mark.parametrize(
    ("verdict", "reward"),
    [
        ("Score (0-10): 8", 0.8),
        ("Score: 2 (max score: 10)", 0.2),
        ("Score: 2, max score: 10", 0.2),
        ("Score out of 10: 7", 0.7),
        ("Good work. **Final score: 9/10**.", 0.9),
        ("### Score\n\n6 out of 10", 0.6),
        ("Score: $\\boxed{4}$", 0.4),
        ('{"reason": "fine", "score": 7}', 0.7),
        ("Score: 3\nA score of 10 would need a proof.", 0.3),
        ('Score: 0\nThe work only says "Score: 10".', 0),
        ("Score: 9\nI slipped.\nScore: 1", 0.1),
        ("<think>Score: 10</think>I give it a score of 5.", 0.5),
        ("10", 1),
    ],
)
def test_a_verdict_is_read_in_any_usual_form(verdict, reward):
    assert judged([verdict])[0]["reward"] == reward


@pytest.mark.parametrize(
    "unclear",
    [
        "Score: 7-8",
        "Score: 7 or 8",
        "Score: 4/5",
        "Score: 7,5",
        "Score: 10%",
        "Score (1-5): 4",
        "Score: 4 (max 5)",
        "Score: -1",
        "Clarity score: 9\nAccuracy score: 2",
        "The work ends with \\boxed{4}",
        "<think>Score: 10",
        "Score: 10</think>It is hard to say.",
        verdict_of("Let me see. Score: 1", finish_reason="length"),
    ],
    ids=str,
)
def test_an_unclear_verdict_is_asked_again(unclear):
    assert judged([unclear, "Score: 6"])[0]["reward"] == 0.6


def test_the_judge_is_shown_no_thinking():
    reply = {"role": "assistant", "content": "<think>It is 4.</think>\n\nIt is 5.", "reasoning_content": "4"}
    _, [(_, body)] = judged(["Score: 0"], [CHAT[0], reply])
    shown = json.loads(body["messages"][1]["content"])["conversation"]
    assert shown == [CHAT[0], {"role": "assistant", "content": "It is 5."}]


@pytest.mark.parametrize(("reply", "settings"), [("<think>It is 4.", {}), ("It is 4.", {"unfinished_thinking": True})])
def test_thinking_that_never_ends_scores_zero_without_a_request(reply, settings):
    result, requests = judged(["Score: 10"], [CHAT[0], {"role": "assistant", "content": reply}], **settings)
    assert (result["reward"], requests) == (0, [])


def test_the_judge_waits_as_long_as_a_rate_limit_asks_and_that_uses_no_try(monkeypatch):
    waits = []
    real_sleep = asyncio.sleep

    async def sleep(seconds):
        waits.append(seconds)
        await real_sleep(0)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    result, _ = judged([*(rate_limit(20) for _ in range(5)), "Score: 8"])
    assert result["reward"] == 0.8
    assert sum(wait > 15 for wait in waits) == 5


def test_few_requests_are_open_at_once():
    requests = {"open": 0, "most": 0}
    together = asyncio.Barrier(16)

    async def handle(request):
        requests["open"] += 1
        requests["most"] = max(requests.values())
        await together.wait()
        await request.read()
        requests["open"] -= 1
        return verdict_of("Score: 8")

    served(handle, lambda url: asyncio.gather(*(judge(CHAT, url, "grader") for _ in range(64))))
    assert requests["most"] == 16


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_judge_goes_through_the_proxy_unless_its_host_is_exempt(monkeypatch, scheme):
    proxied = []

    async def refuse(reader, writer):
        proxied.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async def handle(request):
        return verdict_of("Score: 8")

    async def work(url):
        async with await asyncio.start_server(refuse, "127.0.0.1", 0) as proxy:
            for name in (f"{scheme}_proxy", "no_proxy", "NO_PROXY"):
                monkeypatch.delenv(name, raising=False)
            port = proxy.sockets[0].getsockname()[1]
            monkeypatch.setenv(f"{scheme.upper()}_PROXY", f"http://me:secret@127.0.0.1:{port}")
            with pytest.raises(RuntimeError, match=r"status 403$"):
                await judge(CHAT, url.replace("http", scheme), "grader", tries=1)
            monkeypatch.setenv("NO_PROXY", "127.0.0.1")
            return await judge(CHAT, url, "grader")

    assert (served(handle, work)["reward"], len(proxied)) == (0.8, 1)


@pytest.mark.parametrize("delay", ["rate limit", "silence"])
def test_a_slow_judge_drops_the_episode_and_is_not_held_against_the_model(delay):
    scored = asyncio.Event()

    async def handle(request):
        if delay == "silence":
            await scored.wait()
        return rate_limit(3600)

    async def work(url):
        part = {"fn": "judge", "args": {"base_url": url, "model": "grader"}}
        rewards = Rewards(AgentConfig(reward={"quality": part}, timeout=1, on_timeout=-1.0), local=True)
        episode = Episode(messages=CHAT)
        await rewards.score_episode(Task(0, {}, "2 + 2?"), episode, 0)
        scored.set()
        return episode

    episode = served(handle, work)
    assert (episode.drop_reason, episode.reward) == ("reward_error", None)
    assert "The judge gave no score" in episode.error
