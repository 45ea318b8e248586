"""Times what surrounds a step, on a small input and a large one. Run nothing else meanwhile."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import transformers

import skerry
from skerry.config import IslandsConfig
from skerry.islands.base_weights import BaseWeights
from skerry.islands.merge import GlobalWeights
from skerry.models.loading import ModelSpec, load_tokenizer
from skerry.models.policy import Policy
from skerry.storage import event_log
from skerry.storage.events import StepTrained, kind_of
from skerry.training.distributed.ranks import ALONE

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
CONFIG = Path(__file__).parents[1] / "examples/addition/config.toml"
REWARD = f"{Path(__file__).with_name('workloads.py')}:reward"
Seconds = dict[str, float]


def seconds(work: Callable[..., object], *arguments: Any) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "skerry", *map(str, arguments)], check=True, capture_output=True)


def runs(model: str, folder: Path) -> Seconds:
    flags = [CONFIG, f"--model={model}", f"--agent.reward={REWARD}", "--eval.max_tasks=1", "--rollout.group_size=2"]
    found = {"`skerry check`": seconds(command, "check", *flags)}
    flags += [f"--output={folder / 'run'}", "--rollout.groups_per_step=1"]
    started = time.time()
    command("train", *flags, "--steps=1")
    resumed = time.time()
    command("train", *flags, "--steps=2", "--engine.placement=partitioned")
    events = event_log.read_events(folder / "run")
    first = {kind_of(event): event.time for event in reversed(events)}
    last = {kind_of(event): event.time for event in events}
    steps = [event.seconds for event in events if isinstance(event, StepTrained)]
    syncs = [each.step - each.wait - each.train for each in steps]
    return found | {
        "`skerry train`, until it samples": first["run_started"] - started,
        "resuming, with the engine in its own process": first["run_resumed"] - resumed,
        "weights to a colocated engine": syncs[0],
        "weights to an engine in its own process": syncs[1],
        "a checkpoint": last["checkpoint_saved"] - last["evaluated"],
        "writing `model/`": first["run_finished"] - first["checkpoint_saved"],
    }


def merges(model: str, folder: Path) -> Seconds:
    policy = Policy(ModelSpec(model))
    base_weights = BaseWeights(policy, ALONE)
    pool = GlobalWeights({name: tensor.clone() for name, tensor in policy.weights()}, IslandsConfig(), folder)
    for _, tensor in policy.weights():
        tensor *= 1.001
    found = {"an island encodes a push": seconds(base_weights.write_change, pool.push_path("0"))}
    for number in range(1, 8):
        pool.push_path(str(number)).hardlink_to(pool.push_path("0"))
    for round, count in enumerate((2, 8), 1):
        shares = {str(number): 1 / count for number in range(count)}
        found[f"the syncer merges {count} pushes"] = seconds(pool.merge, round, shares)
    return found | {
        "an island applies a round": seconds(base_weights.advance, pool.path("change", 1), pool.push_path("0"))
    }


def episodes(size: int, folder: Path) -> Seconds:
    """The model is next to nothing, which leaves reading, tokenizing, the engine's cache and the reward workers."""
    tokenizer, rng = load_tokenizer(MODELS[0]), random.Random(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, **shape)
    )
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    words, found = [word[1:] for word in tokenizer.vocab if word.startswith("Ġ") and word[1:].isalpha()], {}
    for name, count, length in (("tasks of 50 tokens", size, 50), ("tasks of 4,000 tokens", size // 20, 4000)):
        rows = [{"prompt": " ".join(rng.choices(words, k=length))} for _ in range(count)]
        (folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = {"model": str(folder), "data": {"eval": str(folder / "tasks.jsonl")}, "agent": {"reward": REWARD}}
        found[f"`skerry.evaluate`, {name}"] = seconds(skerry.evaluate, settings | {"eval": {"max_new_tokens": 1}})
    return found


def main() -> None:
    print("| Seconds | Small | Large |\n|---|---|---|")
    for measure, inputs in ((runs, MODELS), (merges, MODELS), (episodes, (1_000, 10_000))):
        columns = []
        for each in inputs:
            with tempfile.TemporaryDirectory() as folder:
                columns.append(measure(each, Path(folder)))
        for name in columns[0]:
            print(f"| {name} | {' | '.join(f'{column[name]:.2f}' for column in columns)} |", flush=True)


if __name__ == "__main__":
    main()
