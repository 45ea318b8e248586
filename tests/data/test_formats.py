"""Tasks in every format, as people and their tools save them."""

import csv
import io
import json
import tracemalloc

import datasets
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet
from whole_runs import changed, column, notices, train, trained_answers

import skerry
from skerry.config import loading
from skerry.data import rows as limits
from skerry.run.inputs import Inputs

ROWS = [{"prompt": 'Say "007", then;\nstop', "answer": "007"}, {"prompt": "café, au lait", "answer": "1e3"}]
CHATS = [{"prompt": [{"role": "user", "content": row["prompt"]}], "answer": row["answer"]} for row in ROWS]


def table(rows=ROWS, header=None, **dialect):
    writer = csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect)
    writer.writerows([header or list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


def inputs(source, reward="exact", **data):
    return Inputs(loading.load({"model": "m", "data": {"train": source} | data, "agent": {"reward": reward}}), True)


def tasks_of(source, **data):
    (tasks,) = inputs(source, **data).train_sets
    return [tasks.task(index, 0) for index in range(len(tasks))]


def written(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


SAVED = {
    "clean.csv": table(),
    "excel.csv": "\ufeff" + table(delimiter=";").replace("\n", "\r\n"),
    "sep.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "Tasks, for the spring\n,\n" + table(),
    "blank-rows.csv": "\n" + table().replace("007\n", "007\n\n,\n") + "\n\n",
    "capitals.CSV": table(header=["PROMPT", " Answer "]),
    "spaces.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "index.csv": table([{"": index} | row for index, row in enumerate(ROWS)]),
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "list.json": "\ufeff" + json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"data": ROWS}),
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "capitals.jsonl": "\n".join(map(json.dumps, ROWS)).replace('"prompt"', '"Prompt"'),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_tasks(tmp_path, name):
    (tasks,) = inputs(written(tmp_path, name, SAVED[name])).train_sets
    assert [tasks.task(index, 0).row for index in range(len(tasks))] == ROWS
    assert tasks.fingerprint == inputs(ROWS).train_sets[0].fingerprint


def test_parquet_saved_data_sets_and_pythons_own_give_the_same_tasks(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    (tmp_path / "parts/data").mkdir(parents=True)
    for index, row in enumerate(ROWS):
        parquet.write_table(pa.Table.from_pylist([row]), tmp_path / f"parts/data/train-{index}.parquet")
    parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "one.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "splits")
    reordered = datasets.Dataset.from_list(ROWS[::-1] * 2).select([1, 0])
    for source in [*(tmp_path / n for n in ("parts", "one.parquet", "saved", "splits")), dataset, reordered, ROWS]:
        assert [task.row for task in tasks_of(source)] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "prompt,answer\na,1\n\nb, c,2\n", "line 4: 3 cells, but the header has 2"),
        ("t.csv", 'prompt,answer\n"a\nb",1\n"c,2\nd,3\n', "line 4: a double quote is not closed"),
        ("t.csv", "prompt,answer\na,1\nb,\n", 'line 3: column "answer" is null or empty'),
        ("t.csv", "prompt,answer,answer\na,1,2\n", 'line 1: two columns are called "answer"'),
        ("t.csv", "Prompt,PROMPT,answer\na,b,2\n", 'line 2: "prompt" could be the column "Prompt" or "PROMPT"'),
        ("t.csv", "Title\nquestion;result\na;1\n", r'line 3: no column "prompt" \(found: question, result\)'),
        ("t.csv", table().encode("cp1252"), "not UTF-8"),
        ("t.csv", table([{"prompt": '[{"role": "user"', "answer": 1}]), 'line 2: column "prompt" begins as JSON'),
        ("t.csv", "prompt,answer\n" + "a" * 2**23 + ",1", "line 2: a row has at most 4,194,304 characters"),
        ("t.csv", "prompt,answer\n", "has no rows"),
        ("t.json", json.dumps(ROWS)[:-9], r"not valid JSON .*line 1 column \d+"),
        ("t.json", json.dumps(ROWS)[:-1], "not valid JSON .EOF while parsing a list"),
        ("t.json", json.dumps({"train": ROWS, "test": ROWS}), "more follows its list of tasks"),
        ("t.json", "[" * 100_000, "200 levels of nesting"),
        ("t.json", '["a"]', "row 1: each row must hold one JSON object"),
        ("t.parquet", "prompt,answer", "not readable as Parquet"),
        ("t.xlsx", "PK", "Save a spreadsheet as CSV"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_ambiguous_is_refused_with_file_row_and_cause(tmp_path, name, content, message):
    with pytest.raises(skerry.UsageError, match=f"{name}.*{message}"):
        inputs(written(tmp_path, name, content))


def test_a_prompt_as_text_messages_json_in_a_cell_or_verls_parquet_is_the_same_task(project, tmp_path):
    verl = [
        {
            "prompt": chat["prompt"],
            "data_source": "s",
            "reward_model": {"style": "rule", "ground_truth": chat["answer"]},
        }
        for chat in CHATS
    ]
    parquet.write_table(pa.Table.from_pylist(verl), tmp_path / "verl.parquet")
    in_cells = [table([chat | {"prompt": write(chat["prompt"])} for chat in CHATS]) for write in (json.dumps, repr)]
    cells = [written(tmp_path, f"{index}.csv", text) for index, text in enumerate(in_cells)]
    trls = [{"prompt": chat["prompt"], "solution": chat["answer"]} for chat in CHATS]
    for source in (CHATS, *cells, tmp_path / "verl.parquet", trls):
        assert [{"prompt": task.prompt, "answer": task.answer} for task in tasks_of(source)] == CHATS

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return len(ground_truth) + len(solution_str) / 100

    def sampled(name, source, reward):
        run = train(
            project, steps=1, debug=True, output=str(tmp_path / name), data={"train": source}, agent={"reward": reward}
        )
        return [(episode["turns"], episode["reward"]) for episode in skerry.episodes(run, tokens=True)]

    as_text = sampled("text", ROWS, lambda completion, answer: compute_score("s", completion, answer))
    assert sampled("verl", tmp_path / "verl.parquet", compute_score) == as_text


def test_tool_schemas_that_arrow_padded_with_nulls_are_as_they_were_written(tmp_path):
    def tool(name):
        return {
            "type": "function",
            "function": {"name": name, "parameters": {"properties": {name: {"type": "string"}}}},
        }

    rows = [CHATS[0] | {"tools": [tool("a"), tool("b")]}]
    parquet.write_table(padded := pa.Table.from_pylist(rows), tmp_path / "t.parquet")
    assert padded.to_pylist() != rows
    for source in (tmp_path / "t.parquet", written(tmp_path, "t.json", json.dumps(padded.to_pylist()))):
        assert [task.row for task in tasks_of(source)] == rows


def test_a_data_sets_images_are_pictures():
    (task,) = tasks_of(datasets.Dataset.from_list([ROWS[0] | {"image": Image.new("RGB", (3, 2), "red")}]))
    assert [image.getpixel((0, 0)) for image in task.images] == [(255, 0, 0)]


def test_a_template_and_dotted_names_reach_nested_columns(tmp_path):
    rows = [{"Q": "{{ 2 }}", "meta": json.dumps({"level": 3, "gold": ["x", "y"]})}]
    source = written(tmp_path, "t.csv", table(rows))
    (task,) = tasks_of(source, template=r"Solve {{ q }} in \boxed{answer}", answer="meta.gold.1")
    assert (task.prompt, task.answer) == (r"Solve {{ 2 }} in \boxed{answer}", "y")
    for template, message in [("{q}", "names no column"), ("{{ question }}", 'line 2: data.template uses "question"')]:
        with pytest.raises(skerry.UsageError, match=message):
            tasks_of(source, template=template, answer="meta.level")


def test_a_held_out_share_is_evaluated_never_trained_and_the_same_for_every_seed(project):
    del project["steps"]
    project = changed(project, data={"holdout": 0.25}, epochs=2, debug=True)
    run = train(project)
    held = {episode["task"]["answer"] for episode in skerry.episodes(run, eval=True)}
    assert (len(held), sorted(trained_answers(run))) == (2, sorted([*{*range(8)} - held] * 2))
    assert skerry.evaluate(changed(project, seed=5))["eval/test"] == column(run, "eval/test")[0]


def test_a_bad_row_beyond_those_checked_costs_one_group_and_is_named(project, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "RUNS", 2)
    monkeypatch.setattr(limits, "RUN_ROWS", 1)
    source = written(tmp_path, "t.csv", "prompt,answer\na,0\n,1\nc,2\nd,3\n")
    run = train(project, steps=1, debug=True, data={"train": source, "shuffle": False})
    assert 't.csv, line 3: column "prompt"' in notices(run)
    assert skerry.audit(run)["episodes"]["dropped"] == {"bad_row": 4}


@pytest.mark.parametrize("name", ["t.jsonl", "t.json", "t.csv"])
def test_rows_are_not_held_as_python_objects(tmp_path, name, monkeypatch):
    monkeypatch.setattr(limits, "RUNS", 2)
    rows = [{"prompt": f"Task {index}", "answer": str(index)} for index in range(30_000)]
    source = written(tmp_path, name, table(rows) if name == "t.csv" else "\n".join(map(json.dumps, rows)))
    inputs(written(tmp_path, f"first-{name}", SAVED["lines.json" if name != "t.csv" else "clean.csv"]))
    tracemalloc.start()
    loaded = inputs(source)
    blocks = len(tracemalloc.take_snapshot().traces)
    tracemalloc.stop()
    assert (len(loaded.train_sets[0]), blocks < 5000) == (30_000, True)
