"""Episodes that the model leaves with no score are trained as failures."""

import asyncio
import collections
import itertools

import aiohttp
import pytest
from puppet import Puppet, user
from reference import build_batch
from scripted import Bench, answer, pass_time, run
from templates import HERMES

import skerry
from skerry.algorithms.penalties import penalise_length
from skerry.config import AlgorithmConfig, RolloutConfig
from skerry.errors import RunError
from skerry.records import Episode, Feedback, Group, LastReply, Task, Turn

LONG = [user("x" * 500)]


def acting(*roles):
    """An agent whose episodes of a group act as `roles` say: score a number, overflow, hang or give no score."""
    counts = collections.defaultdict(itertools.count)

    async def agent(task, session):
        role = roles[next(counts[task.position]) % len(roles)]
        await answer(task, session)
        session.episode.reply = LastReply(str(role))
        if role == "overflow":
            await session.chat([user("1 " * 200)])
        if role == "hang":
            await asyncio.Event().wait()

    return agent


async def as_written(completion):
    """The reward that the completion names. It never ends on "loop"."""
    if completion == "loop":
        await asyncio.Event().wait()
    return None if completion in ("overflow", "none") else float(completion)


def first_group(folder, *roles, reward=as_written, **settings):
    async def main():
        async with Bench(folder, acting(*roles), reward, group_size=len(roles), **settings) as bench:
            return (await bench.step())[0]

    return run(main())


def train_to_the_end(bench):
    async def main():
        async with bench:
            while await bench.step():
                pass

    run(main())


def rewards(group):
    return [episode.reward for episode in group.episodes]


@pytest.mark.parametrize("spoiler", ["overflow", "hang", "loop"])
@pytest.mark.parametrize(("scores", "lowest"), [((1, 0.5), 0), ((1, -2), -2)])
def test_a_spoiled_episode_gets_its_groups_lowest_reward_or_zero(tmp_path, spoiler, scores, lowest):
    group = first_group(tmp_path, *scores, spoiler)
    assert rewards(group) == [*scores, lowest]
    assert [episode.spoiled for episode in group.episodes] == [False, False, True]
    (row,) = skerry.metrics(tmp_path)
    assert (row["rollout/num_episodes"], row["passrate/pass@1"]) == (6, pytest.approx(1 / 3))


def test_settings_name_other_rewards_for_limits_and_for_timeouts(tmp_path):
    group = first_group(tmp_path, 1, "overflow", "hang", "loop", section={"on_limit": -3, "on_timeout": -5})
    assert rewards(group) == [1, -3, -5, -5]
    assert not any(episode.spoiled for episode in group.episodes)


def test_on_timeout_covers_a_reward_that_never_ends(tmp_path):
    assert rewards(first_group(tmp_path, 1, -1, "loop", section={"on_timeout": 0})) == [1, -1, 0]


def test_timeouts_can_be_dropped_and_a_whole_reply_with_no_score_is(tmp_path):
    group = first_group(tmp_path, 1, 0, "hang", "loop", "none", section={"on_timeout": "drop"})
    assert [episode.drop_reason for episode in group.episodes] == [None, None, "timeout", "timeout", "unscored"]


@pytest.mark.parametrize("threshold", [1, 0, -10])
@pytest.mark.parametrize("section", [{}, {"on_limit": 2, "on_timeout": 2}, {"success": "as_written"}])
def test_a_failure_never_passes_for_a_success(tmp_path, threshold, section):
    group = first_group(tmp_path, 1, "overflow", "loop", section=section | {"success_threshold": threshold})
    assert [episode.success >= threshold for episode in group.episodes] == [True, False, False]


def test_an_episode_that_lost_the_part_that_judges_its_success_has_failed(tmp_path):
    async def judge(completion):
        return None if completion == "overflow" else {"reward": 1, "solved": 1}

    async def style():
        return 0.25

    group = first_group(tmp_path, 1, "overflow", reward=[judge, style], section={"success": "solved"})
    assert [(episode.reward, episode.success) for episode in group.episodes] == [(1.25, 1), (0.25, 0)]


