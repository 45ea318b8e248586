"""The scheduler with a scripted engine. Times are those of the jumping clock."""

import asyncio
import dataclasses
import math

import pytest
from scripted import Bench, ScriptedEngine, answer, now, pass_time, run

import skerry
from skerry.errors import RunError


def taking(seconds, default=1):
    """An agent that first works for `seconds[position]`."""

    async def agent(task, session):
        await pass_time(seconds.get(task.position, default))
        await answer(task, session)

    return agent


def train(bench, steps, seconds=0):
    """The positions of each step's tasks."""

    async def main():
        async with bench:
            return [[group.task.position for group in await bench.step(seconds)] for _ in range(steps)]

    return run(main())


def drops(folder, unit):
    report = skerry.audit(folder)
    assert report["balanced"], report["problems"]
    return report[unit]["dropped"]


def test_a_deadline_frees_the_slot_of_an_agent_that_never_returns(tmp_path):
    async def agent(task, session):
        if task.position == 0:
            await asyncio.Event().wait()
        await answer(task, session)

    assert train(Bench(tmp_path, agent, timeout=30, max_concurrent_episodes=2), 1) == [[1, 2]]
    assert drops(tmp_path, "episodes") == {"timeout": 2}
    assert drops(tmp_path, "groups") == {"incomplete_group": 1}


def test_an_episodes_clock_stops_while_it_queues_or_waits_for_the_engine(tmp_path):
    bench = Bench(tmp_path, taking({}, 9), engine=ScriptedEngine(lambda _: 100), timeout=10, max_concurrent_episodes=1)
    assert train(bench, 1) == [[0, 1]]
    assert drops(tmp_path, "episodes") == {}


def test_an_episodes_own_time_adds_up_across_turns(tmp_path):
    async def agent(task, session):
        for _ in range(3 if task.position == 0 else 2):
            await pass_time(4)
            await answer(task, session)

    assert train(Bench(tmp_path, agent, timeout=10, section={"on_timeout": "drop"}), 1) == [[1, 2]]
    assert drops(tmp_path, "episodes") == {"timeout": 2}


@pytest.mark.parametrize("error", [KeyError("no such tool"), asyncio.CancelledError("no such tool"), SystemExit(3)])
def test_an_agent_that_always_raises_stops_the_run_with_its_traceback(tmp_path, error):
    async def broken_agent(task, session):
        raise error

    with pytest.raises(RunError, match=rf"(?s)8 of the last 8 episodes failed.*broken_agent.*{type(error).__name__}"):
        train(Bench(tmp_path, broken_agent), 1)
    assert skerry.audit(tmp_path)["groups"]["started"] <= 6


def test_a_dead_engine_stops_the_run_at_once(tmp_path):
    def seconds(request):
        if request.context == [1]:
            raise RunError("The engine failed.")
        return 1000

    async def main():
        async with Bench(tmp_path, engine=ScriptedEngine(seconds)) as bench:
            with pytest.raises(RunError, match="The engine failed"):
                await bench.step()
            return now()

    assert run(main()) == 0


def test_groups_that_are_ready_stay_queued_and_go_oldest_first(tmp_path):
    async def main():
        async with Bench(
            tmp_path, taking({position: 10 - position for position in range(10)}), max_staleness=4
        ) as bench:
            first = await bench.step(seconds=60)
            queued = len(bench.ledger.settled)
            return [[group.task.position for group in batch] for batch in (first, await bench.step())], queued

    assert run(main()) == ([[8, 9], [0, 1]], 8)
    assert skerry.audit(tmp_path)["groups"] == {"started": 12, "trained": 4, "pending": 8, "dropped": {}}


