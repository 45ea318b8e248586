"""Helpers for tests that make whole runs."""

import json
import multiprocessing
import time
from pathlib import Path

import tomli_w
from safetensors.torch import load_file

import skerry
from skerry.storage import event_log, json_values

# Each run is forked from one process that has imported torch, which would otherwise be most of its life.
FORKS = multiprocessing.get_context("forkserver")
PRELOADED = ["skerry.api", "skerry.run.training_run", "skerry.run.syncer_run", "peft", "pytest"]
FORKS.set_forkserver_preload([*PRELOADED, "transformers.models.llama.modeling_llama"])


def changed(settings, **changes):
    """A dict among `changes` updates its section."""
    return settings | {k: settings.get(k, {}) | v if isinstance(v, dict) else v for k, v in changes.items()}


def train(settings, **changes):
    return skerry.train(changed(settings, **changes))


def as_file(settings, **changes):
    path = Path(settings["output"]).with_name("config.toml")
    path.write_text(tomli_w.dumps(changed(settings, **changes)))
    return str(path)


def write_tasks(path, prompts):
    Path(path).write_text("".join(json.dumps({"prompt": p, "answer": i}) + "\n" for i, p in enumerate(prompts)))
    return str(path)


def logged(run):
    """The run's events that no resume has voided, as the JSON objects that docs/formats.md describes."""
    return [json_values.of_record(event) for event in event_log.stream_events(Path(run))]


def events(run, kind):
    return [event for event in logged(run) if event["event"] == kind]


def notices(run):
    return " ".join(event["text"] for event in events(run, "notice"))


def weights(run):
    return {name: tensor.numpy().tobytes() for name, tensor in load_file(Path(run, "model/model.safetensors")).items()}


def trained_answers(run):
    """Each trained group's task, in order."""
    return [e["task"]["answer"] for e in skerry.episodes(run) if e["index"] == 0 and e["drop_reason"] is None]


def column(run, name):
    return [row[name] for row in skerry.metrics(run) if name in row]


async def low_share(content):
    """The project's reward, for runs with debug = true, which start no worker."""
    return sum(ord(letter) < 128 for letter in content) / 8


def wait_until(condition, seconds=120):
    """For what another process does, of which no event tells."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return found
