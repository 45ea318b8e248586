"""Checkpoints that a disk has damaged, or that someone else has prepared."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from whole_runs import changed, column, low_share, notices, train, weights

import skerry
from skerry import cli
from skerry.training.checkpoints import Checkpoints

RELEASED = Path(__file__).parents[1] / "released/format-1/project"


@pytest.fixture
def project(project):
    return changed(project, agent={"reward": low_share}, debug=True, checkpoint={"every": 1})


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "project")


class Payload:
    """Unpickling it makes a folder."""

    def __init__(self, mark):
        self.mark = str(mark)

    def __reduce__(self):
        return os.mkdir, (self.mark,)


def zero_the_middle(path, count=2**14):
    with path.open("r+b") as file:
        file.seek((path.stat().st_size - count) // 2)
        file.write(bytes(count))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def vouch_for(folder):
    """List the files of a format-1 checkpoint as they now are, as a forger would."""
    files = [path for path in folder.iterdir() if path.is_file() and path.name != "state.json"]
    edit_json(folder / "state.json", files={path.name: path.stat().st_size for path in files})


def stored(checkpoints, step):
    with checkpoints.writing(step, None, {"step": step}) as folder:
        (folder / "config.json").write_text("{}")
        shutil.copy(RELEASED / "model/model.safetensors", folder)


@pytest.mark.parametrize("place", [0, 1], ids=["the optimizer", "the weights"])
def test_zeros_inside_a_checkpoint_send_the_run_back_to_the_one_before(project, tmp_path, place):
    run = train(project)
    by_size = sorted((run / "checkpoints/step-000002").iterdir(), key=lambda path: -path.stat().st_size)
    zero_the_middle(by_size[place])
    train(project, steps=3)
    assert f"step-000002 is damaged ({by_size[place].name}" in notices(run)
    assert "Resuming after step 1" in notices(run)
    assert weights(run) == weights(train(project, steps=3, output=str(tmp_path / "unbroken")))


def test_one_changed_byte_in_any_file_is_found(project):
    folder = train(project, steps=1) / "checkpoints"
    for path in (folder / "step-000001").iterdir():
        whole = path.read_bytes()
        for at in range(len(whole) - 1, 0, -len(whole) // 7):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            assert Checkpoints(folder).newest is None, (path.name, at)
        path.write_bytes(whole)
    assert Checkpoints(folder).newest.step == 1


def test_only_the_checkpoints_that_a_resume_needs_are_read_and_pruning_keeps_a_sound_one(tmp_path):
    for step in (1, 2, 3, 4):
        stored(Checkpoints(tmp_path), step)
    for step in (1, 4):
        zero_the_middle(tmp_path / f"step-00000{step}/model.safetensors", 64)
    checkpoints = Checkpoints(tmp_path)
    assert [path.name for path in checkpoints.damaged] == ["step-000004"]
    checkpoints.set_aside_damaged()
    checkpoints.prune(1, ())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-000003", "step-000004.damaged"]


def test_a_checkpoint_that_the_user_deletes_in_mid_run_is_not_missed(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step in (1, 2, 3):
        stored(checkpoints, step)
    shutil.rmtree(tmp_path / "step-000002")
    checkpoints.prune(1, {1})
    assert [checkpoint.step for checkpoint in checkpoints.whole] == [1, 3]


@pytest.mark.parametrize(
    "change",
    [
        {"format": "1"},
        {"format": None},
        {"files": []},
        {"files": {"config.json": "9"}},
        {"files": {"../../config.toml": (RELEASED / "lora/config.toml").stat().st_size}},
        {"files": {"\0": 1}},
        {"score": "high"},
        {"state": []},
        {"state": {"tape_offset": "0"}},
        "[]",
        "null",
        "[" * 10**5,
    ],
    ids=lambda change: str(change)[:30],
)
def test_a_malformed_state_file_is_damage(tmp_path, change):
    folder = shutil.copytree(RELEASED / "lora", tmp_path / "lora") / "checkpoints/step-000002"
    if isinstance(change, str):
        (folder / "state.json").write_text(change)
    else:
        edit_json(folder / "state.json", **change)
    assert list(Checkpoints(folder.parent).damaged) == [folder]


def test_a_later_format_is_refused_and_not_set_aside(tmp_path):
    stored(Checkpoints(tmp_path), 1)
    edit_json(tmp_path / "step-000001/state.json", format=3)
    with pytest.raises(skerry.UsageError, match="needs a newer Skerry"):
        Checkpoints(tmp_path)


@pytest.mark.parametrize("file", ["__0_0.distcp", "__1_0.distcp", ".metadata"])
def test_zeros_in_torchs_part_of_a_released_checkpoint_are_found(released, file):
    folder = released / "critic/checkpoints/step-000002"
    zero_the_middle(folder / file, 2**12)
    assert file in Checkpoints(folder.parent).damaged[folder]


def test_a_pickle_in_a_released_checkpoint_is_never_run(released, tmp_path):
    folder = released / "critic/checkpoints/step-000002"
    (folder / ".metadata").write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    vouch_for(folder)
    code = cli.main(["train", str(released / "critic.toml"), "--debug=true", "--trainer.processes=1", "--steps=2"])
    assert not (tmp_path / "ran").exists()
    assert (code, "step-000002 is damaged" in notices(released / "critic")) == (0, True)


def test_a_pickle_in_place_of_a_released_tensor_is_never_run(released, tmp_path, capsys):
    folder = released / "lora/checkpoints/step-000002"
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    torch.save(Payload(tmp_path / "ran"), folder / "other.distcp")
    for place in metadata.storage_data.values():
        vars(place).update(relative_path="other.distcp", offset=0, length=(folder / "other.distcp").stat().st_size)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    vouch_for(folder)
    assert cli.main(["train", str(released / "lora.toml"), "--debug=true", "--steps=3"]) == 2
    assert "Weights only load failed" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("run", "removed", "file", "changes"),
    [
        ("lora", "adapter_model.safetensors", "adapter_config.json", {}),
        ("lora", None, "adapter_config.json", {"megatron_config": {"a": 1}, "megatron_core": "planted"}),
        ("lora", None, "adapter_config.json", {"peft_type": "XLORA"}),
        ("critic", "model.safetensors.index.json", "config.json", {}),
        ("critic", None, "model.safetensors.index.json", {"weight_map": {"lm_head.weight": "pytorch_model.bin"}}),
        ("critic", None, "config.json", {"transformers_weights": "adapter_model.bin"}),
        ("critic", None, "config.json", {"_attn_implementation_internal": "planted/kernel"}),
        ("critic", None, "config.json", {"text_config": {"experts_implementation": "planted/kernel"}}),
    ],
)
def test_a_checkpoint_that_points_a_loader_at_a_pickle_or_a_kernel_is_not_used(released, run, removed, file, changes):
    folder = released / run / "checkpoints/step-000002"
    for name in ("pytorch_model.bin", "adapter_model.bin"):
        torch.save({}, folder / name)
    if removed:
        (folder / removed).unlink()
    edit_json(folder / file, **changes)
    vouch_for(folder)
    assert list(Checkpoints(folder.parent).damaged) == [folder]


@pytest.mark.parametrize("lora", [{}, {"rank": 2}], ids=["full", "lora"])
def test_a_checkpoint_holds_no_pickle_and_code_planted_beside_it_is_ignored(project, tmp_path, lora):
    mark = tmp_path / "ran"
    model = shutil.copytree(project["model"], tmp_path / "model")
    edit_json(model / "config.json", auto_map={"AutoModelForCausalLM": "planted.Model", "AutoConfig": "planted.Config"})
    project = changed(project, model=str(model), lora=lora)
    folder = train(project, steps=1) / "checkpoints/step-000001"
    assert {path.suffix for path in folder.iterdir()} <= {".json", ".jinja", ".safetensors"}
    for name in ("pytorch_model.bin", "adapter_model.bin", ".metadata"):
        (folder / name).write_bytes(pickle.dumps(Payload(mark)))
    (folder / "custom_generate").mkdir()
    for name in ("planted.py", "custom_generate/generate.py"):
        (folder / name).write_text(f"import os; os.mkdir({str(mark)!r})")
    run = train(project)
    assert not mark.exists()
    assert ("Resuming after step 1" in notices(run), column(run, "step")) == (True, [1, 2])


def test_a_released_checkpoint_gives_the_tensors_that_torchs_own_reader_does(released, tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    from skerry.training import trainer_state
    from skerry.training.distributed.ranks import ALONE

    folder = released / "critic/checkpoints/step-000002"
    dcp_to_torch_save(folder, tmp_path / "expected")
    nested = torch.load(tmp_path / "expected")
    expected = {f"{model}.{key}": tensor for model, tensors in nested.items() for key, tensor in tensors.items()}
    found = {key: torch.full_like(tensor, 9) for key, tensor in expected.items()}
    assert trainer_state.load(found, folder, ALONE) == set(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    trainer_state.save(found, tmp_path, ALONE)
    torch.testing.assert_close(load_file(tmp_path / "trainer-00000-00000.safetensors"), expected, rtol=0, atol=0)
