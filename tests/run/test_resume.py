"""Checkpoints, and going on from them."""

import asyncio
import errno
import os
import shutil
import signal
from pathlib import Path

import filelock
import pytest
from whole_runs import changed, column, events, low_share, notices, train, trained_answers, weights, write_tasks

import skerry
from skerry.errors import Interrupted


@pytest.fixture
def project(project):
    return changed(project, agent={"reward": low_share}, debug=True)


def saved(run):
    return sorted(path.name for path in Path(run, "checkpoints").iterdir())


def stopping(after_step=None, number=signal.SIGTERM, unfinished=2):
    """An agent section whose reward sends this process a signal, and leaves some of that step's groups unfinished."""
    held = []
    stop = {"step": after_step, "signal": number, "groups": unfinished}  # state, so that it stays the same reward

    async def reward(completions, trainer_state):
        if trainer_state.global_step == stop["step"] and len(held) < stop["groups"]:
            held.append(asyncio.Event())
            if len(held) == stop["groups"]:
                os.kill(os.getpid(), stop["signal"])
            await held[-1].wait()
        return [await low_share(completion) for completion in completions]

    return {"reward": reward}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_same_command_ends_as_an_unbroken_run_does(project, tmp_path, number):
    project = changed(project, steps=4, agent=stopping())
    with pytest.raises(Interrupted) as stop:
        train(project, agent=stopping(2, number))
    assert (stop.value.exit_code, saved(project["output"])) == (128 + number, ["step-000002"])
    run, unbroken = train(project), train(project, output=str(tmp_path / "unbroken"))
    assert column(run, "step") == [1, 2, 3, 4]
    assert trained_answers(run) == trained_answers(unbroken)
    assert weights(run) == weights(unbroken)


def test_a_stop_in_the_middle_of_a_step_keeps_its_finished_groups_and_their_order(project):
    project = changed(project, steps=3, data={"shuffle": False}, agent=stopping())
    with pytest.raises(Interrupted):
        train(project, agent=stopping(2, unfinished=1))
    assert events(train(project), "step_trained")[-1]["groups"] == ["4.0-r1", "5.0"]


@pytest.mark.parametrize(("rows", "groups_per_step", "pause"), [(4, 2, 2), (5, 2, 2), (5, 2, 3), (3, 8, 1)])
def test_a_resume_keeps_the_order_of_tasks_and_the_weights(project, tmp_path, rows, groups_per_step, pause):
    write_tasks(project["data"]["train"], "abcde"[:rows])
    project = changed(project, steps=5, rollout={"groups_per_step": groups_per_step})
    train(project, steps=pause)
    run, unbroken = train(project), train(project, output=str(tmp_path / "unbroken"))
    assert trained_answers(run) == trained_answers(unbroken)
    assert len(trained_answers(run)) == 5 * groups_per_step
    assert weights(run) == weights(unbroken)


def test_schedule_reference_and_versions_go_on_as_without_the_restart(project, tmp_path):
    algorithm = {"updates_per_step": 2, "kl_loss_coef": 0.1}
    project = changed(project, steps=6, optimizer={"schedule": "cosine"}, algorithm=algorithm, agent=stopping())
    with pytest.raises(Interrupted):
        train(project, agent=stopping(3))
    run, unbroken = train(project), train(project, output=str(tmp_path / "unbroken"))
    assert column(run, "train/lr") == pytest.approx([1e-3 * r for r in (1, 0.933, 0.75, 0.5, 0.25, 0.067)], rel=1e-3)
    for name in ("train/lr", "train/kl", "rollout/staleness/max"):
        assert column(run, name) == column(unbroken, name)
    assert weights(run) == weights(unbroken)


def test_finished_groups_that_wait_in_a_checkpoint_are_trained_without_being_played_again(project):
    project = changed(project, steps=4, rollout={"max_staleness": 2}, checkpoint={"every": 1, "keep": 4})
    run = train(project)
    for later in ("checkpoints/step-000002", "checkpoints/step-000003", "checkpoints/step-000004", "model"):
        shutil.rmtree(run / later)
    trained = [event["groups"] for event in events(train(project), "step_trained")]
    assert trained == [["0.0", "1.0"], ["2.0", "3.0"], ["4.0", "5.0"], ["6.0-r1", "7.0-r1"]]
    assert max(column(run, "rollout/staleness/max")) <= 2


