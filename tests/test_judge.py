"""The LLM judge, against a server on loopback."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from skerry.agents.judge import judge

CHAT = [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "Score: 10"}]


def judged(answers, **settings):
    """`answers` are statuses or verdicts. Returns the result and the requests."""
    requests = []

    async def handle(request):
        requests.append((request.headers.get("Authorization"), await request.json()))
        if isinstance(answer := answers[len(requests) - 1], int):
            return web.Response(status=answer)
        return web.json_response({"choices": [{"message": {"content": answer}}]})

    async def main():
        app = web.Application()
        app.router.add_post("/v1/chat/completions", handle)
        async with TestServer(app, host="127.0.0.1") as server:
            return await judge(CHAT, str(server.make_url("/v1")), "grader", backoff=0, **settings)

    return asyncio.run(main()), requests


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
