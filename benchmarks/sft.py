"""Times `skerry sft` and TRL's SFTTrainer with packing on the same GSM8K chats. Run nothing else meanwhile."""

import argparse
import contextlib
import json
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from workloads import prompts

import skerry
from skerry.config_data import Source
from skerry.data import sources
from skerry.models.loading import choose_precision, load_tokenizer

ROWS_A_STEP = 16
PRODUCTS = ("aten::mm", "aten::addmm", "aten::addmm_")
Steps = list[tuple[float, int]]  # each one's end, and the tokens of its chats


def run_skerry(options: argparse.Namespace, rows: Path) -> Steps:
    settings = {"model": options.model, "output": rows.with_name("run"), "data": {"train": rows}, "device": "cpu"}
    run = skerry.sft(settings | {"precision": options.precision, "sft": {"batch_size": ROWS_A_STEP}})
    events = [json.loads(line) for line in (run / "events.jsonl").read_text().splitlines()]
    return [(e["time"], e["report"]["unpacked_tokens"] + len(e["groups"])) for e in events if "report" in e]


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
    clock, chats = Clock(), datasets.Dataset.from_list([json.loads(line) for line in rows.read_text().splitlines()])
    trainer = trl.SFTTrainer(options.model, config, train_dataset=chats, callbacks=[clock])
    with contextlib.redirect_stdout(None):
        trainer.train()
    seen = [0, *(int(log["num_tokens"]) for log in trainer.state.log_history if "loss" in log)]
    return [(end, after - before) for end, before, after in zip(clock.step_ends, seen, seen[1:], strict=False)]


def measure(side: Any, options: argparse.Namespace, chats: list[dict[str, Any]]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        rows, started = Path(folder, "rows.jsonl"), time.time()
        rows.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
        with torch.profiler.profile(with_flops=True) if options.profile else contextlib.nullcontext() as profile:
            (first, _), *_, (last, _) = steps = side(options, rows)
    rate, peak = sum(tokens for _, tokens in steps[1:]) / (last - first), resource.getrusage(0).ru_maxrss * 1024
    if not profile:
        return f"{rate:.0f} | {first - started:.0f} s | {peak / 1e9:.2f}"
    products = [event for event in profile.key_averages() if event.key in PRODUCTS]
    seconds = sum(event.self_cpu_time_total for event in products) / 1e6
    counted = [event for event in products if event.flops]
    speed = sum(event.flops for event in counted) / sum(event.self_cpu_time_total for event in counted) / 1e3
    return f"{rate:.0f} | {seconds / sum(tokens for _, tokens in steps) * rate:.0%} | {speed:.0f}"


def best_rate(precision: str) -> float:
    """GFLOP/s of one large product."""
    matrix, seconds = torch.randn(2048, 2048, dtype=torch.bfloat16 if precision == "bf16" else torch.float32), []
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
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--rounds", type=int, default=3, help="the sides take turns, since a machine's speed drifts")
    parser.add_argument(
        "--trl-length", type=int, help="tokens in TRL's packed rows; by default the fewest that cut none"
    )
    parser.add_argument("--trl-step-tokens", type=int, default=3584, help="about those of 16 chats")
    parser.add_argument("--profile", action="store_true", help="report the share of matrix products")
    options = parser.parse_args()
    options.trl_length = options.trl_length or {"math": 512, "fewshot": 1152}[options.workload]
    options.precision = choose_precision("auto", "cpu")
    table = sources.read(Source(path=options.data, subset="main"), "--data", "train")
    rows = [table.get(index) for index in range(min(table.count, 2000))]
    asked = prompts(options.workload, rows, load_tokenizer(options.model), ROWS_A_STEP * options.steps)
    chats = [
        {"prompt": prompt, "completion": [{"role": "assistant", "content": row["answer"]}]}
        for prompt, row in zip(asked, rows, strict=False)
    ]
    print(f"{options.model}, {options.precision}, one large product: {best_rate(options.precision):.0f} GFLOP/s\n")
    columns = "Time in matrix products | Their GFLOP/s" if options.profile else "To first step | Peak GB"
    print(f"| Side | Chat tokens a second | {columns} |\n|---|---|---|---|", flush=True)
    for name, side in [("Skerry", run_skerry), ("TRL", run_trl)] * options.rounds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(f"| {name} | {process.submit(measure, side, options, chats).result()} |", flush=True)


if __name__ == "__main__":
    main()
