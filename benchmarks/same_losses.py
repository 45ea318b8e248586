"""Proves a refactoring: this checkout and an earlier commit must train to the same bits, in fp32 on a CPU.

Each case is a short run of a random model, wide enough for the compiled loops, on prompts that share a long prefix.
The commit's results are kept in the output folder, so a second comparison runs only this checkout.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from commits import ROOT, unpack

SYSTEM_PROMPT = "Answer briefly, and use only what the question gives you. " * 5
CASES: dict[str, dict[str, Any]] = {
    "grpo": {},
    "ppo": {"algorithm": {"estimator": "gae", "kl_reward_coef": 0.05}, "critic": {"warmup_steps": 1}},
    "lora": {"lora": {"rank": 4}, "algorithm": {"kl_loss_coef": 0.1}},
    "sft": {"sft": {"batch_size": 4, "completion": "answer"}},
    "two-ranks": {"trainer": {"processes": 2}},
    "agent": {
        "agent": {"run": f"{Path(__file__).resolve()}:rewriting_agent"},
        "algorithm": {"loss": "gspo", "updates_per_step": 2, "epochs_per_step": 2},
    },
}


def reward(completion: str) -> float:
    return sum(ord(letter) < 128 for letter in completion) / 8


async def rewriting_agent(task: dict[str, Any], session: Any) -> float:
    """Four turns. The third starts a new branch, since it drops the first reply."""
    messages = [{"role": "user", "content": task["prompt"]}]
    for turn in range(4):
        if turn == 2:
            del messages[1:3]
        reply = await session.chat(messages)
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": f"Go on ({turn})."}]
    return reward(reply)


def settings_of(case: str, inputs: Path, output: str) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "model": str(inputs / "model"),
        "output": output,
        "steps": 3,
        "device": "cpu",
        "precision": "fp32",
        "debug": True,  # no worker processes, whose timing would change how requests are batched
        "data": {"train": str(inputs / "train.jsonl")},
        "optimizer": {"lr": 1e-3},
        "trainer": {"micro_batch_tokens": 400},
    }
    if case != "sft":
        settings["agent"] = {} if case == "agent" else {"reward": f"{Path(__file__).resolve()}:reward"}
        settings["rollout"] = {"groups_per_step": 2, "group_size": 4, "max_new_tokens": 12}
    for section, values in CASES[case].items():
        settings[section] = settings.get(section, {}) | values
    return settings


def train(cases: list[str], inputs: Path, results: Path) -> None:
    """Run the cases with whichever Skerry is on the path, and write each one's figures."""
    import skerry

    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            output = f"{folder}/run"
            command = skerry.sft if case == "sft" else skerry.train
            command(settings_of(case, inputs, output))
            steps = [row for row in skerry.metrics(output) if "train/loss" in row]
            files = sorted(Path(output, "model").glob("*.safetensors"))
            figures = {
                "losses": [row["train/loss"] for row in steps],
                "gradient norms": [row["train/grad_norm"] for row in steps],
                "weights": hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest(),
            }
        (results / f"{case}.json").write_text(json.dumps(figures))


def write_inputs(folder: Path) -> None:
    sys.path.append(str(ROOT / "tests/support"))
    import tiny

    tiny.save(folder / "model", hidden_size=256, intermediate_size=256, initializer_range=0.05)
    rows = [{"prompt": f"{SYSTEM_PROMPT}What is {n} + {n * n}?", "answer": f"It is {n + n * n}."} for n in range(12)]
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def train_with(source: Path, cases: list[str], inputs: Path, results: Path) -> None:
    variables = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, "-", "--train", str(inputs), str(results), "--cases", *cases]
    child = subprocess.run(command, env=variables, capture_output=True, text=True)
    if child.returncode:
        sys.exit(child.stderr)


def baseline(commit: str, cases: list[str], output: Path) -> Path:
    """The folder with the commit's results. Those that it lacks are computed."""
    folder = unpack(commit, output)
    if missing := [case for case in cases if not (folder / f"{case}.json").exists()]:
        train_with(folder / "src", missing, output, folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the commit to compare with")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--output", type=Path, default=Path("runs/same-losses"))
    parser.add_argument("--train", nargs=2, type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        return train(args.cases, *args.train)

    output = args.output.resolve()
    if not (output / "train.jsonl").exists():
        write_inputs(output)
    before = baseline(args.commit, args.cases, output)
    different = []
    with tempfile.TemporaryDirectory() as after:
        train_with(ROOT / "src", args.cases, output, Path(after))
        for case in args.cases:
            old, new = (json.loads(Path(folder, f"{case}.json").read_text()) for folder in (before, after))
            print(f"{case}: the same, with losses {new['losses']}" if old == new else f"{case}: {old} became {new}")
            if old != new:
                different.append(case)
    sys.exit(f"These differ: {', '.join(different)}" if different else 0)


if __name__ == "__main__":
    main()
