"""Runs that the first release wrote, in format 1: they give the same reports as then, and they resume."""

import json
import shutil
from pathlib import Path

import pytest
from whole_runs import column, trained_answers, weights

import skerry
from skerry import cli
from skerry.config import loading
from skerry.run.folder import write_settings
from skerry.run.inputs import Inputs

DATA = Path(__file__).parents[1] / "released/format-1"
PRINTED = json.loads((DATA / "printed.json").read_text())
RUNS = ["asynchronous", "lora", "critic", "sft", "holdout"]


@pytest.fixture
def released(tmp_path):
    """A copy of the project, with its runs."""
    return shutil.copytree(DATA / "project", tmp_path / "project")


def go_on(project, name, *flags, command="train"):
    """Resume the run, with its reward in this process."""
    assert cli.main([command, str(project / f"{name}.toml"), "--debug=true", *flags]) == 0
    assert skerry.audit(project / name)["problems"] == []
    return project / name


def assert_holds(found, printed):
    """Later releases may add fields and metrics."""
    assert len(found) == len(printed)
    assert [{key: new[key] for key in old} for new, old in zip(found, printed, strict=True)] == printed


@pytest.mark.parametrize("name", RUNS)
def test_reports_give_what_the_release_printed(name, tmp_path, capsys):
    run, printed = DATA / "project" / name, PRINTED[name]
    assert_holds(skerry.metrics(run), printed["metrics"])
    assert_holds([skerry.audit(run)], [printed["audit"]])
    assert_holds(list(skerry.episodes(run, tokens=True)), printed["episodes"])
    assert_holds(list(skerry.episodes(run, eval=True)), printed["evaluated"])
    assert cli.main(["dashboard", str(run), "--export", str(tmp_path / "page.html")]) == 0
    assert printed["episodes"][0]["group"] in (tmp_path / "page.html").read_text()
    assert capsys.readouterr().err == ""


def test_a_finished_pool_balances(tmp_path):
    folders = [DATA / "project/pool" / name for name in ("syncer", "a", "b")]
    assert_holds([skerry.audit(*folders)], [PRINTED["pool"]["audit"]])
    assert [skerry.audit(folder)["problems"] for folder in folders] == [[], [], []]
    assert cli.main(["dashboard", str(DATA / "project/pool"), "--export", str(tmp_path / "page.html")]) == 0


def test_a_finished_syncer_is_left_alone_unless_its_settings_differ(released, monkeypatch, capsys):
    monkeypatch.setenv("SKERRY_TOKEN", "0123456789abcdef")
    command = ["syncer", str(released / "pool.toml"), f"--output={released / 'pool/syncer'}"]
    write_settings(released / "pool/syncer", loading.load(released / "pool.toml"))  # the data has only the log
    assert cli.main(command) == 0
    assert cli.main([*command, "--optimizer.lr=0.5"]) == 2
    assert "optimizer.lr" in capsys.readouterr().err


def test_a_gold_answer_that_a_new_run_refuses_costs_a_released_run_only_its_task(project):
    rows = [{"prompt": "a", "answer": 1.0}, {"prompt": "b", "answer": float("nan")}]
    config = loading.load(project | {"data": {"train": rows}, "agent": {"reward": "exact"}})
    (tasks,) = Inputs(config, training=True, began_in_format_1=True).train_sets
    assert tasks.task(0, 0).problem is None
    assert "row 2" in tasks.task(1, 1).problem


def test_an_asynchronous_run_resumes_and_trains_each_task_once(released):
    run = go_on(released, "asynchronous")
    assert sorted(trained_answers(run)) == list(range(15))
    assert column(run, "step") == [0, 1, 2, 3, 4, 5]
    assert len(column(run, "eval/test")) == 6
    assert_holds(skerry.metrics(run)[:2], PRINTED["asynchronous"]["metrics"][:2])


def test_a_finished_lora_run_is_left_alone_and_can_be_extended(released):
    before = weights(released / "lora")
    assert weights(go_on(released, "lora")) == before
    run = go_on(released, "lora", "--steps=3")
    assert trained_answers(run) == list(range(9))
    assert weights(run) != before


def test_a_run_with_a_critic_that_two_ranks_saved_resumes_on_one(released):
    run = go_on(released, "critic", "--trainer.processes=1")
    assert trained_answers(run) == list(range(12))
    assert len(column(run, "train/critic/loss")) == 4


def test_a_supervised_run_can_be_extended(released):
    run = go_on(released, "sft", "--steps=4", command="sft")
    assert trained_answers(run) == list(range(8))
    losses = column(run, "eval/test-loss")
    assert losses == sorted(losses, reverse=True)


def test_a_run_keeps_the_rows_that_it_held_out(released):
    held_out = {episode["task"]["answer"] for episode in PRINTED["holdout"]["evaluated"]}
    go_on(released, "holdout", "--steps=3")
    run = go_on(released, "holdout", "--steps=4")
    assert sorted(trained_answers(run)) == sorted(set(range(16)) - held_out)
    assert {episode["task"]["answer"] for episode in skerry.episodes(run, eval=True)} == held_out


def test_a_replay_of_a_released_run_repeats_its_gradients(released):
    flags = [f"--replay={released / 'holdout'}", f"--output={released / 'again'}"]
    assert cli.main(["train", str(released / "holdout.toml"), *flags]) == 0
    assert column(released / "again", "train/grad_norm") == pytest.approx(
        column(released / "holdout", "train/grad_norm"), rel=1e-4
    )
