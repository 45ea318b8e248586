"""Times Skerry and its peers on the same jobs, taking turns, and prints a table. Run nothing else meanwhile."""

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
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple

import commits
import psutil
import torch
import turns
from workloads import MAX_NEW_TOKENS, Chat, Job, gsm8k_rows, prompts

from skerry.models.loading import choose_precision, load_tokenizer

# The length of each side's turn. A slower side gets more, so that all sides' timed steps fall in the same minutes.
TURN_SECONDS = {
    "skerry": 2,
    "skerry-lora": 2,
    "skerry-async": 2,
    "skerry-earlier": 2,
    "trl-vllm": 6,
    "trl": 6,
    "engine": 1,
    "vllm": 3,
}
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
COLUMNS = [
    "Workload",
    "Side",
    "Seconds a step (range)",
    "Times the first side's",
    "Tokens a step",
    "Tokens a second",
    "To first step",
    "To last",
    "Peak GB",
    "Tokens dropped",
]


class Timing(NamedTuple):
    """What one side's run measured."""

    moments: list[float]  # the command's start, and each step's end
    tokens: float  # sampled in each step but the first, on average
    peak_bytes: int
    dropped: float  # the share of sampled tokens


def measure(python: str, script: str, job: Job, variables: dict[str, str]) -> Timing:
    """Run a side's script on the job, and watch its memory."""
    folder = Path(job.output)
    job.save(folder / "job.json")
    command = [python, str(Path(__file__).with_name(script)), str(folder / "job.json")]
    children_peak = 0
    started = time.time()
    with (folder / "log").open("w") as log:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=os.environ | variables)
        while True:
            has_ended, status, usage = os.wait4(process.pid, os.WNOHANG)
            if has_ended:
                break
            with contextlib.suppress(psutil.Error):
                children = sum(child.memory_info().rss for child in process.children(recursive=True))
                children_peak = max(children_peak, children)
            time.sleep(2)
    if status:
        sys.exit(f"{script} failed:\n{(folder / 'log').read_text()[-4000:]}")

    result = json.loads((folder / "result.json").read_text())
    # The kernel's own high-water mark for the main process, which sampling would miss.
    main_peak = usage.ru_maxrss * 1024
    return Timing(
        moments=[started, *result["step_ends"]],
        tokens=statistics.fmean(result["step_tokens"][1:]),
        peak_bytes=result.get("gpu_bytes", main_peak + children_peak),
        dropped=result["dropped"],
    )


def run_side(side: str, model: str, workload: str, chats: list[Chat], options: argparse.Namespace) -> Timing:
    """Write the tasks into a fresh folder, and let one side train on them."""
    variables = dict(QUIET_AND_LOCAL)
    if side == "skerry-earlier":
        variables["PYTHONPATH"] = str(commits.unpack(options.earlier, commits.ROOT / "runs/commits") / "src")
    is_agent = workload == "agent"
    with tempfile.TemporaryDirectory() as folder:
        tasks = Path(folder, "tasks.jsonl")
        rows = [{"prompt": chat, "median_delay": options.median_delay, "turns": options.turns} for chat in chats]
        tasks.write_text("".join(json.dumps(row) + "\n" for row in rows))
        job = Job(
            model=model,
            tasks=str(tasks),
            output=folder,
            precision=options.precision,
            steps=options.steps,
            max_new_tokens=MAX_NEW_TOKENS[workload],
            device=options.device,
            groups=options.groups,
            group_size=options.group_size,
            context_tokens=5120 if workload == "long" else 2048,
            turns=options.turns if is_agent else 1,
            median_delay=options.median_delay if is_agent else None,
            max_staleness=options.max_staleness if side == "skerry-async" else None,
            lora_rank=16 if side == "skerry-lora" else None,
            trl_vllm=side == "trl-vllm",
            trl_micro_batch=options.trl_micro_batch,
        )
        python = options.peer_python if side in PEERS else sys.executable
        program = side.partition("-")[0]
        return measure(python, f"run_{program}.py", job, variables)


def compare(workload: str, chats: list[Chat], options: argparse.Namespace) -> None:
    """Run all sides on one workload, and print a row for each."""
    # An environment's delays would pass during a pause, and a GPU's steps are too short to be cut.
    takes_turns = workload != "agent" and options.device == "cpu"
    entries = list(product(options.sides, options.model))
    contenders = []
    for side, model in entries:
        job = functools.partial(run_side, side, model, workload, chats, options)
        contenders.append(turns.Contender(job, TURN_SECONDS[side] if takes_turns else None))
    turns.run(contenders)

    baseline = None
    for (side, model), contender in zip(entries, contenders, strict=True):
        timing = contender.outcome.result()
        moments = [contender.clock(moment) for moment in timing.moments]
        first_step, *steps = (end - start for start, end in pairwise(moments))
        seconds = statistics.fmean(steps)
        baseline = baseline or seconds
        print_row(
            f"`{workload}`",
            side if len(options.model) == 1 else f"{side}, {Path(model).name}",
            f"{seconds:.1f} ({min(steps):.1f}-{max(steps):.1f})",
            f"{seconds / baseline:.2f}",
            f"{timing.tokens:.0f}",
            f"{timing.tokens / seconds:.0f}",
            f"{first_step:.0f} s",
            f"{first_step + sum(steps):.0f} s",
            f"{timing.peak_bytes / 1e9:.2f}",
            f"{timing.dropped:.1%}",
        )


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="openai/gsm8k", help="GSM8K: its hub id, or a folder with train.jsonl")
    parser.add_argument(
        "--model", nargs="+", default=["HuggingFaceTB/SmolLM2-135M-Instruct"], help="several must have one tokenizer"
    )
    parser.add_argument("--workloads", nargs="+", choices=MAX_NEW_TOKENS, default=["math", "fewshot"])
    parser.add_argument("--sides", nargs="+", choices=TURN_SECONDS, default=["skerry", "trl-vllm"])
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--groups", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--turns", type=int, default=4, help="of an `agent` episode")
    parser.add_argument("--median-delay", type=float, default=1.0, help="seconds, of the `agent` environment")
    parser.add_argument("--max-staleness", type=int, default=4, help="for skerry-async")
    parser.add_argument("--earlier", default="HEAD", help="the commit that skerry-earlier runs")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["auto", "fp32", "bf16"], default="auto")
    parser.add_argument("--trl-micro-batch", type=int, default=2, help="sequences in one of TRL's forwards")
    parser.add_argument("--peer-python", default=sys.executable, help="the Python that has TRL and vLLM")
    options = parser.parse_args()
    if "agent" in options.workloads and {"engine", "vllm"} & set(options.sides):
        parser.error("the engines alone play no agent")
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    options.precision = choose_precision(options.precision, options.device)
    return options


def main() -> None:
    options = parse_options()
    tokenizer = load_tokenizer(options.model[0])
    rows = gsm8k_rows(options.data)
    hardware = f"{len(os.sched_getaffinity(0))} cores" if options.device == "cpu" else torch.cuda.get_device_name()
    print(f"{' and '.join(options.model)}, {options.precision}, {hardware}, {options.steps - 1} timed steps\n")
    print_row(*COLUMNS)
    print("|---" * len(COLUMNS) + "|")
    for workload in options.workloads:
        compare(workload, prompts(workload, rows, tokenizer, options.groups * options.steps), options)


if __name__ == "__main__":
    main()