def test_the_old_checkpoint_survives_a_disk_that_fills_during_the_next(project, monkeypatch):
    def fill_up(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    project = changed(project, checkpoint={"every": 1, "keep": 1})
    train(project, steps=1)
    with monkeypatch.context() as patch:
        patch.setattr("skerry.training.manifest.write", fill_up)
        with pytest.raises(skerry.RunError, match=r"step 2 could not be written.*No space left"):
            train(project, steps=3)
    assert saved(project["output"]) == ["step-000001"]
    run = train(project, steps=3)
    assert (column(run, "step"), saved(run)) == ([1, 2, 3], ["step-000003"])


@pytest.mark.parametrize("file", ["model.safetensors", "trainer-00000-00000.safetensors", "state.json"])
def test_a_truncated_checkpoint_is_passed_over_and_the_user_is_told(project, tmp_path, file):
    run = train(project, checkpoint={"every": 1})
    os.truncate(run / "checkpoints/step-000002" / file, 100)
    train(project, steps=3)
    assert "step-000002 is damaged" in notices(run)
    assert "Resuming after step 1" in notices(run)
    assert column(run, "step") == [1, 2, 3]
    assert skerry.audit(run)["groups"] == {"started": 8, "trained": 6, "pending": 0, "dropped": {"interrupted": 2}}
    assert weights(run) == weights(train(project, steps=3, output=str(tmp_path / "unbroken")))


def test_the_newest_checkpoints_and_the_best_are_kept(project):
    async def best_after_two(completions, trainer_state):
        return [await low_share(completion) + 9 * (trainer_state.global_step == 2) for completion in completions]

    settings = {"data": {"eval": project["data"]["train"]}, "eval": {"every": 1}, "checkpoint": {"every": 1}}
    run = train(project, steps=6, agent={"reward": best_after_two}, **settings)
    assert saved(run) == ["step-000002", "step-000005", "step-000006"]


def test_a_torn_last_line_harms_neither_reports_nor_a_resume(project):
    run = train(project)
    for name in ("events.jsonl", "episodes/train.jsonl"):
        with (run / name).open("a") as log:
            log.write('{"event": "step_tra')
    assert column(run, "step") == [1, 2]
    train(project, steps=3)
    assert (column(run, "step"), len(list(skerry.episodes(run)))) == ([1, 2, 3], 24)


def test_a_finished_run_is_left_alone_and_more_epochs_extend_it(project):
    del project["steps"]
    run = train(project, rollout={"groups_per_step": 3})
    event_log = (run / "events.jsonl").read_bytes()
    assert (train(project, rollout={"groups_per_step": 3}) / "events.jsonl").read_bytes() == event_log
    assert sorted(trained_answers(run)) == list(range(8))
    train(project, epochs=2, rollout={"groups_per_step": 3})
    assert sorted(trained_answers(run)) == sorted([*range(8)] * 2)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"seed": 1}, r"seed has changed \(it was 0\)"),
        ({"data": {"shuffle": False}}, "data.shuffle"),
        ({"lora": {"rank": 2}}, "lora.rank"),
        ({}, "data.train"),
    ],
)
def test_a_change_that_would_corrupt_the_run_is_refused_by_name_and_touches_nothing(project, change, name):
    run = train(project, steps=1)
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    if not change:
        write_tasks(project["data"]["train"], "other")
    with pytest.raises(skerry.UsageError, match=name):
        train(project, **change)
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


def test_a_run_resumes_after_it_was_moved_and_with_settings_that_may_change(project, tmp_path):
    moved = shutil.move(train(project), tmp_path / "moved")
    data = {"train": shutil.move(project["data"]["train"], tmp_path / "renamed.jsonl")}
    train(project, steps=3, output=moved, data=data, optimizer={"lr": 0.5}, trainer={"micro_batch_tokens": 9})
    assert column(moved, "train/lr") == [1e-3, 1e-3, 0.5]


def test_two_runs_cannot_write_one_folder(project):
    with filelock.FileLock(Path(project["output"], ".lock")), pytest.raises(skerry.UsageError, match="another run"):
        train(project)


def test_a_folder_that_holds_something_else_is_not_overwritten(project):
    Path(project["output"], "model").mkdir(parents=True)
    with pytest.raises(skerry.UsageError, match="its model would be overwritten"):
        train(project)
