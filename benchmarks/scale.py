"""Times the commands on a run of a million episodes, and the start of training on files of a million rows."""

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from skerry.storage.episode_store import Store
from skerry.storage.event_log import EventLog
from skerry.storage.events import CarryOver, GroupSettled, GroupStarted, RunStarted, StepTrained
from skerry.storage.reports import StepReport, StepSeconds

STEPS, GROUPS, SIZE, ROWS = 10_000, 13, 8, 1_000_000
LINE_BYTES = 9000  # of a stored group
SKERRY = [sys.executable, "-m", "skerry"]
READ_TASKS = "import sys, skerry.run.inputs as i, skerry.config.loading as c; i.Inputs(c.load(sys.argv[1]), True)"


def write_run(folder: Path) -> None:
    """The event log, and a store whose lines the audit checks. They hold no episodes, which it does not parse."""
    rng = random.Random(0)
    sums = {"tokens": 9000.0, "entropy": 4000.1, "pg_clipfrac": 0.0, "train_rollout_logprob_abs_diff": 200.5}
    report = StepReport(
        lr=1e-6, losses=[0.1], grad_norms=[1.0], skipped_updates=0, token_sums=sums, packed_tokens=9, unpacked_tokens=12
    )
    seconds = StepSeconds(step=2, wait=1, train=1)
    filling = b"0" * LINE_BYTES
    with EventLog(folder) as log, Store(folder, "train") as store:
        log.write(RunStarted(format=2, step=0, steps=STEPS, success_threshold=1.0, fixed={"model": "a model"}))
        for step in range(STEPS):
            tasks = range(step * GROUPS, (step + 1) * GROUPS)
            for task in tasks:
                log.write(GroupStarted(group=f"{task}.0", task=task, size=SIZE, version=step))
            for task in tasks:
                rewards = [float(rng.random() < 0.2 + 0.6 * step / STEPS) for _ in range(SIZE)]
                settled = GroupSettled(
                    group=f"{task}.0",
                    reward=rewards,
                    success=rewards,
                    parts={"math": rewards},
                    drop_reason=[None] * SIZE,
                    tokens=[rng.randint(20, 192) for _ in rewards],
                    turns=[1] * SIZE,
                    spoiled=[False] * SIZE,
                    samples=[1] * SIZE,
                    truncated=[False] * SIZE,
                    logprob=[-90 * rng.random() for _ in rewards],
                    oldest_version=step,
                    stored=store.append(b'{"format":2,"id":"%d.0","episodes":"%s"}' % (task, filling)),
                )
                log.write(settled)
            log.write(CarryOver(step + 1, "colocated-serial", 0, 0, 0, 0, 0))
            log.write(StepTrained(step + 1, [f"{task}.0" for task in tasks], report, seconds))


def timed(command: list[str]) -> str:
    started = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    return f"{time.monotonic() - started:.1f} | {usage.ru_maxrss / 1e3:.0f}" if not status else sys.exit("It failed.")


def dashboard_seconds(folder: Path) -> float:
    """From the command to the page's data."""
    started = time.monotonic()
    with subprocess.Popen([*SKERRY, "dashboard", str(folder), "--port=0"], stderr=subprocess.PIPE, text=True) as server:
        urllib.request.urlopen(f"{server.stderr.readline().split()[0]}/api/runs").read()
        server.kill()
    return time.monotonic() - started


def write_tasks(folder: str) -> None:
    question = "A ferry takes {} people on each of its trips, and makes 7 trips a day. " * 3 + "How many in a week?"
    rows = [{"prompt": question.format(index, index, index), "answer": str(49 * index)} for index in range(ROWS)]
    for size, kept in {"small": rows[:100], "large": rows}.items():
        Path(folder, f"{size}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in kept))
        Path(folder, f"{size}.json").write_text(json.dumps(kept))
        with Path(folder, f"{size}.csv").open("w") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in kept)])
        chats = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in kept]
        parquet.write_table(pa.Table.from_pylist(chats), Path(folder, f"{size}.parquet"))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_run(folder)
        print(f"{STEPS:,} steps, {STEPS * GROUPS * SIZE:,} episodes\n\n| Command | Seconds | Peak MB |\n|---|---|---|")
        for command in ("metrics", "audit"):
            print(f"| `skerry {command}` | {timed([*SKERRY, command, name])} |", flush=True)
        print(f"| `skerry dashboard` | {dashboard_seconds(folder):.1f} | |")
        # In a process of its own, or its memory would count towards the peak of those that are started from this one.
        subprocess.run([sys.executable, __file__, name], check=True)
        print("\n| Tasks | File MB | Seconds to read and check | Peak MB |\n|---|---|---|---|")
        for path in sorted([*folder.glob("small.*"), *folder.glob("large.*")], key=lambda path: path.suffix):
            (folder / "config.toml").write_text(f'model = "m"\ndata.train = "{path.name}"\nagent.reward = "exact"')
            cost = timed([sys.executable, "-c", READ_TASKS, str(folder / "config.toml")])
            print(f"| {path.name} | {path.stat().st_size / 1e6:.0f} | {cost} |", flush=True)


if __name__ == "__main__":
    write_tasks(sys.argv[1]) if sys.argv[1:] else main()
