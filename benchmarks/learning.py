"""Runs the demo for three seeds, synchronous and with max_staleness = 2, and prints a table."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import skerry

DEMO = Path(__file__).parents[1] / "examples/addition/demo.py"

print("| `max_staleness` | Seed | Held-out before | After | Mean staleness | Stale groups | Seconds |")
print("|---|---|---|---|---|---|---|")
for max_staleness in (0, 2):
    for seed in range(3):
        with tempfile.TemporaryDirectory() as run:
            flags = [f"--output={run}", f"--seed={seed}", f"--rollout.max_staleness={max_staleness}", *sys.argv[1:]]
            started = time.monotonic()
            subprocess.run([sys.executable, DEMO, *flags], check=True, stdout=sys.stderr)
            seconds, (first, *steps) = time.monotonic() - started, skerry.metrics(run)
            staleness = sum(row["rollout/staleness/mean"] for row in steps) / len(steps)
            stale = skerry.audit(run)["groups"]["dropped"].get("stale", 0)
        scores = f"{first['eval/test']:.3f} | {steps[-1]['eval/test']:.3f}"
        print(f"| {max_staleness} | {seed} | {scores} | {staleness:.2f} | {stale} | {seconds:.0f} |", flush=True)
