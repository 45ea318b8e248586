"""The episode store: its size follows distinct tokens, and it takes every value."""

import datetime
import decimal
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from logged_runs import EMPTY_REPORT, START_FIELDS, STEP_SECONDS
from PIL import Image

from skerry import UsageError, cli
from skerry.records import Episode, Group, Task, Turn
from skerry.rollout.ledger import Ledger
from skerry.rollout.replay import Recording
from skerry.storage import episode_store, event_log
from skerry.storage.events import (
    RunStarted,
)

SYSTEM = {"role": "system", "content": "You are a careful agent. Use the tools, and answer in the end."}


def user(text):
    return {"role": "user", "content": text}


def without_thinking(message):
    return message | {"content": message["content"].rpartition("</think>")[2]}


def masked(message):
    return user("(an old observation)") if message["role"] == "user" else message


# What the model is shown, given all that has been said so far.
REWRITES = {
    "sliding window": lambda said: [SYSTEM, *said[-9:]],
    "summary first": lambda said: [user(f"Summary after {len(said)} messages"), *said],
    "dropped thinking": lambda said: [SYSTEM, *map(without_thinking, said[:-2]), *said[-2:]],
    "masked observations": lambda said: [SYSTEM, *map(masked, said[:-5]), *said[-5:]],
    "one growing message": lambda said: [
        user(f"Turn {len(said)}: " + "\n".join(m["content"] for m in said) + " Go on.")
    ],
    "three sub-agents": lambda said: [
        user(f"Agent {len(said) // 2 % 3}"),
        *(message for index, message in enumerate(said) if index // 2 % 3 == len(said) // 2 % 3),
    ],
}


def played(rewrite, turns, is_repetitive=False):
    """An episode whose tokens are its text's bytes."""
    rng, said, episode = random.Random(0), [], Episode(reward=1.0)

    def words():
        return "ok " * 10 if is_repetitive else "".join(rng.choices("abcdefgh ", k=30))

    for _ in range(turns):
        said.append(user(words() + words()))
        shown, reply = rewrite(said), f"{words()}</think>{words()}"
        context = "".join(f"<{m['role']}>{m['content']}" for m in shown) + "<assistant>"
        episode.turns.append(
            Turn([*context.encode()], [*reply.encode()], [-0.5] * len(reply), [0] * len(reply), "stop")
        )
        said.append({"role": "assistant", "content": reply})
        episode.branches.append([*shown, said[-1]])
    episode.messages = episode.branches.pop()
    return episode


def group_of(*episodes, row=None):
    return Group("0.0", Task(0, row or {}, "prompt"), 0, 0, list(episodes))


def stored_bytes(episode):
    text = json.dumps(episode_store.encode(group_of(episode)))
    assert episode_store.decode(json.loads(text)).episodes == [episode]
    return len(text)


@pytest.mark.parametrize("is_repetitive", [False, True], ids=["varied", "repetitive"])
@pytest.mark.parametrize("name", REWRITES)
def test_ten_times_the_turns_take_at_most_twelve_times_the_bytes(name, is_repetitive):
    few, some, many = (stored_bytes(played(REWRITES[name], turns, is_repetitive)) for turns in (20, 60, 200))
    assert some <= 3.6 * few
    assert many <= 12 * few


@st.composite
def spliced_episodes(draw):
    """Each context is made of stretches of one text, which come again, overlap and repeat."""
    rng = random.Random(draw(st.integers(0, 9999)))
    text = rng.choices([-(2**61), 0, 1, 150_000][: rng.randint(1, 4)], k=300)
    episode = Episode()
    for _ in range(rng.randint(0, 8)):
        context = [*episode.turns[-1].context, *episode.turns[-1].ids] if episode.turns and rng.random() < 0.3 else []
        for _ in range(rng.randint(0, 4)):
            context += text[(start := rng.randrange(300)) : start + rng.randrange(150)]
        ids = rng.choices(text, k=rng.randrange(4))
        episode.turns.append(Turn(context, ids, [-0.25] * len(ids), [3] * len(ids), "length"))
        episode.branches.append([user("".join('é"😀\ud800\\'[token % 5] for token in context))])
    return episode


@settings(max_examples=150)
@given(st.lists(spliced_episodes(), max_size=3))
def test_any_group_comes_back_whole(episodes):
    group = group_of(*episodes)
    assert episode_store.decode(json.loads(json.dumps(episode_store.encode(group)))) == group


class Opaque:
    pass


class Broken:
    def __str__(self):
        raise RuntimeError


CYCLE = []
CYCLE.append(CYCLE)
VALUES = {
    "date": (datetime.date(2024, 2, 29), "2024-02-29"),
    "time": (datetime.time(1, 2, tzinfo=datetime.UTC), "01:02:00+00:00"),
    "span": (datetime.timedelta(minutes=1), "0:01:00"),
    "decimal": (decimal.Decimal("4.00"), "4.00"),
    "path": (Path("a/b"), "a/b"),
    "bytes": (b"\xff\0", {"bytes": 2, "base64": "/wA="}),
    "image": (Image.new("RGB", (900, 800)), {"image": "RGB", "width": 900, "height": 800}),
    "numbers": (
        [np.int64(3), np.float32(0.5), np.bool_(True), np.eye(1), np.longdouble(2)],
        [3, 0.5, True, [[1]], "2.0"],
    ),
    "moment": (np.datetime64("2024-02-29T00:00:00.000000001"), "2024-02-29T00:00:00.000000001"),
    "array": (np.zeros((900, 800), np.uint8), {"array": "uint8", "shape": [900, 800]}),
    "set": ({"b", "a"}, ["a", "b"]),
    "keys": ({1: "a", (2, 3): "b", datetime.date(2024, 1, 1): "c"}, {"1": "a", "[2, 3]": "b", "2024-01-01": "c"}),
    "not finite": ([math.nan, -math.inf, np.float64("nan")], [None, None, None]),
    "large": (10**30 + 1, 10**30 + 1),
    "surrogate": ("a\ud800", "a\ud800"),
    "object": (Opaque(), f"<{__name__}.Opaque object>"),
    "broken": (Broken(), "<Broken>"),
    "cycle": (CYCLE, ["..."]),
}


def printed(group, folder, capsys):
    """What `skerry episodes` prints for the group's one episode, read strictly."""
    with event_log.EventLog(folder) as events, episode_store.Store(folder, "train") as stored:
        events.write(RunStarted(**START_FIELDS))
        ledger = Ledger(events, stored)
        started = ledger.start(group.task, 0, 0, 1)
        started.episodes = group.episodes
        ledger.settle(started)
        ledger.train([started], EMPTY_REPORT, STEP_SECONDS)
    assert cli.main(["episodes", str(folder), "--tokens"]) == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


@pytest.mark.parametrize("name", VALUES)
def test_any_value_is_stored_and_printed_as_json(name, tmp_path, capsys):
    value, expected = VALUES[name]
    message = user("Hello") | {"extra": value}
    episode = Episode(messages=[message], branches=[[message]], info={"value": value}, reward=1.0)
    found = printed(group_of(episode, row={"value": value}), tmp_path, capsys)
    assert found["task"] == found["info"] == {"value": expected}
    assert found["messages"] == found["branches"][0] == [user("Hello") | {"extra": expected}]


def test_a_file_in_a_row_takes_no_room(tmp_path, capsys):
    found = printed(group_of(Episode(), row={"audio": random.Random(0).randbytes(2**20)}), tmp_path, capsys)
    assert found["task"]["audio"]["bytes"] == 2**20
    assert (tmp_path / "episodes/train.jsonl").stat().st_size < 1000


def test_a_log_prob_that_is_not_finite_harms_no_report(tmp_path, capsys):
    episode = Episode([Turn([1], [2, 3], [-1.0, math.nan], [0, 0], "stop")], reward=1.0, success=1.0)
    assert printed(group_of(episode), tmp_path, capsys)["turns"][0]["logprobs"] == [-1.0, None]
    assert cli.main(["metrics", str(tmp_path)]) == 0


def test_a_replay_checks_the_temperature_of_each_stretch_of_the_run(tmp_path):
    with event_log.EventLog(tmp_path) as events, episode_store.Store(tmp_path, "train") as stored:
        ledger = Ledger(events, stored)
        for position, temperature in enumerate([0.5, 1.0]):
            started = RunStarted(**START_FIELDS, settings={"rollout.temperature": temperature})
            events.write(started.as_resume(events.size, {}) if position else started)
            ledger.settle(group := ledger.start(Task(position, {}, ""), 0, position, 0))
            ledger.train([group], EMPTY_REPORT, STEP_SECONDS)
    with pytest.raises(UsageError, match=r"0\.5 from step 1, 1\.0 from step 2"):
        Recording(tmp_path, 1.0)
    Recording(tmp_path, 0.5, steps=1)
