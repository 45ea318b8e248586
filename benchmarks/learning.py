"""Runs the demo for three seeds, synchronous and with max_staleness = 2, and prints a table."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import skerry

DEMO = Path(__file__).parents[1] / "examples/addition/demo.py"


def table_row(max_staleness: int, seed: int, flags: list[str]) -> str:
    """Run the demo once, and describe what it learned."""
    with tempfile.TemporaryDirectory() as run:
        own_flags = [f"--output={run}", f"--seed={seed}", f"--rollout.max_staleness={max_staleness}"]
        started = time.monotonic()
        subprocess.run([sys.executable, DEMO, *own_flags, *flags], check=True, stdout=sys.stderr)
        seconds = time.monotonic() - started
        before, *steps = skerry.metrics(run)
        stale_groups = skerry.audit(run)["groups"]["dropped"].get("stale", 0)
    staleness = statistics.fmean(row["rollout/staleness/mean"] for row in steps)
    scores = f"{before['eval/test']:.3f} | {steps[-1]['eval/test']:.3f}"
    return f"| {max_staleness} | {seed} | {scores} | {staleness:.2f} | {stale_groups} | {seconds:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the demo.", allow_abbrev=False)
    parser.add_argument("--staleness", nargs="+", type=int, default=[0, 2], help="values of rollout.max_staleness")
    options, flags = parser.parse_known_args()
    print("| `max_staleness` | Seed | Held-out before | After | Mean staleness | Stale groups | Seconds |")
    print("|---|---|---|---|---|---|---|")
    for max_staleness in options.staleness:
        for seed in range(3):
            print(table_row(max_staleness, seed, flags), flush=True)


if __name__ == "__main__":
    main()
