"""Times Skerry and TRL on the same jobs, taking turns, and prints a table. Run nothing else meanwhile."""

import argparse
import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import turns
from workloads import MAX_NEW_TOKENS, Job, prompts

from skerry.config import Source
from skerry.data import sources
from skerry.models.loading import choose_precision, load_tokenizer

# The seconds in a turn. A slower side gets more, so that the timed steps of all fall in about the same minutes.
SIDES = {"skerry": 2, "skerry-lora": 2, "skerry-async": 2, "trl-vllm": 6, "trl": 6, "engine": 1, "vllm": 3}
PEERS = ("trl-vllm", "trl", "vllm")
QUIET_AND_LOCAL = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
}


class Timing(NamedTuple):
    moments: list[float]  # the command's start, and each step's end
    tokens: float  # sampled in each step but the first, on average
    peak_bytes: int
    dropped: float  # the share of sampled tokens


def measure(python: str, script: str, job: Job) -> Timing:
    folder = Path(job.output)
    job.save(folder / "job.json")
    started, children_peak = time.time(), 0
    with (folder / "log").open("w") as log:
        command = [python, str(Path(__file__).with_name(script)), str(folder / "job.json")]
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=os.environ | QUIET_AND_LOCAL)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with contextlib.suppress(psutil.Error):
                children = sum(child.memory_info().rss for child in process.children(recursive=True))
                children_peak = max(children_peak, children)
            time.sleep(2)
    if ended[1]:
        sys.exit(f"{script} failed:\n{(folder / 'log').read_text()[-4000:]}")
    result = json.loads((folder / "result.json").read_text())
    # The kernel's own high-water mark for the main process, which sampling would miss.
    peak = result.get("gpu_bytes", ended[2].ru_maxrss * 1024 + children_peak)
    return Timing([started, *result["step_ends"]], statistics.fmean(result["step_tokens"][1:]), peak, result["dropped"])


def run_side(side: str, workload: str, chats: list[list[dict[str, str]]], options: argparse.Namespace) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        tasks, world = Path(folder, "tasks.jsonl"), {"median_delay": options.median_delay, "turns": options.turns}
        tasks.write_text("".join(json.dumps({"prompt": chat} | world) + "\n" for chat in chats))
        job = Job(
            *(options.model, str(tasks), folder, options.precision, options.steps, MAX_NEW_TOKENS[workload]),
            device=options.device,
            groups=options.groups,
            group_size=options.group_size,
            context_tokens=5120 if workload == "long" else 2048,
            turns=options.turns if workload == "agent" else 1,
            median_delay=options.median_delay if workload == "agent" else None,
            max_staleness=options.max_staleness if side == "skerry-async" else None,
            lora_rank=16 if side == "skerry-lora" else None,
            trl_vllm=side == "trl-vllm",
            trl_micro_batch=options.trl_micro_batch,
        )
        python = options.peer_python if side in PEERS else sys.executable
        return measure(python, f"run_{side.partition('-')[0]}.py", job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="openai/gsm8k", help="GSM8K: its hub id, or a folder with train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", choices=MAX_NEW_TOKENS, default=["math", "fewshot"])
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=["skerry", "trl-vllm"])
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--groups", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--turns", type=int, default=4, help="of an `agent` episode")
    parser.add_argument("--median-delay", type=float, default=1.0, help="seconds, of the `agent` environment")
    parser.add_argument("--max-staleness", type=int, default=4, help="for skerry-async")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--trl-micro-batch", type=int, default=2, help="sequences in one of TRL's forwards")
    parser.add_argument("--peer-python", default=sys.executable, help="the Python that has TRL and vLLM")
    options = parser.parse_args()
    if "agent" in options.workloads and {"engine", "vllm"} & {*options.sides}:
        parser.error("the engines alone play no agent")
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    options.precision, tokenizer = choose_precision(options.precision, options.device), load_tokenizer(options.model)
    table = sources.read(Source(path=options.data, subset="main"), "--data", "train")
    rows = [table.get(index) for index in range(min(table.count, 2000))]
    hardware = f"{len(os.sched_getaffinity(0))} cores" if options.device == "cpu" else torch.cuda.get_device_name()
    print(f"{options.model}, {options.precision}, {hardware}, {options.steps - 1} timed steps\n")
    columns = "Workload | Side | Seconds a step (range) | Times the first side's | Tokens a step | Tokens a second"
    print(f"| {columns} | To first step | To last | Peak GB | Tokens dropped |\n" + "|---" * 10 + "|")
    for workload in options.workloads:
        chats, first = prompts(workload, rows, tokenizer, options.groups * options.steps), None
        # An environment's delays would pass during a pause, and a GPU's steps are too short to be cut.
        is_paused = workload != "agent" and options.device == "cpu"
        sides = [
            turns.Contender(
                functools.partial(run_side, side, workload, chats, options), SIDES[side] if is_paused else None
            )
            for side in options.sides
        ]
        turns.run(sides)
        for side, contender in zip(options.sides, sides, strict=True):
            timing = contender.outcome.result()
            first_step, *steps = (b - a for a, b in pairwise(map(contender.clock, timing.moments)))
            seconds = statistics.fmean(steps)
            first = first or seconds
            print(
                f"| `{workload}` | {side} | {seconds:.1f} ({min(steps):.1f}-{max(steps):.1f}) "
                f"| {seconds / first:.2f} | {timing.tokens:.0f} | {timing.tokens / seconds:.0f} "
                f"| {first_step:.0f} s | {first_step + sum(steps):.0f} s "
                f"| {timing.peak_bytes / 1e9:.2f} | {timing.dropped:.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