def test_stale_groups_are_reported_for_their_own_step_alone(tmp_path):
    slow = dict.fromkeys(range(11, 20), 100) | dict.fromkeys(range(30, 40), 500)

    async def main():
        async with Bench(tmp_path, taking(slow), groups_per_step=10, max_staleness=1) as bench:
            return [bench.scheduler.stale_drops for _ in range(5) if await bench.step()]

    assert run(main()) == [0, 9, 0, 10, 0]
    assert [row.get("rollout/dropped/stale", 0) for row in skerry.metrics(tmp_path)] == [0, 9, 0, 10, 0]
    assert drops(tmp_path, "episodes") == {"stale": 38}


def test_a_task_that_is_always_slow_goes_stale_once_and_is_then_waited_for(tmp_path):
    batches = train(Bench(tmp_path, taking({0: 500}), max_staleness=2), 8, seconds=1)
    assert sum(batch.count(0) for batch in batches) == 1
    assert drops(tmp_path, "groups") == {"stale": 1}
    assert max(row["rollout/staleness/max"] for row in skerry.metrics(tmp_path)) <= 2


def test_a_group_that_is_only_a_little_late_is_waited_for(tmp_path):
    train(Bench(tmp_path, taking({2: 4}), max_staleness=1), 4)
    assert drops(tmp_path, "groups") == {}


@pytest.mark.parametrize("trainer_seconds", [0, 1000], ids=["idle", "busy"])
def test_a_group_settles_as_its_last_episode_ends_whatever_the_trainer_does(tmp_path, trainer_seconds):
    async def main():
        async with Bench(tmp_path, taking({2: 7, 3: 9}), max_staleness=1) as bench:
            times, settle = {}, bench.ledger.settle
            bench.ledger.settle = lambda group: (settle(group), times.update({group.id: now()}))
            await bench.step(trainer_seconds)
            await pass_time(20)
            return times

    assert run(main()) == {"0.0": 1, "1.0": 1, "2.0": 7, "3.0": 9}


def test_a_slot_frees_when_an_episode_ends_and_not_when_its_group_does(tmp_path):
    durations, engine = iter([100, 1, 1, 1, 1, 1, 1, 1]), ScriptedEngine(lambda _: 0.5)

    async def agent(task, session):
        await pass_time(next(durations) - 1)
        await answer(task, session)

    async def main():
        async with Bench(tmp_path, agent, engine=engine, groups_per_step=4, max_concurrent_episodes=2) as bench:
            await bench.step()
            return now()

    assert run(main()) == 100
    assert engine.most_running <= 2


def test_overlap_hides_the_trainers_time_and_a_synchronous_run_starts_nothing_early(tmp_path):
    async def seconds(max_staleness):
        folder = tmp_path / str(max_staleness)
        async with Bench(folder, taking({}, 10), max_staleness=max_staleness, plan={"steps": 6}) as bench:
            while await bench.step(seconds=10):
                assert max_staleness or not bench.ledger.open
        assert skerry.audit(folder)["groups"] == {"started": 12, "trained": 12, "pending": 0, "dropped": {}}
        return now()

    assert (run(seconds(0)), run(seconds(1))) == (120, 70)


def test_a_turn_that_spans_an_update_reaches_the_agent_whole(tmp_path):
    replies, engine = [], ScriptedEngine(lambda request: 1 if request.context[0] > 0 else 0)

    async def agent(task, session):
        replies.append(await answer(task, session))

    async def main():
        async with Bench(tmp_path, agent, engine=engine, groups_per_step=1, max_staleness=1, max_new_tokens=8) as bench:
            await bench.step(seconds=5.5)
            return await bench.step()

    (group,) = run(main())
    assert [episode.turns[0].versions for episode in group.episodes] == [[0] * 5 + [1] * 3] * 2
    assert {len(reply.split()) for reply in replies} == {8}
    assert skerry.metrics(tmp_path)[1]["rollout/staleness/max"] == 1