def test_dynamic_sampling_takes_a_spoiled_episode_for_one_more_failure(tmp_path):
    assert rewards(first_group(tmp_path / "mixed", 1, "overflow", dynamic_sampling=True)) == [1, 0]
    with pytest.raises(RunError, match="as dynamic_filter"):
        first_group(tmp_path / "hard", 0, "overflow", dynamic_sampling=True, max_tries=2)


@pytest.mark.parametrize("on_timeout", ["lowest", "drop"])
def test_a_group_reward_that_one_completion_hangs_still_compares_the_others(tmp_path, on_timeout):
    async def rank(completions):
        scores = [await as_written(completion) for completion in completions]
        return [sorted(scores).index(score) + 1 for score in scores]

    group = first_group(tmp_path, 7, "loop", 9, 8, reward=rank, section={"on_timeout": on_timeout})
    assert rewards(group) == [1, 0 if on_timeout == "lowest" else None, 3, 2]


def test_a_group_reward_that_is_only_slow_in_sum_penalises_nobody(tmp_path):
    async def slow(completions):
        await pass_time(400 * len(completions))
        return list(map(float, completions))

    assert rewards(first_group(tmp_path, 1, 2, reward=slow)) == [1, 2]


def test_distillation_with_no_rewards_trains_spoiled_episodes_and_gives_them_no_reward(tmp_path):
    group = first_group(tmp_path, 1, "overflow", "hang", reward={})
    assert (len(group.usable), rewards(group)) == (3, [None] * 3)


@pytest.mark.parametrize("steps", [1, 100])
@pytest.mark.parametrize(("spoiler", "cause"), [("hang", "An episode"), ("loop", 'The reward "as_written"')])
def test_a_run_in_which_everything_times_out_stops_with_the_cause(tmp_path, spoiler, cause, steps):
    bench = Bench(tmp_path, acting(spoiler), as_written, plan={"steps": steps})
    with pytest.raises(RunError, match=rf"(?s)episodes failed.*{cause}.* agent.timeout"):
        train_to_the_end(bench)
    assert bench.ledger.step <= 2  # four groups


def test_a_run_in_which_most_episodes_time_out_goes_on_to_teach_the_model_not_to(tmp_path):
    train_to_the_end(Bench(tmp_path, acting(1, "loop", "loop"), as_written, group_size=3, plan={"steps": 12}))
    assert skerry.audit(tmp_path)["episodes"] == {"started": 72, "trained": 72, "pending": 0, "dropped": {}}


@pytest.mark.parametrize(("spoiler", "cause"), [("overflow", "out of context"), ("loop", "agent.timeout")])
def test_a_run_that_never_has_a_score_stops_after_max_tries_batches(tmp_path, spoiler, cause):
    bench = Bench(tmp_path, acting(spoiler), as_written, section={"on_timeout": -1}, max_tries=5, plan={"steps": 99})
    with pytest.raises(RunError, match=f"last 10 groups had a score.*{cause}"):
        train_to_the_end(bench)


def test_a_waiting_groups_failures_are_the_same_after_a_resume(tmp_path):
    async def main():
        bench = Bench(tmp_path, acting(-1, "overflow", "loop"), as_written, group_size=3, max_staleness=1)
        async with bench:
            await bench.step(seconds=1000)
            waiting, snapshot = list(bench.ledger.open.values()), bench.ledger.snapshot()
        bench.open(snapshot)
        resumed = await bench.step()
        await bench.__aexit__()
        return waiting, resumed

    waiting, resumed = run(main())
    assert [group.episodes for group in resumed] == [group.episodes for group in waiting]
    assert [episode.failure for episode in resumed[0].episodes] == [None, "limit", "timeout"]


def test_a_run_trains_overflows_as_failures_and_its_evaluation_does_not_flatter(project):
    async def solve(session, seed):
        await session.chat([{"role": "user", "content": "Hi"}])
        if seed % 2:
            await session.chat([{"role": "user", "content": "x" * 500}])
        return -3

    settings = {"data": {}, "agent": {"run": solve}, "steps": 1, "eval": {"max_tasks": 8}, "debug": True}
    folder = skerry.train(project | settings | {"rollout": project["rollout"] | {"max_context_tokens": 100}})
    assert skerry.audit(folder)["episodes"]["dropped"] == {}
    assert [row["eval/test"] for row in skerry.metrics(folder)] == [-3, -3]


