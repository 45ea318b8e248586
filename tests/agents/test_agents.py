"""The three contracts, and what users' code can and cannot break. Its functions are local, to be sent by value."""

import asyncio
import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Literal

import filelock
import pytest
from puppet import Puppet, assistant, contents, user
from templates import HERMES

import skerry
from skerry.agents.tool_functions import Tool
from skerry.records import Feedback

QUICK = {"timeout": 3, "cleanup_seconds": 1}


def call(name, arguments="{}"):
    return HERMES % (name, arguments)


def misbehaving():
    def misbehave(how):
        while how == "loop":
            pass
        while how == "deaf":
            try:
                time.sleep(600)
            except BaseException:
                continue
        return {"block": lambda: time.sleep(600), "crash": lambda: os._exit(7), "exit": sys.exit}[how]()

    return misbehave


def test_a_schema_comes_from_type_hints_and_the_docstring():
    def search(query: str, index: str, json: Literal["a", "b"] = "a", limit: int | None = None):
        """Find pages.

        Args:
            query: What to look for,
                in any words.
            limit (int): At most this many.

        Returns:
            Titles.
        """

    function = Tool(search, {"index": "given by agent.args"}).schema["function"]
    properties = function["parameters"]["properties"]
    assert (function["name"], function["description"], function["parameters"]["required"]) == (
        "search",
        "Find pages.",
        ["query"],
    )
    assert properties["query"] == {"type": "string", "description": "What to look for, in any words."}
    assert (list(properties), properties["json"]["enum"]) == (["query", "json", "limit"], ["a", "b"])
    assert properties["limit"]["description"] == "At most this many."


def test_a_tool_that_raises_overruns_or_crashes_gives_an_observation():
    misbehave = misbehaving()

    def tool(how: str):
        return misbehave(how) if how != "well" else {"ok": True}

    puppet = Puppet([*(call("tool", f'{{"how": "{how}"}}') for how in ("nohow", "loop", "crash", "well")), "0"])
    episode = puppet.episode(tools=[tool], reward="exact", tool_timeout=1)
    assert contents(episode, "tool") == [
        "Error: KeyError: 'nohow'",
        "Error: the tool took longer than 1 seconds.",
        "Error: its process exited with code 7.",
        '{"ok": true}',
    ]
    assert episode.reward == 1


def test_async_tools_run_at_the_same_time_and_share_their_state():
    barriers = []

    async def meet():
        barriers.append(asyncio.Barrier(4))
        return await barriers[0].wait()

    async def replies(context):
        return "0" if "<|im_start|>tool" in context else call("meet") * 2

    episodes = Puppet(replies).play(2, tools=[meet], reward="exact")
    assert sorted(result for episode in episodes for result in contents(episode, "tool")) == ["0", "1", "2", "3"]


def game(log, is_async=False, fault=None, turns=3):
    misbehave = misbehaving()

    class Game:
        def reset(self, task, seed):
            self.number, self.turn = task["answer"], 0
            return f"Start {self.number}."

        def step(self, action):
            if fault and self.number == 1:
                misbehave(fault)
            self.turn += 1
            return Feedback(f"Saw {action}.", 0.25 * self.turn, self.turn == turns, info={"turn": self.turn, "by": "x"})

        def close(self):
            Path(log, f"closed-{self.number}").touch()

    class AsyncGame(Game):
        async def step(self, action):
            await asyncio.sleep(0)
            return super().step(action)

    return AsyncGame if is_async else Game


@pytest.mark.parametrize(("is_async", "debug"), [(False, False), (True, False), (False, True), (True, True)])
def test_an_environment_gives_rewards_by_turn_and_is_closed(tmp_path, is_async, debug):
    episode = Puppet(["a", "b", "c"]).episode(env=game(tmp_path, is_async), debug=debug)
    assert contents(episode, "user") == ["Start 0.", "Saw a.", "Saw b.", "Saw c."]
    assert (episode.turn_rewards, episode.reward, episode.truncated) == ([0.25, 0.5, 0.75], 1.5, False)
    assert (episode.parts, episode.info, len(episode.samples())) == ({"env": 1.5, "turn": 3}, {"by": "x"}, 1)
    assert os.listdir(tmp_path) == ["closed-0"]


@pytest.mark.parametrize(
    ("settings", "turns"),
    [({"max_turns": 2}, 2), ({"limits": {"episode_tokens": 7}}, 3), ({"limits": {"context": 90}}, 2)],
    ids=["turns", "tokens", "context"],
)
def test_a_limit_ends_an_episode_as_truncated_and_it_is_kept(tmp_path, settings, turns):
    episode = Puppet(["ab"]).episode(env=game(tmp_path, turns=99), debug=True, **settings)
    assert (len(episode.turns), episode.truncated, episode.reward) == (turns, True, sum(episode.turn_rewards))
    assert episode.action_tokens <= 7
    assert os.listdir(tmp_path) == ["closed-0"]


@pytest.mark.parametrize("is_async", [False, True], ids=["plain", "async"])
@pytest.mark.parametrize(("fault", "reason"), [("loop", "timeout"), ("crash", "agent_error"), ("exit", "agent_error")])
def test_an_environment_that_loops_or_crashes_costs_one_episode(tmp_path, is_async, fault, reason):
    episodes = Puppet(["a"]).play(3, env=game(tmp_path, is_async, fault), on_timeout="drop", **QUICK)
    assert [(episode.drop_reason, episode.reward) for episode in episodes] == [(None, 1.5), (reason, None), (None, 1.5)]
    assert [len(episodes[index].turns) for index in (0, 2)] == [3, 3]
    assert (tmp_path / "closed-1").exists() == (fault == "exit" or (fault == "loop" and not is_async))


