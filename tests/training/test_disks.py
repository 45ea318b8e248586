"""A disk that fills, and a folder that is deleted, in the middle of a write."""

import shutil

import pytest
import torch
from full_disk import files_of_at_most
from safetensors.torch import save_file
from whole_runs import changed, column, low_share, train

import skerry
from skerry.training.checkpoints import Checkpoints, atomic_folder


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.fixture
def project(project):
    return changed(project, agent={"reward": low_share}, debug=True, checkpoint={"every": 1, "keep": 1})


@pytest.mark.parametrize("size", [60_000, 120_000], ids=["the weights", "the optimizer"])
def test_a_checkpoint_that_does_not_fit_is_one_line_and_leaves_the_one_before(project, size):
    run = train(project, steps=1)
    before = names(run)
    with files_of_at_most(size), pytest.raises(skerry.RunError) as failure:
        train(project)
    assert f"Cannot write {run}/checkpoints/step-000002: File too large" in str(failure.value)
    assert "\n" not in str(failure.value)
    assert names(run) == before
    assert column(train(project), "step") == [1, 2]


def test_an_export_that_does_not_fit_is_one_line_and_the_same_command_writes_it(project):
    project = changed(project, steps=1, lora={"rank": 1, "targets": ["q_proj"]})
    with files_of_at_most(60_000), pytest.raises(skerry.RunError, match="run/model: File too large") as failure:
        train(project)
    assert "\n" not in str(failure.value)
    run = train(project)
    assert (run / "model/model.safetensors").exists()
    assert not [name for name in names(run) if "partial" in name]


def test_a_file_that_does_not_fit_leaves_the_old_one_and_nothing_else(tmp_path):
    from skerry.storage.atomic import write_atomically

    write_atomically(tmp_path / "file", "old")
    with files_of_at_most(10**5), pytest.raises(skerry.RunError, match="File too large"):
        write_atomically(tmp_path / "file", "new" * 10**5)
    assert (names(tmp_path), (tmp_path / "file").read_text()) == (["file"], "old")


def test_what_a_killed_run_left_half_written_is_cleared_away(tmp_path):
    for name in ("model.partial", "model.0123abcd.partial", "model.outgoing"):
        (tmp_path / name / "part").mkdir(parents=True)
    with atomic_folder(tmp_path / "model"):
        pass
    assert names(tmp_path) == ["model"]


def save_as_transformers_does(folder):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({"weight": torch.ones(1)}, folder / "model.safetensors")


@pytest.mark.parametrize("leave", [shutil.rmtree, lambda run: run.rename(run.with_name("moved"))], ids=["rm", "mv"])
def test_a_save_that_outlasts_its_folder_leaves_the_next_run_there_alone(tmp_path, leave):
    def export():
        with atomic_folder(run / "model") as folder:
            leave(run)
            (run / "model").mkdir(parents=True)
            (run / "model/theirs").touch()
            save_as_transformers_does(folder)

    run = tmp_path / "run"
    run.mkdir()
    with pytest.raises(skerry.RunError, match="run was deleted or moved"):
        export()
    assert names(run) == ["model", "model/theirs"]


def test_a_deleted_folder_is_not_made_again(tmp_path):
    def save(step):
        with checkpoints.writing(step, None, {}) as folder:
            shutil.rmtree(run)
            save_as_transformers_does(folder)

    run = tmp_path / "run"
    run.mkdir()
    checkpoints = Checkpoints(run / "checkpoints")
    for step in (1, 2):  # deleted during the save, and before it
        with pytest.raises(skerry.RunError, match="run was deleted or moved"):
            save(step)
        assert names(tmp_path) == []
