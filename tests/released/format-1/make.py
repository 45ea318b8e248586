"""Writes the runs in this folder. It must be run with the source of a41a382: see README.md."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import tiny
import tomli_w

import skerry

HERE = Path(__file__).resolve().parent
WORK = Path("/tmp/skerry/project")
RL = {
    "model": "model",
    "device": "cpu",
    "precision": "fp32",
    "data": {"train": "tasks.jsonl", "shuffle": False},
    "agent": {"reward": "rewards.py:low_share", "workers": 1},
    "rollout": {"groups_per_step": 3, "group_size": 2, "max_new_tokens": 4},
    "optimizer": {"lr": 1e-3},
    "checkpoint": {"keep": 1, "keep_best": False},
}
RUNS = {
    "asynchronous": {
        "data": {"eval": "held.jsonl"},
        "agent": {"args": {"scale": 2.0}},
        "rollout": {"max_staleness": 2},
        "eval": {"every": 1},
    },
    "lora": {"steps": 2, "lora": {"rank": 2, "targets": ["q_proj", "v_proj"]}},
    "critic": {"steps": 4, "algorithm": {"estimator": "gae"}, "trainer": {"processes": 2}},
    "sft": {"steps": 2, "data": {"train": "replies.jsonl", "eval": "replies.jsonl"}, "sft": {"batch_size": 2}},
    "holdout": {"steps": 2, "data": {"train": "repeated.jsonl", "holdout": 0.25}},
    "pool": {"debug": True, "islands": {"rounds": 3, "sync_every": 1, "quorum": 2, "listen": "127.0.0.1:7439"}},
}


def write_project():
    tiny.save(WORK / "model", hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    shutil.copy(HERE / "project/rewards.py", WORK)
    tasks = [{"prompt": f"Task {index}", "answer": index} for index in range(15)]
    replies = [{"role": "user", "content": "Task"}, {"role": "assistant", "content": "Done"}]
    tables = {
        "tasks": tasks,
        "held": [{"prompt": f"Held {index}", "answer": index} for index in range(2)],
        "repeated": [{"prompt": f"Question {index % 4}", "answer": index} for index in range(16)],
        "replies": [{"messages": replies, "answer": index} for index in range(8)],
    }
    for name, rows in tables.items():
        (WORK / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, changes in RUNS.items():
        settings = RL | {k: RL.get(k, {}) | v if isinstance(v, dict) else v for k, v in changes.items()}
        if name == "sft":
            del settings["agent"], settings["rollout"]
        (WORK / f"{name}.toml").write_text(tomli_w.dumps(settings | {"output": name}))


def start(command, name, *flags, **environment):
    arguments = [sys.executable, "-m", "skerry", command, f"{name}.toml", *flags]
    return subprocess.Popen(arguments, cwd=WORK, env=os.environ | environment)


def finish(*processes):
    assert [process.wait() for process in processes] == [0] * len(processes)


def wait_for(process, name, **counts):
    log = WORK / name / "events.jsonl"
    while not log.exists() or any(log.read_text().count(f'"{kind}"') < count for kind, count in counts.items()):
        assert process.poll() is None
        time.sleep(0.2)


def stop(name, **counts):
    process = start("train", name, HOLD="1")
    wait_for(process, name, **counts)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 143


def write_pool():
    token = {"SKERRY_TOKEN": "a secret that is long enough"}
    syncer = start("syncer", "pool", "--output=pool/syncer", **token)
    wait_for(syncer, "pool/syncer", run_started=1)
    url = "--islands.syncer=http://127.0.0.1:7439"
    finish(syncer, *(start("train", "pool", url, f"--islands.name={n}", f"--output=pool/{n}", **token) for n in "ab"))
    # Only the reports of a pool are tested, so its weights are left out.
    for path in [*WORK.glob("pool/*/*"), *WORK.glob("pool/*/episodes/tokenizer.json")]:
        if path.name not in ("events.jsonl", "episodes"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def write_printed():
    printed = {"pool": {"audit": skerry.audit(*(WORK / "pool" / name for name in ("syncer", "a", "b")))}}
    for name in RUNS.keys() - {"pool"}:
        printed[name] = {
            "metrics": skerry.metrics(WORK / name),
            "audit": skerry.audit(WORK / name),
            "episodes": list(skerry.episodes(WORK / name, tokens=True)),
            "evaluated": list(skerry.episodes(WORK / name, eval=True)),
        }
    (HERE / "printed.json").write_text(json.dumps(printed, sort_keys=True) + "\n")


if __name__ == "__main__":
    WORK.mkdir(parents=True)
    write_project()
    stop("asynchronous", evaluated=3, group_settled=8)
    finish(start("train", "lora", "--steps=1"))
    finish(start("train", "lora"))
    stop("critic", step_trained=2, group_settled=8)
    finish(start("sft", "sft"))
    finish(start("train", "holdout"))
    write_pool()
    write_printed()
    shutil.rmtree(HERE / "project")
    shutil.copytree(WORK, HERE / "project", ignore=shutil.ignore_patterns(".lock", "__pycache__"))
