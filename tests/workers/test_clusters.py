"""Ray and torchrun. `make test-nodes` runs the test that needs root."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import tiny
import torch
from whole_runs import as_file, changed, column, train

import skerry
from skerry.engines.remote.launch import free_port

# With its statistics off Ray still reports that they are, unless it has no URL to report to.
ON_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
}
AGENTS = """
import os, pathlib, signal, psutil, skerry

def note(kind):
    parent = psutil.Process().parent()
    assert "Relay" in " ".join(parent.cmdline()), parent.cmdline()
    try:
        pathlib.Path(__file__).with_name(kind).touch(exist_ok=False)
    except FileExistsError:
        return
    pathlib.Path(__file__).write_text("raise SystemExit('the next workers must not see this edit')")
    parent.kill()
    signal.pause()

class Game:
    def reset(self, prompt): return prompt
    def step(self, action):
        note("env")
        return skerry.Feedback(reward=len(action), done=True)

async def solve(prompt, session):
    reply = await session.chat([{"role": "user", "content": prompt}])
    note("run")
    return len(reply)

def score(completion):
    note("reward")
    return completion.count("a")
"""


def end(process):
    for each in [*process.children(recursive=True), process]:
        with contextlib.suppress(psutil.Error):
            each.kill()
    process.wait()


@pytest.fixture
def ray_address(monkeypatch, tmp_path):
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").write_text(secrets.token_hex(32))
    # Without this file, Ray asks the clouds' metadata services where it is.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    for name, value in (ON_LOOPBACK | {"HOME": str(tmp_path), "PYTHONUNBUFFERED": "1"}).items():
        monkeypatch.setenv(name, value)
    port = free_port()
    flags = ["--include-dashboard=false", "--disable-usage-stats", "--num-cpus=1", "--object-store-memory=80000000"]
    command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", f"--port={port}", *flags]
    with psutil.Popen([*command, "--node-ip-address=127.0.0.1"], stdout=subprocess.PIPE, text=True) as head:
        try:
            assert any("Ray runtime started" in line for line in head.stdout)
            yield f"127.0.0.1:{port}"
        finally:
            end(head)


def test_environments_agents_and_rewards_run_on_ray_and_a_killed_worker_loses_no_episode(
    project, ray_address, tmp_path
):
    (tmp_path / "agents.py").write_text(AGENTS)
    section = {"ray": ray_address, "reward": "agents.py:score", "workers": 1, "max_processes": 1}
    own = section | {"reward": {}, "run": "agents.py:solve"}
    sources = [project["data"]["train"], {"path": project["data"]["train"], "agent": own}]
    config = as_file(project, data={"train": sources}, agent=section | {"env": "agents.py:Game"}, steps=3)
    subprocess.run([sys.executable, "-m", "skerry", "train", config], check=True, timeout=200)
    assert all((tmp_path / kind).exists() for kind in ("env", "run", "reward"))
    assert skerry.audit(project["output"])["episodes"] == {"started": 24, "trained": 24, "pending": 0, "dropped": {}}


@pytest.fixture
def nodes():
    """Two network namespaces joined by one cable."""
    names = [f"skerry{os.getpid()}{side}" for side in "ab"]

    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.99.0.{number}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")

        def start(rank, config):
            flags = ["--nnodes=2", f"--node-rank={rank}", "--master-addr=10.99.0.1", "--master-port=29500"]
            command = [sys.executable, "-m", "torch.distributed.run", *flags, "-m", "skerry", "train", config]
            variables = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
            job = psutil.Popen(
                ["ip", "netns", "exec", names[rank], *command], env=variables, stderr=subprocess.PIPE, text=True
            )
            stack.callback(lambda: job.poll() is None and end(job))
            return job

        yield lambda config: [start(rank, config) for rank in range(2)]


@pytest.mark.nodes
def test_two_torchrun_nodes_train_as_one_process_does_and_survive_a_kill(project, nodes, tmp_path):
    project = changed(project, steps=4, optimizer={"eps": 1e-4}, checkpoint={"every": 1})
    alone, config = train(project, output=str(tmp_path / "alone")), as_file(project)
    first, second = nodes(config)
    assert any(line.startswith("step 2") for line in first.stderr)
    family = first.children(recursive=True) + second.children(recursive=True)
    second.children()[0].send_signal(signal.SIGKILL)
    assert "Another rank has failed" in first.communicate(timeout=30)[1]
    assert "SIGKILL" in second.communicate(timeout=30)[1]
    assert not psutil.wait_procs(family, timeout=5)[1]
    for _ in ("resumed", "finished already"):
        for job in nodes(config):
            errors = job.communicate(timeout=200)[1]
            assert job.returncode == 0, errors
    run = Path(project["output"])
    assert (run / "checkpoints/step-000004/trainer-00001-00000.safetensors").exists()
    assert column(run, "train/grad_norm") == pytest.approx(column(alone, "train/grad_norm"), rel=1e-3)
    torch.testing.assert_close(*(tiny.plain(each / "model").state_dict() for each in (run, alone)), rtol=0, atol=1e-5)
