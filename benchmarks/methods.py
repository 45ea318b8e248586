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


def table_row(method: str, flags: list[str]) -> str:
    """Train with the method's example config, and describe what it learned."""
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-m", "skerry", "train", EXAMPLES / f"{method}.toml", f"--output={run}", *flags]
        started = time.monotonic()
        subprocess.run(command, check=True, stdout=sys.stderr)
        minutes = (time.monotonic() - started) / 60
        before, *steps = skerry.metrics(run)
    gaps = [row["train/teacher_kl"] for row in steps if "train/teacher_kl" in row]
    kl = f"{statistics.fmean(gaps[:3]):.3f}, {statistics.fmean(gaps[-3:]):.3f}" if gaps else ""
    scores = f"{before['eval/test']:.3f} | {steps[-1]['eval/test']:.3f}"
    return f"| {method} | {len(steps)} | {scores} | {kl} | {minutes:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to `skerry train`.", allow_abbrev=False
    )
    parser.add_argument("--methods", nargs="+", default=["grpo", "ppo", "lora", "distill"], help=f"files in {EXAMPLES}")
    options, flags = parser.parse_known_args()
    print("| Method | Steps | Held-out before | After | KL to the teacher, first and last three steps | Minutes |")
    print("|---|---|---|---|---|---|")
    for method in options.methods:
        print(table_row(method, flags), flush=True)


if __name__ == "__main__":
    main()