@pytest.mark.parametrize("fault", ["block", "crash"])
def test_an_async_reward_that_blocks_or_crashes_costs_one_episode(fault):
    misbehave = misbehaving()

    async def reward(answer):
        await asyncio.sleep(0)
        return misbehave(fault) if answer == 1 else 1

    episodes = Puppet(["a"]).play(3, reward=reward, timeout=2)
    assert [episode.reward for episode in episodes] == [1, 0 if fault == "block" else None, 1]


def test_a_timeout_can_be_a_reward(tmp_path):
    episodes = Puppet(["a"]).play(2, env=game(tmp_path, fault="block"), reward="exact", on_timeout=-1.0, **QUICK)
    assert [(episode.reward, episode.truncated) for episode in episodes] == [(1.5, False), (-1, True)]


def test_an_environment_without_step_offers_its_methods_as_tools_as_in_trl():
    class Counter:
        def reset(self, **row):
            self.count = row["start"]
            return " Count up."

        def increment(self, by: int) -> int:
            """Raise the count."""
            self.count += by
            return self.count

        def get_reward(self):
            return self.count

    async def replies(context):
        return "done" if "<|im_start|>tool" in context else call("increment", '{"by": 2}') * 2

    puppet = Puppet(replies)
    for episode in puppet.play(2, env=Counter, row={"start": 10}):
        assert (contents(episode, "user"), contents(episode, "tool"), episode.reward) == (
            ["Go. Count up."],
            ["12", "14"],
            14,
        )
    assert puppet.text(episode.turns[0].context).count("Tool: ") == 1


@pytest.mark.parametrize("style", ["chatml", "llama3"])
def test_inline_observations_are_untrained_text_in_the_open_turn(style):
    class Search:
        def reset(self):
            return None

        def step(self, action):
            return Feedback(" <i>ab</i> ") if "</s>" in action else Feedback("More?", 1.0, done=action == "No.")

    puppet = Puppet([" <s>ab</s> unsaid", "<s>2</s>", "So ab.", "No."], style)
    episode = puppet.episode(env=Search, observations="inline", limits={"stop": ("</s>",)}, debug=True)
    whole = " <s>ab</s> <i>ab</i> <s>2</s> <i>ab</i> So ab."
    (sample,) = episode.samples()
    assert whole + puppet.style.end in puppet.text(sample.ids)
    assert "<i>" not in "".join(puppet.text(turn.ids) for turn in sample.turns)
    assert (contents(episode, "assistant"), episode.branches) == ([whole, "No."], [])


@pytest.mark.parametrize("debug", [False, True])
def test_an_agent_chats_without_http_in_parallel_and_its_result_is_a_part_of_the_reward(debug):
    async def solve(task, session, bonus):
        replies = await asyncio.gather(*(session.chat([{"role": "user", "content": f"Part {n}"}]) for n in range(3)))
        return {"reward": bonus, "heard": replies, "pid": os.getpid()}

    episode = Puppet(["0"]).episode(run=solve, reward="exact", args={"bonus": 0.5}, debug=debug)
    assert (episode.reward, episode.info["heard"], len(episode.samples())) == (1.5, ["0"] * 3, 3)
    assert (episode.parts["pid"] == os.getpid()) == debug


def test_a_plain_agent_can_catch_an_overflow_and_past_a_limit_can_still_score_itself():
    long, short = [user("x" * 500)], [user("x"), assistant("y"), user("z")]

    def solve(session):
        try:
            session.chat(long)
        except skerry.ContextOverflow:
            return {"reward": 1, "heard": [session.chat(short) for _ in range(3)]}

    episode = Puppet(["a"]).episode(run=solve, max_turns=2, limits={"context": 200})
    assert (episode.info["heard"], len(episode.turns), episode.truncated, episode.reward) == (
        ["a", "a", ""],
        2,
        True,
        1,
    )


def test_an_agent_that_never_stops_asking_ends_as_truncated():
    async def solve(session):
        while True:
            await session.chat([{"role": "user", "content": "Again"}])

    episode = Puppet(["0"]).episode(run=solve, reward="exact", max_turns=2)
    assert (len(episode.turns), episode.truncated, episode.reward) == (2, True, 1)


@pytest.mark.parametrize("is_async", [False, True], ids=["plain", "async"])
def test_a_cancelled_agent_gets_time_to_clean_up(tmp_path, is_async):
    def plain():
        try:
            time.sleep(600)
        finally:
            time.sleep(0.1)
            (tmp_path / "cleaned").touch()

    async def asynchronous():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.1)
            (tmp_path / "cleaned").touch()

    (episode,) = Puppet(["a"]).play(run=asynchronous if is_async else plain, timeout=1)
    assert (episode.drop_reason, os.listdir(tmp_path)) == ("timeout", ["cleaned"])


def test_an_agent_that_ignores_its_cancellation_is_killed_with_its_children(tmp_path):
    misbehave = misbehaving()

    def solve():
        lock = os.open(tmp_path / "lock", os.O_CREAT)
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.Popen(["sleep", "600"], pass_fds=[lock])
        misbehave("deaf")

    assert Puppet(["a"]).play(run=solve, **QUICK)[0].drop_reason == "timeout"
    # The child holds the lock for as long as it lives.
    assert (tmp_path / "lock").exists()
    filelock.FileLock(tmp_path / "lock", timeout=60).acquire()