async def post(session, path, messages):
    """As an SDK does, it raises with the server's message."""
    body = {"input" if path == "/responses" else "messages": messages}
    headers = {"x-api-key": session.api_key}
    async with aiohttp.request("POST", session.base_url + path, json=body, headers=headers) as response:
        if not response.ok:
            raise ValueError(await response.text())


@pytest.mark.parametrize("goes_on", [False, True], ids=["last request", "one of several"])
@pytest.mark.parametrize("road", ["chat", "/chat/completions", "/responses", "/messages", "too many bytes"])
def test_an_overflow_that_escapes_an_agent_is_trained_as_a_failure(road, goes_on):
    async def solve(session):
        await session.chat([user("Hi")])
        try:
            if road == "too many bytes":
                await post(session, "/responses", LONG * 10)
            await (session.chat(LONG) if road == "chat" else post(session, road, LONG))
        finally:
            if goes_on:
                await session.chat([user("Hi")])

    episode = Puppet(["a"]).episode(run=solve, debug=True, limits={"context": 200}, gateway={"max_body_bytes": 5000})
    assert (episode.reward, episode.truncated) == (0, True)


def test_an_agent_that_gets_over_an_overflow_and_then_has_a_bug_is_dropped():
    async def solve(session):
        with pytest.raises(skerry.ContextOverflow):
            await session.chat(LONG)
        await session.chat([user("Hi")])
        raise KeyError

    assert Puppet(["a"]).play(run=solve, debug=True, limits={"context": 200})[0].drop_reason == "agent_error"


@pytest.mark.parametrize("contract", ["tools", "env", "run"])
@pytest.mark.parametrize(
    "limit",
    [
        {"max_turns": 2},
        *({"limits": {name: 400}} for name in ("context", "episode_tokens")),
        {"limits": {"max_new_tokens": 1}},
    ],
    ids=["turns", "context", "episode's tokens", "turn's tokens"],
)
def test_each_limit_spoils_an_unscored_episode_in_each_contract(contract, limit):
    async def look():
        return "Nothing."

    class Maze:
        async def reset(self):
            return "Go."

        async def step(self, action):
            return Feedback("A wall.", None, done=len(action) == 1)

    async def solve(session):
        messages = [user("Go.")]
        while len(reply := await session.chat(messages)) > 1:
            messages += [{"role": "assistant", "content": reply}, user("On.")]

    async def no_opinion():
        return None

    agent = {contract: {"tools": [look], "env": Maze, "run": solve}[contract]}
    episode = Puppet([HERMES % ("look", "{}")]).episode(**agent, **limit, reward=no_opinion, debug=True)
    assert (episode.reward, episode.success) == (0, 0)


def sampled(tokens, context=1, **fields):
    return Episode([Turn([0] * context, [1] * tokens, [-1.0] * tokens, [0] * tokens, "stop")], **fields)


def as_group(*episodes):
    return Group("0.0", Task(0, {}, ""), 0, 0, list(episodes))


def test_a_length_penalty_does_not_put_a_short_spoiled_episode_ahead():
    group = as_group(sampled(8, reward=1.0), sampled(4, reward=0.0), sampled(1, reward=0.0, spoiled=True))
    penalise_length(group, AlgorithmConfig(length_penalty=0.25), RolloutConfig())
    assert rewards(group) == [-1, -1, -1]


def test_the_overlong_penalty_leads_up_to_the_end_of_the_context_if_that_comes_first():
    group = as_group(*(sampled(tokens, context=90, reward=1.0) for tokens in (6, 8, 10)))
    penalise_length(group, AlgorithmConfig(overlong_tokens=4), RolloutConfig(max_context_tokens=100))
    assert rewards(group) == [1, 0.5, 0]


def test_a_spoiled_group_of_one_is_not_the_best_of_a_batch_of_negative_rewards():
    episodes = [sampled(1, reward=-2.0), sampled(1, reward=-5.0), sampled(1, reward=0.0, spoiled=True)]
    assert build_batch(list(map(as_group, episodes)), estimator="reinforce").signal.tolist() == [-2, -5, -5]