def test_dynamic_sampling_on_data_that_is_too_hard_stops_and_says_why(tmp_path):
    async def never():
        return 0

    with pytest.raises(RunError, match=r"max_tries.*6 as dynamic_filter.*too hard or too easy"):
        train(Bench(tmp_path, reward=never, dynamic_sampling=True, max_tries=3), 1)
    assert skerry.audit(tmp_path)["groups"]["started"] <= 8


def test_dynamic_sampling_draws_more_and_the_reward_covers_what_it_filtered(tmp_path):
    async def judge(prompts, completions):
        return [0, int(prompts[0]) % 2]

    assert train(Bench(tmp_path, reward=judge, dynamic_sampling=True), 1) == [[1, 3]]
    (row,) = skerry.metrics(tmp_path)
    assert (row["rollout/episode_raw_reward"], row["rollout/zero_std_ratio"]) == (0.25, 0.5)
    assert (row["rollout/dropped/dynamic_filter"], row["rollout/num_episodes"]) == (2, 4)


@pytest.mark.parametrize(
    ("bad", "reason"), [(None, "unscored"), (math.nan, "reward_error"), (math.inf, "reward_error")]
)
def test_a_failed_episode_leaves_its_siblings_in_the_batch(tmp_path, bad, reason):
    async def judge(completions):
        return [1, 1, bad, 1]

    assert train(Bench(tmp_path, reward=judge, group_size=4), 1) == [[0, 1]]
    (row,) = skerry.metrics(tmp_path)
    assert (row["rollout/episode_raw_reward"], row["rollout/num_episodes"], row[f"rollout/dropped/{reason}"]) == (
        1,
        6,
        2,
    )
    assert skerry.audit(tmp_path)["episodes"] == {"started": 8, "trained": 6, "pending": 0, "dropped": {reason: 2}}


def test_a_reward_that_mostly_raises_stops_the_run_with_its_traceback(tmp_path):
    async def fragile(completion):
        return 1 / (int(completion.split()[0]) % 3 == 0)

    with pytest.raises(RunError, match=r"(?s)episodes failed.*in fragile.*ZeroDivisionError"):
        train(Bench(tmp_path, reward=fragile, group_size=8), 50)


def test_min_group_size_can_ask_for_complete_groups_and_the_batch_is_refilled(tmp_path):
    async def judge(prompts, completions):
        return [0, 1, None if prompts[0] == "0" else 1]

    assert train(Bench(tmp_path, reward=judge, group_size=3, min_group_size=3), 1) == [[1, 2]]
    assert drops(tmp_path, "episodes") == {"incomplete_group": 2, "unscored": 1}


@pytest.mark.parametrize(
    ("reason", "damage"),
    [
        ("empty_tokens", {"context": []}),
        ("no_action_tokens", {"ids": [], "logprobs": [], "versions": []}),
        ("logprob_misalign", {"logprobs": [-1.0]}),
        ("logprob_misalign", {"logprobs": [-1.0, math.nan]}),
    ],
)
def test_a_turn_that_cannot_be_trained_is_dropped_by_name(tmp_path, reason, damage):
    class Faulty(ScriptedEngine):
        async def generate(self, request):
            turn = await super().generate(request)
            return dataclasses.replace(turn, **damage) if request.context == [0] else turn

    assert train(Bench(tmp_path, engine=Faulty()), 1) == [[1, 2]]
    assert drops(tmp_path, "episodes") == {reason: 2}


def test_the_last_batch_of_the_last_epoch_may_be_short(tmp_path):
    assert train(Bench(tmp_path, max_staleness=1, plan={"positions": 5}), 4) == [[0, 1], [2, 3], [4], []]


def test_an_agent_that_ignores_its_cancellation_cannot_hold_the_run(tmp_path):
    async def agent(task, session):
        if task.position == 3:
            try:
                await pass_time(100)
            except asyncio.CancelledError:
                await pass_time(100)
        await answer(task, session)

    async def main():
        async with Bench(tmp_path, agent, max_staleness=1) as bench:
            await bench.step()
        return now()

    assert run(main()) <= 5
