"""Two islands on the demo task: what they learn beside single runs, and what a slow link costs them."""

import argparse
import contextlib
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors import safe_open
from slow_link import SlowLink

import skerry
from skerry.engines.remote.launch import free_port

CONFIG = Path(__file__).parents[1] / "examples/addition/config.toml"
THREADS = str(max(1, (os.cpu_count() or 2) // 2))
VARIABLES = os.environ | {"SKERRY_TOKEN": secrets.token_hex(), "OMP_NUM_THREADS": THREADS}
NO_CHECKPOINTS = ["--checkpoint.every=0", "--checkpoint.keep_best=false"]


def start(command: str, output: Path, *flags: str) -> subprocess.Popen[bytes]:
    arguments = [sys.executable, "-m", "skerry", command, str(CONFIG), f"--output={output}", *NO_CHECKPOINTS, *flags]
    with output.with_suffix(".log").open("w") as log:
        return subprocess.Popen(arguments, env=VARIABLES, stderr=log)


def finish(folder: Path, *processes: subprocess.Popen[bytes]) -> None:
    if any([process.wait() for process in processes]):
        sys.exit("".join(log.read_text()[-2000:] for log in folder.glob("*.log")))


def run_pool(folder: Path, flags: list[str], own_flags: list[list[str]], rate: float, delay: float) -> float:
    """Returns how many times fewer bytes crossed the links than fp32 weights would have needed."""
    port = free_port()
    with contextlib.ExitStack() as stack:
        links = [stack.enter_context(contextlib.closing(SlowLink(port, rate, delay))) for _ in own_flags]
        processes = [start("syncer", folder / "syncer", f"--islands.listen=127.0.0.1:{port}", *flags)]
        for name, link, own in zip("ab", links, own_flags, strict=True):
            processes.append(
                start("train", folder / name, f"--islands.syncer={link.url}", f"--islands.name={name}", *flags, *own)
            )
        for process in processes:
            stack.callback(process.kill)
        finish(folder, *processes)
    if not skerry.audit(*(folder / name for name in ("syncer", "a", "b")))["balanced"]:
        sys.exit("The audit does not balance.")
    with safe_open(folder / "syncer/model/model.safetensors", "np") as file:
        fp32 = sum(file.get_tensor(name).nbytes for name in file.keys())  # noqa: SIM118
    transfers = sum(row["islands/pushes"] + len(links) for row in skerry.metrics(folder / "syncer"))
    return transfers * fp32 / sum(link.bytes for link in links)


def score(run: Path) -> float:
    return skerry.metrics(run)[-1]["eval/test"]


def learning(options: argparse.Namespace) -> None:
    groups = options.groups
    print(
        "| Seed | Steps | Two islands | One run with their groups | One island alone | Times fewer bytes |\n"
        + "|---" * 6
        + "|"
    )
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as name:
            folder, flags = Path(name), [f"--seed={seed}", f"--rollout.groups_per_step={groups}"]
            # Both end with the same weights, so one of them is enough to score those.
            saving = run_pool(
                folder, [*flags, f"--islands.rounds={options.rounds}"], [[], ["--eval.max_tasks=1"]], 1e12, 0
            )
            steps = round(skerry.audit(folder / "syncer")["tasks"]["merged"] / (2 * groups))
            flags.append(f"--steps={steps}")
            both = start("train", folder / "both", *flags, f"--rollout.groups_per_step={2 * groups}")
            finish(folder, both, start("train", folder / "alone", *flags))
            scores = " | ".join(f"{score(folder / name):.3f}" for name in ("a", "both", "alone"))
        print(f"| {seed} | {steps} | {scores} | {saving:.2f} |", flush=True)


def link(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sizes = [[f"--rollout.groups_per_step={times * options.groups}", "--eval.max_tasks=1"] for times in (1, 2)]
        saving = run_pool(
            folder, [f"--islands.rounds={options.rounds}"], sizes, options.megabits * 1e6 / 8, options.delay
        )
        print(f"{saving:.2f} times fewer bytes than fp32\n")
        print("| Island | Steps | Seconds a step | Waiting | Encoding and applying |\n" + "|---" * 5 + "|")
        for name in "ab":
            rows = [row for row in skerry.metrics(folder / name) if "perf/step_time" in row]
            step, wait, codec = (
                statistics.fmean(row[f"perf/{k}_time"] for row in rows)
                for k in ("step", "islands_wait", "islands_codec")
            )
            print(f"| {name} | {len(rows)} | {step:.1f} | {wait / step:.1%} | {codec / step:.1%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["learning", "link"])
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--groups", type=int, help="a step, on an island")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--megabits", type=float, default=100, help="each link's rate, each way")
    parser.add_argument("--delay", type=float, default=0.1, help="seconds, each way")
    options = parser.parse_args()
    options.rounds = options.rounds or {"learning": 12, "link": 4}[options.what]
    options.groups = options.groups or {"learning": 2, "link": 4}[options.what]
    {"learning": learning, "link": link}[options.what](options)
