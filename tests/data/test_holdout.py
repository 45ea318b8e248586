"""`data.holdout`: no held-out question is trained."""

import json

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from skerry import UsageError
from skerry.config import loading
from skerry.data import rows as limits
from skerry.run.inputs import Inputs
from skerry.run.sft_data import SftData


def config_of(train, agent=None, **data):
    return loading.load({"model": "m", "data": {"train": train} | data, "agent": agent or {"reward": "exact"}})


def split(train, holdout=0.25, agent=None, **options):
    return Inputs(config_of(train, agent, holdout=holdout), True, **options)


def rows_of(prompts):
    return [{"prompt": f"Question {prompt}", "answer": index} for index, prompt in enumerate(prompts)]


def tasks_in(sets):
    return [tasks.task(index, 0) for tasks in sets for index in range(len(tasks))]


def sides(inputs, key=lambda task: task.prompt):
    return [[key(task) for task in tasks_in(sets)] for sets in (inputs.train_sets, inputs.eval_sets.values())]


def test_equal_prompts_stay_on_one_side():
    trained, held = sides(split(rows_of([0, 1, 2, 3] * 4)))
    assert (len(trained), len(held)) == (12, 4)
    assert not set(trained) & set(held)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.lists(st.integers(0, 20), max_size=30), min_size=1, max_size=3))
def test_no_source_of_a_mix_trains_a_prompt_that_another_holds_out(sources):
    own = [[f"{number}-{index}" for index in range(12)] for number in range(len(sources))]
    inputs = split([{"rows": rows_of(shared + mine)} for shared, mine in zip(sources, own, strict=True)])
    trained, held = sides(inputs)
    assert not set(trained) & set(held)
    assert len(trained) + len(held) == sum(map(len, sources + own))
    assert all(map(len, inputs.eval_sets.values()))


@pytest.mark.parametrize(("prompts", "options"), [(range(20), {}), ([0, 1, 2, 3] * 5, {"began_in_format_1": True})])
def test_distinct_prompts_and_earlier_runs_keep_the_split_by_row(prompts, options):
    order = np.random.RandomState(0).permutation(20).tolist()
    assert sides(split(rows_of(prompts), **options), lambda task: task.answer) == [sorted(order[5:]), order[:5]]


def test_one_prompt_with_different_pictures_is_different_tasks():
    rows = [{"prompt": "Which red?", "answer": red, "image": Image.new("RGB", (2, 2), (red, 0, 0))} for red in range(4)]
    for source in (rows * 4, datasets.Dataset.from_list(rows * 4)):
        trained, held = sides(split(source), lambda task: task.answer)
        assert (len(set(trained)), len(set(held)), len(held)) == (3, 1, 4)


def test_a_prompt_is_the_same_as_text_and_as_a_chat():
    texts = rows_of(range(8))
    chats = [row | {"prompt": [{"role": "user", "content": row["prompt"] + "\n"}]} for row in reversed(texts)]
    trained, held = sides(split([{"rows": texts}, {"rows": chats}]), lambda task: task.answer)
    assert (len(set(trained)), len(set(held))) == (6, 2)


def test_examples_with_one_prompt_and_different_replies_stay_on_one_side():
    trained, held = sides(SftData(config_of(rows_of([0, 1, 2, 3] * 4), holdout=0.25)), lambda task: task.row["prompt"])
    assert (len(set(trained)), len(set(held))) == (3, 1)


def test_a_single_prompt_is_split_only_for_an_agent_that_makes_its_own_messages():
    with pytest.raises(UsageError, match="no row of this source to train on"):
        split(rows_of([0] * 8))
    trained, held = sides(split(rows_of([0] * 8), agent={"run": lambda task, session: 1}))
    assert (len(trained), len(held)) == (6, 2)


def test_a_large_file_is_split_whole_though_a_row_beyond_those_checked_is_broken(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "RUNS", 2)
    monkeypatch.setattr(limits, "RUN_ROWS", 3)
    lines = [json.dumps(row) for row in rows_of([*range(8)] * 4)]
    lines[10] = '{"prompt": "cut'
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    trained, held = sides(split(tmp_path / "t.jsonl"))
    assert len(trained) + len(held) == 32
    assert not set(trained) & set(held)


def test_content_tells_evaluation_sets_apart():
    def content(**data):
        return Inputs(config_of(rows_of(range(20)), **data), True).eval_sets["test"].content

    pictures = [[{"prompt": "?", "answer": 1, "image": Image.new("L", (1, 1), shade)}] for shade in (0, 1)]
    choices = [{"holdout": 0.25}, {"holdout": 0.5}, {"holdout": 0.25, "template": "Say: {{ prompt }}"}]
    choices += [{"eval": rows} for rows in (rows_of(range(20)), *pictures)]
    assert len({content(**data) for data in choices}) == len(choices)
    assert content(holdout=0.25) == content(holdout=0.25)
