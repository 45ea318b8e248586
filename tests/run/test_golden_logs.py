"""What each execution mode does, event by event. `pytest tests/run/test_golden_logs.py --rewrite-logs` renews them.

The loop, scheduler, engine and trainer are the real ones. Their calls take fixed times on a jumping clock, so that
the order of events does not depend on the machine.
"""

import asyncio
import json
from concurrent.futures import Executor, Future
from pathlib import Path

import pytest
import scripted
import tiny
from whole_runs import events, logged, train

from skerry.engines.embedded.scheduler import BatchScheduler
from skerry.training.step import train_step
from skerry.workers.rpc import ThreadClient

GOLDEN = Path(__file__).with_name("golden")
NOT_BEHAVIOUR = {"time", "seconds", "stored", "skerry", "fixed", "vocabulary", "format", "scoring", "settings"}
DECODE_SECONDS = 1
TRAIN_SECONDS = 3.5


class Inline(Executor):
    def submit(self, function, *args, **kwargs):
        future = Future()
        future.set_result(function(*args, **kwargs))
        return future

    def run(self, main, _):
        return scripted.run(main)


class TimedClient(ThreadClient):
    async def _invoke(self, name, *call):
        await scripted.pass_time(DECODE_SECONDS if name == "step" else 0)
        return await super()._invoke(name, *call)


async def on_thread(executor, factory, *args):
    return TimedClient(executor, factory(*args))


async def as_if_in_a_process(_, __, *args):
    client = TimedClient(Inline(), BatchScheduler(*args))
    client.in_process = False
    return client


async def timed_train_step(*args):
    await scripted.pass_time(TRAIN_SECONDS)
    return await train_step(*args)


async def judge(completion_ids, answer):
    """Task 2 is always slow, and one episode of task 1 cannot be scored."""
    await asyncio.sleep(90 if answer[0] == 2 else 0.01 * (1 + answer[0]))
    return [None if answer[0] == index == 1 else ids[0] % 2 for index, ids in enumerate(completion_ids)]


def behaviour(value):
    if isinstance(value, dict):
        return {key: behaviour(item) for key, item in value.items() if key not in NOT_BEHAVIOUR}
    if isinstance(value, list):
        return [behaviour(item) for item in value]
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


@pytest.mark.parametrize("placement", ["colocated", "partitioned"])
@pytest.mark.parametrize(("pace", "max_staleness"), [("serial", 0), ("overlap", 1)])
def test_the_event_log_is_the_golden_one(project, tmp_path, monkeypatch, request, placement, pace, max_staleness):
    monkeypatch.setattr("skerry.api.DeviceThread", Inline)
    monkeypatch.setattr("skerry.workers.rpc.ThreadClient.start", on_thread)
    monkeypatch.setattr("skerry.workers.rpc.ProcessClient.start", as_if_in_a_process)
    monkeypatch.setattr("skerry.run.loop.train_step", timed_train_step)
    # With weights of zero every token is equally likely, so the samples depend on the seeds alone.
    model = tiny.save(tmp_path / "model", edit=lambda model: [weight.zero_() for weight in model.parameters()])
    run = train(
        project,
        model=model,
        steps=4,
        debug=True,
        data={"shuffle": False},
        agent={"reward": judge},
        rollout={"group_size": 3, "max_staleness": max_staleness, "stop_ids": list(range(50))},
        engine={"placement": placement},
    )
    golden = GOLDEN / f"{placement}-{pace}.jsonl"
    if request.config.getoption("rewrite_logs"):
        lines = (json.dumps(behaviour(event), default=lambda near: round(near.expected, 6)) for event in logged(run))
        golden.write_text("".join(line + "\n" for line in lines))
    assert behaviour(logged(run)) == [json.loads(line) for line in golden.read_text().splitlines()]
    carried = events(run, "rl_rollout_carry_over")
    assert carried[0]["execution_mode"] == f"{placement}-{pace}"
    # Nothing is left to run beside the last step, whatever the settings say.
    assert carried[-1]["execution_mode"] == f"{placement}-serial"
    assert sum(event["stale_dropped_groups"] for event in carried) == max_staleness
    assert any(event["older_version_tokens"] for event in carried) == bool(max_staleness)
