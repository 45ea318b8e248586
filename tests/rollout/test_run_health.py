"""A healthy run goes on whatever the order in which its groups end, and a sick one stops soon."""

import asyncio

import pytest
from scripted import Bench, answer, now, pass_time, run

import skerry
from skerry.errors import RunError


def train(bench, steps, seconds=0):
    """How many steps were trained."""

    async def main():
        async with bench:
            return sum([bool(await bench.step(seconds)) for _ in range(steps)])

    return run(main())


def failing_at_once(fails):
    async def agent(task, session):
        if fails(task.position):
            raise KeyError("no sandbox")
        await pass_time(0.3)
        await answer(task, session)

    return agent


@pytest.mark.parametrize(("failing", "among"), [(1, 8), (3, 7)])
def test_failures_that_end_first_do_not_stop_a_healthy_run(tmp_path, failing, among):
    agent = failing_at_once(lambda position: position % among < failing)
    assert train(Bench(tmp_path, agent, groups_per_step=4, max_staleness=7), 30) == 30


@pytest.mark.parametrize("useful_seconds", [0.3, 30], ids=["as quick as the rest", "slower"])
def test_dynamic_sampling_may_filter_many_groups_to_fill_many_batches(tmp_path, useful_seconds):
    async def agent(task, session):
        await pass_time(0.3 if task.position % 8 else useful_seconds)
        await answer(task, session)

    async def judge(prompts, completions):
        return [0, int(prompts[0]) % 8 == 0]

    bench = Bench(tmp_path, agent, judge, groups_per_step=4, max_staleness=7, dynamic_sampling=True)
    assert train(bench, 10, seconds=3) == 10


def test_batches_that_wait_are_trained_before_a_run_stops_for_want_of_more(tmp_path):
    async def agent(task, session):
        await pass_time(1)
        await answer(task, session)

    async def judge(prompts, completions):
        return [0, int(prompts[0]) < 6]

    bench = Bench(tmp_path, agent, judge, max_staleness=3, dynamic_sampling=True, max_tries=2)
    with pytest.raises(RunError, match="No batch could be filled"):
        train(bench, 10, seconds=20)
    assert bench.ledger.step == 3


def test_an_asynchronous_run_in_which_everything_fails_stops_at_once(tmp_path):
    with pytest.raises(RunError, match=r"(?s)8 of the last 8 episodes failed.*no sandbox"):
        train(Bench(tmp_path, failing_at_once(lambda _: True), groups_per_step=4, max_staleness=7), 1)
    assert skerry.audit(tmp_path)["groups"]["started"] < 40


def test_one_group_that_hangs_does_not_keep_a_sick_run_going(tmp_path):
    async def agent(task, session):
        if task.position == 0:
            await asyncio.Event().wait()
        await pass_time(0.1)
        raise KeyError("no sandbox")

    async def main():
        async with Bench(tmp_path, agent, max_staleness=1) as bench:
            with pytest.raises(RunError, match="no sandbox"):
                await bench.step()
            return now()

    assert run(main()) < 10


def test_a_run_with_no_task_to_draw_says_so(tmp_path):
    with pytest.raises(RunError, match="Nothing was trained: no task"):
        train(Bench(tmp_path, plan={"positions": 0}), 1)
