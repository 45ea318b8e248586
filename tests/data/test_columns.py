"""Columns that a function could not use as they are: unusable gold answers, and names that Skerry also gives."""

import asyncio
from decimal import Decimal

import pyarrow as pa
import pytest
from in_workers import said
from pyarrow import parquet

from skerry import UsageError
from skerry.agents.rewards import Rewards
from skerry.config import AgentConfig, loading
from skerry.run.inputs import Inputs

ROW = {"prompt": "2 + 2?", "answer": "4"}


def first_task(source, agent, **data):
    config = loading.load({"model": "m", "data": {"train": source} | data, "agent": agent})
    return Inputs(config, True).train_sets[0].task(0, 0)


def reward_of(source, reward, **data):
    """For the reply "4", in a group whose seed is 5."""
    task = first_task(source, {"reward": reward}, **data)
    episode = said("4")
    rewards = Rewards(AgentConfig(reward=reward), local=True)
    asyncio.run(rewards.score_episode(task, episode, 5))
    asyncio.run(rewards.score_group(task, [episode]))
    return episode.reward


@pytest.mark.parametrize("reward", ["math", "exact"])
def test_a_parquet_decimal_is_compared_by_value(tmp_path, reward):
    parquet.write_table(pa.Table.from_pylist([ROW | {"answer": Decimal("4.00")}]), tmp_path / "t.parquet")
    assert reward_of(tmp_path / "t.parquet", reward) == 1


@pytest.mark.parametrize("reward", ["math", "exact"])
@pytest.mark.parametrize(
    ("gold", "cause"),
    [
        ("NaN", "NaN"),
        ('{"target": ["4"]}', 'type dict.*data.answer = "answer.target"'),
        ("[]", "an empty list"),
        ('["4", null]', "null"),
        ('[["4"]]', "type list"),
        ('" "', "empty text"),
    ],
)
def test_a_gold_answer_that_no_reply_could_match_is_refused_by_row(tmp_path, reward, gold, cause):
    (tmp_path / "t.jsonl").write_text(f'{{"prompt": "a", "answer": 4}}\n{{"prompt": "b", "answer": {gold}}}')
    with pytest.raises(UsageError, match=f't.jsonl, line 2: column "answer" .*{cause}'):
        first_task(tmp_path / "t.jsonl", {"reward": reward})


@pytest.mark.parametrize("cell", ["NaN", "n/a", "#DIV/0!"])
def test_a_missing_number_in_a_table_is_refused_for_math(tmp_path, cell):
    (tmp_path / "t.csv").write_text(f"prompt,answer\na,4\nb,{cell}\n")
    with pytest.raises(UsageError, match=f't.csv, line 3: column "answer" holds {cell}'):
        first_task(tmp_path / "t.csv", {"reward": "math"})


def test_a_reward_of_the_users_takes_any_gold_answer():
    rows = [ROW | {"answer": {"target": ["4"]}}]
    assert reward_of(rows, lambda completion, answer: completion in answer["target"]) == 1
    assert reward_of(rows, "exact", answer="answer.target") == 1


@pytest.mark.parametrize("reward", [lambda seed: seed, lambda **given: given["seed"]])
def test_a_reward_gets_the_column_seed_if_there_is_one(reward):
    assert (reward_of([ROW | {"seed": 77}], reward), reward_of([ROW], reward)) == (77, 5)


class SeededGame:
    def reset(self, seed): ...
    def step(self, action): ...


class OpenGame(SeededGame):
    def reset(self, **row): ...


@pytest.mark.parametrize(
    ("column", "agent"),
    [
        ("seed", {"env": SeededGame}),
        ("seed", {"env": OpenGame}),
        ("seed", {"run": lambda seed: 1}),
        ("session", {"run": lambda session: 1}),
        ("task", {"reward": lambda task: 1}),
        ("completion", {"reward": lambda completion: 1}),
        ("messages", {"reward": lambda messages: 1}),
        ("truncated", {"reward": lambda truncated=False: 1}),
        ("completions", {"reward": lambda completions: [1]}),
    ],
)
def test_a_column_that_an_argument_would_hide_is_refused_until_it_is_renamed(column, agent):
    rows = [ROW | {column: 77}]
    with pytest.raises(UsageError, match=f'row 1: .* takes "{column}", which is both a column and an argument'):
        first_task(rows, agent)
    assert first_task(rows, agent, rename={column: "own"}).row == ROW | {"own": 77}


def test_a_column_answer_beside_the_one_that_the_settings_name_is_refused_too():
    rows = [ROW | {"gold": 9}]
    with pytest.raises(UsageError, match='takes "answer"'):
        reward_of(rows, lambda answer: answer, answer="gold")
    assert reward_of(rows, lambda answer: answer, answer="gold", rename={"answer": "working"}) == 9


def test_such_columns_do_no_harm_where_no_function_means_them():
    rows = [ROW | {"seed": 1, "task": "sums", "completion": "5", "messages": "none", "session": 2}]
    assert reward_of(rows, "exact") == 1
    assert reward_of(rows, lambda answer, **given: given["completion"] == answer) == 1
    assert reward_of(rows, lambda completions, task: [task == ["sums"]]) == 1
    assert (
        reward_of(
            rows, lambda completion, answer: int(completion + answer), answer="completion", rename={"answer": "a"}
        )
        == 45
    )


def test_a_new_name_must_be_free():
    with pytest.raises(UsageError, match='two columns called "answer"'):
        first_task([ROW | {"seed": 1}], {"reward": "exact"}, rename={"seed": "answer"})
