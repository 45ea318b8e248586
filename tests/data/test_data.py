"""Task files as people save them, and the order of tasks."""

import collections
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry.config import DataConfig, Source
from skerry.data.order import TaskOrder
from skerry.data.rows import MAX_ROW_CHARACTERS
from skerry.data.tasks import TaskSet
from skerry.errors import UsageError

ROWS = [{"prompt": "café \u2028 au lait", "answer": "007"}, {"prompt": "second", "answer": 0}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def load(path, content, weight=None):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return TaskSet(Source(path=path, weight=weight), DataConfig(), "data.train", {"answer": "the reward"})


def numbered(path, count, weight=None):
    rows = (json.dumps({"prompt": path.stem, "answer": index}) + "\n" for index in range(count))
    return load(path, "".join(rows), weight)


@pytest.mark.parametrize(
    "content",
    [CLEAN, "\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), CLEAN.replace("\n", "\n \n"), CLEAN.rstrip()],
    ids=["clean", "byte-order mark", "CRLF", "blank lines", "no last newline"],
)
def test_a_file_as_people_save_it_gives_the_same_tasks(tmp_path, content):
    tasks = load(tmp_path / "t.jsonl", content)
    assert [tasks.task(index, 0).row for index in range(len(tasks))] == ROWS
    assert tasks.fingerprint == load(tmp_path / "clean.jsonl", CLEAN).fingerprint


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no rows"),
        (CLEAN + '\n{"prompt": "cut', "line 4: not valid JSON"),
        (json.dumps(ROWS), "line 1: each line must hold one JSON object, not a list"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN + '{"prompt": null, "answer": 1}', 'line 3: column "prompt" must be text or a list of messages'),
        ('{"prompt": " ", "answer": 1}', "is empty"),
        ('{"prompt": [{"content": "hi"}], "answer": 1}', 'no "role"'),
        ('{"prompt": "hi", "answer": null}', 'column "answer" is null'),
        ('{"question": "hi", "answer": 1}', r'no column "prompt" \(found: question, answer\). Set data.prompt = "q'),
        ('{"prompt": ' + "[" * 100_000, "line 1: not valid JSON"),
        ('{"prompt": "' + "a" * MAX_ROW_CHARACTERS + '"}', "at most 4,194,304 characters"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        load(tmp_path / "t.jsonl", content)


@given(seed=st.integers(), sizes=st.lists(st.integers(1, 6), min_size=1, max_size=3))
def test_each_epoch_holds_every_row_once_whatever_was_asked_before(tmp_path_factory, seed, sizes):
    folder = tmp_path_factory.mktemp("order")
    sets = [numbered(folder / f"{index}.jsonl", size) for index, size in enumerate(sizes)]
    order, size = TaskOrder(sets, seed, shuffle=True), sum(sizes)
    drawn = [(task.prompt, task.answer) for task in map(order.__getitem__, range(3 * size))]
    assert [len(set(drawn[start : start + size])) for start in (0, size, 2 * size)] == [size] * 3
    backwards = TaskOrder(sets, seed, shuffle=True)
    assert [(t.prompt, t.answer) for t in map(backwards.__getitem__, reversed(range(3 * size)))] == drawn[::-1]


def test_seeds_and_epochs_differ_in_order_unless_shuffling_is_off(tmp_path):
    def answers(seed, shuffle, start=0):
        order = TaskOrder([numbered(tmp_path / "t.jsonl", 20)], seed, shuffle)
        return tuple(order[start + position].answer for position in range(20))

    assert len({answers(0, True), answers(1, True), answers(0, True, 20)}) == 3
    assert answers(1, False, 20) == tuple(range(20))


def test_a_mix_meets_its_weights_and_each_source_has_its_own_epochs(tmp_path):
    order = TaskOrder(
        [numbered(tmp_path / "a.jsonl", 5, 3.0), numbered(tmp_path / "b.jsonl", 50, 1.0)], 0, shuffle=True
    )
    assert collections.Counter(order[position].prompt for position in range(8)) == {"a": 6, "b": 2}
    counts = collections.Counter((task.prompt, task.answer) for task in map(order.__getitem__, range(2000)))
    assert counts == {("a", index): 300 for index in range(5)} | {("b", index): 10 for index in range(50)}
