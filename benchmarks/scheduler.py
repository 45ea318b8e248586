"""Times the rollout side alone: scheduler, sessions, rewards, ledger, event log and metrics, on a scripted engine."""

import asyncio
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))

from scripted import Bench, ScriptedEngine

from skerry.telemetry.metrics import MetricsReader


async def measure(title: str, steps: int, most_delay: float, **rollout: Any) -> None:
    delays = random.Random(0)
    engine = ScriptedEngine(lambda _: delays.uniform(0, most_delay))
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(folder, engine=engine, plan={"steps": steps}, group_size=8, max_new_tokens=1, **rollout)
        bench.listener, megabytes, episodes = MetricsReader().feed, [], 0
        started = time.perf_counter()
        async with bench:
            while groups := await bench.step():
                episodes += sum(len(group.episodes) for group in groups)
                if bench.ledger.step % (steps // 5) == 0:
                    megabytes.append(f"{psutil.Process().memory_info().rss / 1e6:.1f}")
        rate = episodes / (time.perf_counter() - started)
    print(f"{title}: {rate:,.0f} episodes a second, at most {engine.most_running:,} at once")
    print(f"  MB after each fifth of the run: {', '.join(megabytes)}")


asyncio.run(measure("10,000 steps of 4 groups", 10_000, 0, groups_per_step=4, max_staleness=2))
asyncio.run(
    measure("100 steps of 256 groups", 100, 0.05, groups_per_step=256, max_staleness=2, max_concurrent_episodes=4096)
)
