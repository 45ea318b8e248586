"""Times `skerry sft` and TRL's SFTTrainer with packing on the same GSM8K chats. Run nothing else meanwhile."""

import argparse
import contextlib
import functools
import json
import os
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import turns
from workloads import gsm8k_rows, prompts

import skerry
from skerry.models.loading import choose_precision, load_tokenizer

ROWS_A_STEP = 16
PRODUCTS = ("aten::mm", "aten::addmm", "aten::addmm_")
Steps = list[tuple[float, int]]  # each one's end, and the tokens of its chats


def run_skerry(options: argparse.Namespace, rows: Path) -> Steps:
    settings = {"model": options.model, "output": rows.with_name("run"), "data": {"train": rows}, "device": "cpu"}
    run = skerry.sft(settings | {"precision": options.precision, "sft": {"batch_size": ROWS_A_STEP}})
    events = [json.loads(line) for line in (run / "events.jsonl").read_text().splitlines()]
    steps = [event for event in events if event["event"] == "step_trained"]
    # A chat's last token is never an input, so the report leaves it out. TRL counts it.
    return [(step["time"], step["report"]["unpacked_tokens"] + len(step["groups"])) for step in steps]


def run_trl(options: argparse.Namespace, rows: Path) -> Steps:
    import datasets
    import trl
    from run_trl import Clock

    config = trl.SFTConfig(
        output_dir=str(rows.with_name("run")),
        num_train_epochs=1,
        packing=True,
        max_length=options.trl_length,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=options.trl_step_tokens // options.trl_length,
        use_cpu=True,
        bf16=options.precision == "bf16",
        model_init_kwargs={"dtype": {"fp32": "float32", "bf16": "bfloat16"}[options.precision]},
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    clock = Clock()
    chats = datasets.Dataset.from_list([json.loads(line) for line in rows.read_text().splitlines()])
    trainer = trl.SFTTrainer(options.model, config, train_dataset=chats, callbacks=[clock])
    with contextlib.redirect_stdout(None):
        trainer.train()
    seen = [0, *(int(log["num_tokens"]) for log in trainer.state.log_history if "loss" in log)]
    return [(end, after - before) for end, before, after in zip(clock.step_ends, seen, seen[1:], strict=False)]


class Result(NamedTuple):
    started: float
    steps: Steps
    peak_bytes: int
    products: tuple[float, float] | None  # their seconds and GFLOP/s


def measure(side: Any, options: argparse.Namespace, chats: list[dict[str, Any]]) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        started = time.time()
        rows = Path(folder, "rows.jsonl")
        rows.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
        with torch.profiler.profile(with_flops=True) if options.profile else contextlib.nullcontext() as profile:
            steps = side(options, rows)
    return Result(started, steps, resource.getrusage(0).ru_maxrss * 1024, profile and products_in(profile))


def products_in(profile: Any) -> tuple[float, float]:
    products = [event for event in profile.key_averages() if event.key in PRODUCTS]
    counted = [event for event in products if event.flops]
    speed = sum(event.flops for event in counted) / sum(event.self_cpu_time_total for event in counted) / 1e3
    return sum(event.self_cpu_time_total for event in products) / 1e6, speed


def figures(result: Result, clock: Callable[[float], float]) -> str:
    ends = [clock(end) for end, _ in result.steps]
    tokens = [count for _, count in result.steps]
    rate = sum(tokens[1:]) / (ends[-1] - ends[0])
    if result.products:
        return f"{rate:.1f} | {result.products[0] / sum(tokens) * rate:.0%} | {result.products[1]:.0f}"
    return f"{rate:.1f} | {ends[0] - clock(result.started):.0f} s | {result.peak_bytes / 1e9:.2f}"


def best_rate(precision: str) -> float:
    """GFLOP/s of one large product."""
    matrix = torch.randn(2048, 2048, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    seconds = []
    for _ in range(10):
        started = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(seconds) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="openai/gsm8k", help="GSM8K: its hub id, or a folder with train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workload", choices=["math", "fewshot"], default="math")
    parser.add_argument("--steps", type=int, default=8, help="the first is not timed")
    parser.add_argument(
        "--trl-length", type=int, help="tokens in TRL's packed rows; by default the fewest that cut none"
    )
    parser.add_argument("--trl-step-tokens", type=int, default=3584, help="about those of 16 chats")
    parser.add_argument("--profile", action="store_true", help="report the share of matrix products")
    options = parser.parse_args()
    options.trl_length = options.trl_length or {"math": 512, "fewshot": 1152}[options.workload]
    options.precision = choose_precision("auto", "cpu")
    rows = gsm8k_rows(options.data)
    asked = prompts(options.workload, rows, load_tokenizer(options.model), ROWS_A_STEP * options.steps)
    chats = [
        {"prompt": prompt, "completion": [{"role": "assistant", "content": row["answer"]}]}
        for prompt, row in zip(asked, rows, strict=False)
    ]
    print(f"{options.model}, {options.precision}, one large product: {best_rate(options.precision):.0f} GFLOP/s\n")
    columns = "Time in matrix products | Their GFLOP/s" if options.profile else "To first step | Peak GB"
    print(f"| Side | Chat tokens a second | {columns} |\n|---|---|---|---|", flush=True)
    # TRL's turns are longer, so that both end at about the same time. A profiler would count the pauses.
    sides = {
        name: turns.Contender(functools.partial(measure, side, options, chats), None if options.profile else seconds)
        for name, side, seconds in (("Skerry", run_skerry, 2), ("TRL", run_trl, 4))
    }
    turns.run(list(sides.values()))
    for name, side in sides.items():
        print(f"| {name} | {figures(side.outcome.result(), side.clock)} |")


if __name__ == "__main__":
    main()
