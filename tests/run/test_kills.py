"""Real `kill -9`s. `make test-kills` makes 50 of them."""

import asyncio
import os
import random
import signal
import sys
import threading
from pathlib import Path

import pytest
from whole_runs import FORKS, changed, column, low_share, train, trained_answers, weights

import skerry
from skerry.storage import event_log


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def doomed(settings, events_to_live, then_seconds):
    """Counting events spreads the kills over the run on any machine. The timer moves them off the event."""
    write, count = event_log.EventLog.write, iter(range(events_to_live, -(10**9), -1))

    def counted(self, *args, **fields):
        write(self, *args, **fields)
        if next(count) == 0:
            threading.Timer(then_seconds, kill_self).start()

    event_log.EventLog.write = counted
    train(settings)


def was_killed(target, *args):
    process = FORKS.Process(target=target, args=args)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


@pytest.mark.parametrize("max_staleness", [0, 2], ids=["sync, on the compiled loops", "async"])
def test_kills_at_random_moments_lose_no_task_and_train_none_twice(
    project, wide_model, request, tmp_path, capsys, max_staleness
):
    del project["steps"]
    if not max_staleness:
        project["model"] = wide_model
    project = changed(project, epochs=3, checkpoint={"every": 2}, rollout={"max_staleness": max_staleness})
    project = changed(project, data={"eval": project["data"]["train"]}, eval={"every": 3, "max_tasks": 2})
    unbroken, rng = train(project), random.Random(max_staleness)
    kills, runs = 0, 0
    while kills < (wanted := request.config.getoption("kills") // 2):
        runs += 1
        settings = changed(project, output=str(tmp_path / f"killed-{runs}"))
        while was_killed(doomed, settings, rng.randint(0, 45) if kills < wanted else -1, rng.uniform(0, 0.05)):
            kills += 1
            assert skerry.audit(settings["output"])["balanced"]
        run = settings["output"]
        report = skerry.audit(run)
        assert (report["balanced"], report["groups"]["trained"], report["groups"]["pending"]) == (True, 24, 0)
        assert sorted(trained_answers(run)) == sorted([*range(8)] * 3)
        assert column(run, "step") == list(range(13))
        if not max_staleness:
            assert ("compiled CPU loops" in Path(run, "run.log").read_text()) == (sys.platform == "linux")
            assert weights(run) == weights(unbroken)
            assert column(run, "eval/test") == column(unbroken, "eval/test")
    with capsys.disabled():
        print(f" {kills} kills in {runs} runs ", end="")


async def first_is_slow(completions, answer, trainer_state, armed):
    if Path(armed).exists():
        if trainer_state.global_step == 1:
            Path(armed).unlink()
            kill_self()
        if answer[0] == 0:
            await asyncio.Event().wait()
    return [await low_share(completion) for completion in completions]


def test_a_slow_task_that_is_in_flight_at_a_kill_is_trained_once(project, tmp_path):
    del project["steps"]
    (tmp_path / "armed").touch()
    agent = {"reward": first_is_slow, "args": {"armed": str(tmp_path / "armed")}}
    project = changed(
        project, debug=True, agent=agent, data={"shuffle": False}, rollout={"max_staleness": 1}, checkpoint={"every": 1}
    )
    assert was_killed(train, project)
    assert trained_answers(project["output"]) == [1, 2]
    run = train(project)
    assert sorted(trained_answers(run)) == list(range(8))
    assert skerry.audit(run)["groups"]["dropped"]["interrupted"] >= 1
