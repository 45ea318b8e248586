"""Whole runs on servers: ones that Skerry starts, and replicas that die. With --server they are real ones."""

import asyncio
import contextlib
import http.client
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import tiny
from whole_runs import changed, column, low_share, notices, train, wait_until

import skerry
from skerry.engines.remote import launch
from skerry.engines.remote.server import Launch
from skerry.engines.remote.sglang import Sglang
from skerry.engines.remote.vllm import Vllm

GAP = "train/train_rollout_logprob_abs_diff"
KEY = "the-key"


@pytest.fixture(scope="module")
def servable(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("servable"), **tiny.SERVABLE)


@pytest.fixture
def project(project, servable, monkeypatch):
    monkeypatch.setenv("SKERRY_ENGINE_KEY", KEY)
    return changed(project, model=servable, agent={"reward": low_share}, debug=True, rollout={"temperature": 0.7})


class Running:
    """A server that the user has started."""

    def __init__(self, settings, model):
        port, self.kind = launch.free_port(), {"vllm": Vllm, "sglang": Sglang}[settings["backend"]]
        flags, variables = self.kind.command(Launch(model, "float32", port, 512, None, [], False, "folder", KEY))
        self.url, self._variables = f"http://127.0.0.1:{port}", launch.environment(variables, [])
        self._command = [settings["python"], *flags, *settings["args"]]
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command, env=self._variables, start_new_session=True)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def is_up(self):
        with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection(self.url[7:])) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200


@pytest.fixture(scope="module")
def pair(server_settings, servable):
    servers = [Running(server_settings, servable) for _ in range(2)]
    try:
        wait_until(lambda: all(server.is_up() for server in servers), 240)
        yield servers
    finally:
        for server in servers:
            server.kill()


def on(servers, server_settings, **more):
    return {"backend": server_settings["backend"], "urls": [server.url for server in servers], **more}


@pytest.fixture
def calls(pair, monkeypatch):
    """Each request's server and context, as it is sent."""
    sent, generate = [], pair[0].kind.generate

    async def noting(self, context, sampling, seed):
        sent.append((self.url, tuple(context)))
        return await generate(self, context, sampling, seed)

    monkeypatch.setattr(pair[0].kind, "generate", noting)
    return sent


def test_lora_trains_on_a_server_that_skerry_starts_and_stops(project, server_settings, request):
    if request.config.getoption("server").startswith("sglang="):
        pytest.skip("SGLang's adapters need a GPU")
    before = set(psutil.Process().children(recursive=True))
    run = train(project, steps=3, engine=server_settings, lora={"rank": 8}, optimizer={"lr": 1e-2})
    assert max(column(run, GAP)) < (0.05 if server_settings["backend"] == "vllm" else 1e-3)  # its adapters are 16-bit
    assert not psutil.wait_procs(set(psutil.Process().children(recursive=True)) - before, timeout=5)[1]
    assert [path.name for path in (run / "engine").iterdir()] == ["server-0.log"]


def test_groups_spread_over_the_replicas_stay_on_one_and_differ(project, pair, server_settings, calls, tmp_path):
    Path(project["data"]["train"]).write_text('{"prompt": "One task"}')
    (tmp_path / "env.py").write_text(
        "import skerry\n"
        "class Twice:\n"
        "    turns = 0\n"
        "    async def reset(self, seed): return f'{seed:010}'\n"
        "    async def step(self, action):\n"
        "        self.turns += 1\n"
        "        return skerry.Feedback('again', done=self.turns == 2)\n"
    )
    agent, rollout = {"env": f"{tmp_path}/env.py:Twice"}, {"groups_per_step": 4}
    run = train(project, engine=on(pair, server_settings), agent=agent, rollout=rollout)
    homes = {(context[:20], url) for url, context in calls if len(context) > 20}
    assert len(homes) == 8
    assert {url for _, url in homes} == {server.url for server in pair}
    replies = [tuple(episode["turns"][0]["ids"]) for episode in skerry.episodes(run, tokens=True)]
    assert len(set(replies)) == len(replies) == 32
    assert max(column(run, GAP)) < 1e-3


