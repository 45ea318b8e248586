"""Trains the demo's task by several methods, one after the other, and prints a table."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import skerry

EXAMPLES = Path(__file__).parents[1] / "examples/algorithms"

parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `skerry train`.", allow_abbrev=False)
parser.add_argument("--methods", nargs="+", default=["grpo", "ppo", "lora", "distill"], help=f"files in {EXAMPLES}")
options, flags = parser.parse_known_args()
print("| Method | Steps | Held-out before | After | KL to the teacher, first and last three steps | Minutes |")
print("|---|---|---|---|---|---|")
for method in options.methods:
    with tempfile.TemporaryDirectory() as run:
        started, config = time.monotonic(), EXAMPLES / f"{method}.toml"
        subprocess.run([sys.executable, "-m", "skerry", "train", config, f"--output={run}", *flags], check=True)
        minutes, (first, *steps) = (time.monotonic() - started) / 60, skerry.metrics(run)
    gaps = [row["train/teacher_kl"] for row in steps if "train/teacher_kl" in row]
    kl = f"{statistics.fmean(gaps[:3]):.3f}, {statistics.fmean(gaps[-3:]):.3f}" if gaps else ""
    scores = f"{first['eval/test']:.3f} | {steps[-1]['eval/test']:.3f}"
    print(f"| {method} | {len(steps)} | {scores} | {kl} | {minutes:.1f} |", flush=True)
