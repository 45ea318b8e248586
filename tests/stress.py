"""Runs the scheduler's tests many times, many at once, so that they compete for the cores."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

RUNS, AT_ONCE = 128, 16
FILES = sorted(map(str, Path(__file__).parent.glob("rollout/test_scheduler*.py")))


def run_once(_):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *FILES]
    return subprocess.run(command, capture_output=True, text=True)


if __name__ == "__main__":
    started = time.monotonic()
    with ThreadPoolExecutor(AT_ONCE) as threads:
        results = list(threads.map(run_once, range(RUNS)))
    failed = [result for result in results if result.returncode]
    print(failed[0].stdout if failed else results[0].stdout.splitlines()[-1])
    print(f"{len(failed)} of {RUNS} runs failed, {AT_ONCE} at once, in {time.monotonic() - started:.0f} s")
    sys.exit(bool(failed))
