"""Trains on addition tasks, and shows the held-out score before and after."""

import argparse
import sys
import time
from pathlib import Path

import skerry
from skerry.cli import main as skerry_command

HERE = Path(__file__).resolve().parent
RUNS = HERE.parents[1] / "runs"


def show(run: Path) -> None:
    first, *_, last = (row for row in skerry.metrics(run) if "eval/test" in row)
    before, after = (list(skerry.episodes(run, step=int(row["step"]), eval=True)) for row in (first, last))
    example = max(zip(before, after, strict=True), key=lambda pair: pair[1]["reward"] - pair[0]["reward"])
    print(f"\nScore on {len(before)} held-out tasks, and the reply to {example[0]['task']['prompt']!r}:")
    for label, row, episode in zip(("before", "after"), (first, last), example, strict=True):
        cut_off = " (cut off)" if episode["truncated"] else ""
        print(f"  {label:<7}{row['eval/test']:.3f}   {episode['messages'][-1]['content']!r}{cut_off}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to `skerry train`.", allow_abbrev=False
    )
    parser.add_argument("--output", type=Path, default=RUNS / "demo", help="the run's folder")
    options, flags = parser.parse_known_args()
    started = time.monotonic()
    if failure := skerry_command(["train", str(HERE / "config.toml"), "--output", str(options.output), *flags]):
        return failure
    show(options.output)
    print(f"That took {time.monotonic() - started:.0f} s. For every figure: skerry metrics {options.output}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