def test_a_server_that_only_says_that_it_has_loaded_stops_the_run(project, pair, server_settings, monkeypatch):
    load, loads = pair[0].kind.load_model, []

    async def only_once(self, path):
        loads.append(path)
        await (load(self, path) if len(loads) == 1 else asyncio.sleep(0))

    monkeypatch.setattr(pair[0].kind, "load_model", only_once)
    monkeypatch.setattr("skerry.engines.remote.replica.FP32_GAP", 0)  # as in bf16, where so small a gap is rounding
    with pytest.raises(skerry.RunError, match="still has the earlier weights"):
        train(project, steps=9, engine=on(pair[:1], server_settings), optimizer={"lr": 3e-5})
    assert skerry.audit(project["output"])["balanced"]


def test_a_server_with_another_base_model_is_refused(project, pair, server_settings, tmp_path, monkeypatch):
    monkeypatch.setattr(pair[0].kind, "load_adapter", lambda *_: asyncio.sleep(0))
    monkeypatch.setattr(pair[0].kind, "adapter", property(lambda _: None, lambda *_: None), raising=False)
    other = tiny.save(tmp_path / "other", seed=9, **tiny.SERVABLE)
    with pytest.raises(skerry.RunError, match="does not have the trainer's weights"):
        train(project, model=other, engine=on(pair[:1], server_settings), lora={"rank": 2})


def test_an_evaluation_loads_its_model_into_a_running_server(project, pair, server_settings, tmp_path):
    other = tiny.save(tmp_path / "other", seed=5, **tiny.SERVABLE)
    project = changed(project, model=other, data={"eval": project["data"]["train"]})
    assert skerry.evaluate(changed(project, engine=on(pair, server_settings))) == skerry.evaluate(project)


def test_a_killed_replica_loses_no_episode_and_gets_the_weights_when_it_returns(
    project, pair, server_settings, calls, monkeypatch
):
    victim, generate, phase = pair[1], pair[0].kind.generate, ["before"]

    async def killing(self, *request, **named):
        call = asyncio.ensure_future(generate(self, *request, **named))
        if self.url == victim.url and phase == ["armed"]:
            phase[0] = "dead"
            await asyncio.sleep(0)
            victim.kill()
        return await call

    async def reward(completions, trainer_state):
        step = trainer_state.global_step
        if (step, phase[0]) == (1, "before"):
            phase[0] = "armed"
        if (step, phase[0]) == (3, "dead"):
            phase[0] = "back"
            victim.start()
            await asyncio.to_thread(wait_until, lambda: "is up, with version 3" in notices(project["output"]), 240)
            calls.clear()
        return [await low_share(completion) for completion in completions]

    monkeypatch.setattr(victim.kind, "generate", killing)
    run = train(project, steps=5, engine=on(pair, server_settings), agent={"reward": reward})
    assert skerry.audit(run)["episodes"] == {"started": 40, "trained": 40, "pending": 0, "dropped": {}}
    assert f"{victim.url} is down" in notices(run)
    assert victim.url in dict(calls)
    assert max(column(run, GAP)) < 1e-3


def test_with_no_server_up_the_run_stops_and_names_each(project):
    url = f"http://127.0.0.1:{launch.free_port()}"
    with pytest.raises(skerry.RunError, match=f"No server was up for 0.1 s. {url}"):
        train(project, engine={"backend": "vllm", "urls": url, "patience": 0.1})


def test_a_server_that_does_not_start_shows_its_log(project, tmp_path):
    (tmp_path / "python").write_text("#!/bin/sh\necho no room; exit 3")
    (tmp_path / "python").chmod(0o755)
    with pytest.raises(skerry.RunError, match=r"ended with code 3.*server-0.log:\nno room"):
        train(project, engine={"backend": "vllm", "python": str(tmp_path / "python")})
