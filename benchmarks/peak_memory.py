"""The peak memory of whole runs on a CPU, beside what `skerry plan` says. Each run is resumed once, and exports twice.

The peak is of memory that no file backs, read every 5 ms. The models have random weights, and are kept in runs/models.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import random_model
import tomli_w
import transformers

import skerry
from skerry.models.loading import ModelSpec, load_on_meta

MODELS = Path(__file__).parents[1] / "runs/models"
FIRST_BYTES = 10**9  # that the column "Bytes a parameter" leaves out


class Case(NamedTuple):
    """A model, and a job whose replies all run to their limit."""

    family: str
    width: int
    layers: int
    prompt_tokens: int
    rollout: tuple[int, int, int]  # groups, their size, and a reply's tokens
    settings: dict[str, Any]


IN_BF16 = {"precision": "bf16"}
CASES = {
    "1B, LoRA in bf16": Case("qwen3", 1792, 24, 40, (1, 2, 4), IN_BF16 | {"lora": {"rank": 16}}),
    "1B, LoRA on 4 bits": Case("qwen3", 1792, 24, 40, (1, 2, 4), IN_BF16 | {"lora": {"rank": 16, "base": "4bit"}}),
    "full, with a reference": Case("qwen3", 512, 24, 300, (2, 4, 32), {"algorithm": {"kl_loss_coef": 0.1}}),
    "full, with 8-bit Adam": Case("qwen3", 768, 16, 100, (2, 4, 16), {"optimizer": {"state": "8bit"}}),
    "hybrid, LoRA, long prompts": Case("qwen3_5", 512, 8, 3000, (1, 4, 16), {"lora": {"rank": 8}}),
    "experts, LoRA, checkpointing": Case(
        "gpt_oss",
        512,
        8,
        2000,
        (1, 2, 16),
        {"lora": {"rank": 8, "experts": True}, "trainer": {"activation_checkpointing": True}},
    ),
}


def peak_of(command: list[str], log: Path) -> int:
    with log.open("w") as file:
        process = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT)
        peak = 0
        while process.poll() is None:
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.005)
    if process.returncode:
        sys.exit(log.read_text()[-4000:])
    return peak


def measure(name: str, case: Case, folder: Path) -> None:
    model = random_model.write(MODELS / f"{case.family}-{case.width}-{case.layers}", *case[:3])
    groups, group_size, reply_tokens = case.rollout
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    empty = len(tokenizer.apply_chat_template([{"role": "user", "content": ""}], add_generation_prompt=True).input_ids)
    rows = [{"prompt": str(task) + " word" * (case.prompt_tokens - empty - 1)} for task in range(2 * groups)]
    (folder / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    config = folder / "config.toml"
    settings = {
        "model": model,
        "output": str(folder / "run"),
        "device": "cpu",
        "data": {"train": str(folder / "tasks.jsonl")},
        "agent": {"reward": f"{Path(__file__).with_name('workloads.py')}:reward"},
        "rollout": {"groups_per_step": groups, "group_size": group_size, "max_new_tokens": reply_tokens},
    }
    config.write_text(tomli_w.dumps(settings | {"precision": "fp32"} | case.settings))

    command = [sys.executable, "-m", "skerry", "train", str(config), "--steps"]
    peak = max(peak_of([*command, steps], folder / "log") for steps in "12")
    planned = skerry.plan(config, tokens=case.prompt_tokens + reply_tokens).estimate.total
    parameters = load_on_meta(ModelSpec(model)).num_parameters()
    each = (peak - FIRST_BYTES) / parameters
    cells = [
        name,
        f"{parameters / 1e6:,.0f}M",
        f"{peak / 1e9:.2f}",
        f"{each:.2f}" if parameters > 1e9 else "",
        f"{planned / 1e9:.2f}",
    ]
    print(f"| {' | '.join(cells)} | {planned / peak - 1:+.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose names hold this")
    options = parser.parse_args()
    print("| Run | Parameters | Peak GB | Bytes a parameter beyond 1 GB | Planned GB | Error |\n" + "|---" * 6 + "|")
    for name, case in CASES.items():
        if options.only in name:
            with tempfile.TemporaryDirectory() as folder:
                measure(name, case, Path(folder))


if __name__ == "__main__":
    main()
