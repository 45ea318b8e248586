"""Frozen weights: held once, in the compute type or in 4 bits, and read from checkpoints that come quantized."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import reference
import tiny
import torch
from reference import packed_gradient, random_groups, relative_error
from safetensors.torch import load_file, save_file
from whole_runs import changed, column, low_share, train

import skerry
from skerry.kernels import quantized
from skerry.models.builder import build_model
from skerry.models.loading import ModelSpec
from skerry.training.trainer import Trainer

GAP = "train/train_rollout_logprob_abs_diff"
WIDE = dict(hidden_size=64, intermediate_size=128, moe_intermediate_size=64, initializer_range=0.1)  # for 4-bit blocks
FOUR_BIT = {"rank": 4, "base": "4bit"}


@pytest.fixture
def project(project):
    return changed(project, agent={"reward": low_share}, debug=True, optimizer={"lr": 1e-2})


def with_random_adapter(trainer):
    torch.manual_seed(0)
    for _, factor in trainer.weights():
        factor.normal_(0, 0.05)
    return trainer


@pytest.mark.parametrize("lora", [{"rank": 4}, FOUR_BIT], ids=["bf16", "4bit"])
def test_the_trainer_the_engine_and_the_other_models_hold_one_copy(project, lora, tmp_path, monkeypatch):
    odd_width = 64 * 7  # by which its tensors are found
    folder = tiny.save(tmp_path / "wide", "qwen3", hidden_size=64, intermediate_size=odd_width, num_hidden_layers=1)
    found, step = {}, Trainer.optim_step

    def look(trainer, *arguments):
        for each in gc.get_objects():
            is_matrix = issubclass(type(each), torch.Tensor) and each.ndim == 2 and not each.is_meta
            if is_matrix and tuple(each.shape) in {(odd_width, 64), (odd_width, 32), (2 * odd_width, 64)}:
                found[each.untyped_storage().data_ptr()] = each.dtype
        return step(trainer, *arguments)

    gc.collect()
    monkeypatch.setattr(Trainer, "optim_step", look)
    algorithm = {"kl_loss_coef": 0.1, "estimator": "gae"} | ({} if "base" in lora else {"teacher": folder})
    train(project, model=folder, steps=1, precision="bf16", lora=lora, algorithm=algorithm)
    assert list(found.values()) == [torch.uint8 if "base" in lora else torch.bfloat16] * 2  # the gate's and up's


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_5", "qwen2_moe"])
def test_on_a_4_bit_base_the_gradient_is_that_of_peft_on_the_same_weights(family, tmp_path, monkeypatch, device):
    monkeypatch.setitem(quantized.PIECE_ELEMENTS, device, 64 * 24)
    folder = tiny.save(tmp_path / "model", family, **WIDE)
    lora = FOUR_BIT | {"experts": family in ("gpt_oss", "qwen2_moe")}
    trainer = reference.trainer(folder, lora=lora, device=device)
    trainer.export(tmp_path / "rounded", None, "fp32")
    rounded = tiny.plain(tmp_path / "rounded")
    for name, weight in tiny.plain(folder).named_parameters():
        error = (rounded.get_parameter(name) - weight).norm() / weight.norm()
        if name.endswith(("up_proj", "up_proj.weight")):
            assert 0.03 < error < 0.15
        elif ".layers." not in name or weight.ndim == 1:
            assert error == 0

    with_random_adapter(trainer).save_policy(tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(rounded, tmp_path / "adapter", is_trainable=True)
    groups = random_groups(1)
    expected = reference.padded_gradient(adapted.eval().get_base_model(), groups)
    actual = packed_gradient(trainer, groups)
    assert actual[:2] == pytest.approx(expected[:2], rel=1e-4, abs=1e-5)
    factors = [{name: each for name, each in result[2].items() if ".lora_" in name} for result in (actual, expected)]
    assert any(".experts." in name for name in factors[0]) == lora["experts"]
    assert relative_error(*factors) < 1e-4


@pytest.mark.parametrize(
    ("family", "lora", "settings"),
    [
        ("qwen3_5", FOUR_BIT, {}),
        ("gpt_oss", FOUR_BIT | {"experts": True}, {"algorithm": {"kl_loss_coef": 0.1}}),
        ("nemotron_h", {"rank": 4, "experts": True}, {"trainer": {"activation_checkpointing": True}}),
        ("qwen3_next", {"rank": 4, "experts": True}, {"trainer": {"freeze_router": True}}),
    ],
)
def test_the_engine_and_the_export_are_the_policy_through_a_resume(project, family, lora, settings, tmp_path, device):
    project = changed(
        project, model=tiny.save(tmp_path / "model", family, **WIDE), lora=lora, device=device, **settings
    )
    merged = tiny.plain(train(project, steps=2) / "model")
    run = train(project, steps=3)
    assert max(column(run, GAP)) < 1e-4
    for episode in skerry.episodes(run, step=3, tokens=True):
        (said,) = episode["turns"]
        expected = tiny.plain_logprobs(merged, said["context"], said["ids"]).tolist()
        assert said["logprobs"] == pytest.approx(expected, abs=1e-4)


def test_an_adapter_gets_the_base_that_it_was_trained_on_unless_another_is_named(project, tmp_path):
    project = changed(project, model=tiny.save(tmp_path / "model", **WIDE), data={"eval": project["data"]["train"]})
    run = train(project, lora=FOUR_BIT, eval={"group_size": 8})

    def score(**lora):
        settings = changed(project, lora={"adapter": str(run / "adapter"), **lora}, eval={"group_size": 8})
        return skerry.evaluate(settings)["eval/test"]

    assert score() == column(run, "eval/test")[-1] != score(base="full")


@pytest.mark.parametrize("lora", [None, {"rank": 4, "experts": True}], ids=["full", "lora"])
def test_experts_compute_in_the_runs_precision(lora, model_of, monkeypatch):
    trainer = reference.trainer(model_of("qwen2_moe"), precision="bf16", lora=lora)
    types, multiply = set(), torch.nn.functional.grouped_mm

    def noted(left, right, **options):
        types.update((left.dtype, right.dtype))
        return multiply(left, right, **options)

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", noted)
    packed_gradient(trainer, random_groups(0))
    assert types == {torch.bfloat16}


def test_files_that_hold_a_tied_head_twice_give_one_matrix(tmp_path):
    folder = tiny.save(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(
        tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, tmp_path / "model.safetensors"
    )
    model = build_model(ModelSpec(folder, is_frozen=True)).model
    assert model.lm_head.weight is model.model.embed_tokens.weight


def rewritten(folder, target, change, quantization):
    """A copy of a model whose tensors `change` has replaced."""
    tiny.tokenizer().save_pretrained(target)
    tensors = {}
    for name, tensor in load_file(Path(folder, "model.safetensors")).items():
        tensors |= change(name, tensor)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    config = json.loads(Path(folder, "config.json").read_text())
    (target / "config.json").write_text(
        json.dumps(config | ({"quantization_config": quantization} if quantization else {}))
    )
    return str(target)


def in_fp8(name, tensor):
    """The stored tensors, and the values that they stand for."""
    if not name.endswith("_proj.weight"):
        return {name: tensor}, {name: tensor}
    scales = 2.0 ** torch.randint(-10, -6, [size // 16 for size in tensor.shape], generator=torch.manual_seed(0))
    by_element = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
    codes = (tensor / by_element).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale_inv": scales}, {name: (codes.float() * by_element).to(tensor.dtype)}


def in_mxfp4(name, tensor):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: tensor}, {name: tensor}
    experts, inputs, outputs = tensor.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=torch.manual_seed(0))
    exponents = torch.randint(-6, -3, codes.shape[:3], generator=torch.manual_seed(1))
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([magnitudes, -magnitudes])[codes] * 2.0 ** exponents[..., None]
    blocks = codes[..., ::2] + 16 * codes[..., 1::2]
    stored = {f"{name}_blocks": blocks.to(torch.uint8), f"{name}_scales": (exponents + 127).to(torch.uint8)}
    return stored, {name: values.flatten(2).mT.contiguous().to(tensor.dtype)}


@pytest.mark.parametrize("lora", [{}, {"rank": 4}], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("family", "encode", "quantization"),
    [
        ("qwen3", in_fp8, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}),
        ("qwen2_moe", in_fp8, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}),
        ("gpt_oss", in_mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}),
    ],
    ids=["fp8", "fp8 experts", "mxfp4"],
)
def test_a_quantized_checkpoint_trains_as_its_values_do(project, family, encode, quantization, lora, tmp_path, device):
    source = tiny.save(tmp_path / "source", family, torch.bfloat16, **WIDE)
    stored = rewritten(source, tmp_path / "stored", lambda *each: encode(*each)[0], quantization)
    values = rewritten(source, tmp_path / "values", lambda *each: encode(*each)[1], None)
    project = changed(project, lora=lora, device=device, optimizer={"eps": 1e-4})

    train(project, model=stored, steps=1)
    actual = tiny.plain(train(project, model=stored, steps=2) / "model")
    expected = tiny.plain(train(project, model=values, steps=2, output=str(tmp_path / "plain")) / "model")
    assert not hasattr(actual.config, "quantization_config")
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("quantization", "name"),
    [({"load_in_4bit": True}, "bitsandbytes"), ({"quant_method": "awq"}, "awq"), ({"quant_method": "new"}, "new")],
)
def test_any_other_quantized_checkpoint_is_refused_by_name(project, quantization, name, tmp_path):
    folder = rewritten(project["model"], tmp_path / "stored", lambda *each: dict([each]), quantization)
    with pytest.raises(skerry.UsageError, match=f'is quantized by {name}.*lora.base = "4bit"'):
        train(project, model=folder)


def test_bitsandbytes_cannot_reach_the_hubs_kernels_as_it_is_imported(tmp_path):
    """It tries only on a CPU with bf16, so this imports that package at the same moment."""
    (tmp_path / "kernels.py").write_text("print('reached')")
    (tmp_path / "bitsandbytes").mkdir()
    (tmp_path / "bitsandbytes/functional.py").write_text(
        "try:\n import kernels\nexcept ImportError:\n print('kept out')"
    )
    program = "from skerry.kernels.quantized import bitsandbytes; bitsandbytes(); import kernels"
    (tmp_path / "bitsandbytes/__init__.py").touch()
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path).split() == [
        b"kept",
        b"out",
        b"reached",
    ]
