"""The 8-bit optimizer, activation checkpointing by need, and `skerry plan`."""

import pytest
import reference
import tiny
import torch
import transformers
from reference import assert_same, build_batch, group, packed_gradient, padded_gradient, random_groups, turn
from whole_runs import as_file, changed, column, low_share, train, weights

import skerry
from skerry import cli
from skerry.models.activations import Activations
from skerry.training import adam_8bit

QWEN3_8B = dict(
    vocab_size=151_936,
    hidden_size=4096,
    intermediate_size=12_288,
    num_hidden_layers=36,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    max_position_embeddings=40_960,
)


@pytest.fixture
def project(project, monkeypatch):
    monkeypatch.setattr("skerry.training.optimizer.LEAST_ELEMENTS", 1)
    monkeypatch.setitem(adam_8bit.PIECE, "cpu", 512)
    return changed(project, agent={"reward": low_share}, debug=True, optimizer={"state": "8bit"})


@pytest.mark.usefixtures("project")
def test_8_bit_adam_moves_the_weights_as_adam_does(model_of, device):
    def change(state):
        trainer = reference.trainer(model_of("qwen3"), device=device, optimizer={"state": state, "weight_decay": 0.1})
        before = torch.cat([weight.flatten() for _, weight in trainer.weights()])
        for seed in range(10):
            trainer.step(build_batch(random_groups(seed)), 1e-4)
        return torch.cat([weight.flatten() for _, weight in trainer.weights()]) - before

    exact, rounded = change("fp32"), change("8bit")
    assert 0 < (rounded - exact).norm() < 0.1 * exact.norm()


def test_a_run_with_8_bit_adam_resumes_to_the_same_bits_and_may_change_to_fp32_and_back(project, tmp_path, device):
    project = changed(project, device=device)
    unbroken = train(project, steps=4, output=str(tmp_path / "unbroken"))
    train(project, steps=2)
    if device == "cpu":
        assert weights(train(project, steps=4)) == weights(unbroken)

    project = changed(project, output=str(tmp_path / "changed"))
    for steps, state in enumerate(["8bit", "fp32", "8bit"], 2):
        run = train(project, steps=steps, optimizer={"state": state})
    assert column(run, "train/grad_norm") == pytest.approx(column(unbroken, "train/grad_norm"), rel=0.02)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.usefixtures("short_prefixes")
def test_activation_checkpointing_comes_on_only_for_a_sample_that_needs_it(family, model_of, monkeypatch):
    trainer = reference.trainer(model_of(family))
    monkeypatch.setattr("skerry.models.activations.ROOM_STEP", 1)
    monkeypatch.setattr("skerry.models.activations.USABLE_SHARE", 1)
    monkeypatch.setattr(Activations, "_fixed_bytes", lambda *_: 0)
    for_100_tokens = Activations(trainer.policy.trainable).bytes(100, recomputes=False)
    monkeypatch.setattr("skerry.training.models.free_bytes", lambda *_, **__: for_100_tokens)

    for length, is_needed in [(60, False), (120, True), (60, False)]:
        groups = [group(*[(reply, [turn([5] * length, [reply] * 20)]) for reply in range(6)])]
        packs = [packed for packed, _ in trainer.pack(build_batch(groups))]
        assert {packed.recomputes for packed in packs} == {is_needed}
        assert is_needed or max(packed.tree.size for packed in packs) <= 100
        assert_same(packed_gradient(trainer, groups), padded_gradient(model_of(family), groups))


@pytest.fixture
def qwen3_8b(project, tmp_path):
    """Settings whose model has a config, but no weights and no tokenizer."""
    transformers.Qwen3Config(**QWEN3_8B).save_pretrained(tmp_path / "8b")
    return {"model": str(tmp_path / "8b"), "output": project["output"], "rollout": {"max_context_tokens": 4096}}


def test_plan_finds_settings_for_8b_in_24_gb_and_those_then_fit(qwen3_8b, capsys):
    command = ["plan", as_file(qwen3_8b), "--gpu-memory", "24", "--gpus", "1"]
    assert cli.main(command) == 1
    report = capsys.readouterr().out
    assert "sequences of up to 4,096 tokens" in report
    assert float(report.partition("weights")[2].split()[0]) == pytest.approx(4 * 8.19e9 / 2**30, abs=0.1)

    ways = [line.split() for line in report.splitlines() if line.startswith("  --")]
    assert any("--lora.rank" in flags for flags in ways)
    for flags in ways:
        assert cli.main(command + flags) == 0
    assert "It fits" in capsys.readouterr().out


def test_plan_uses_more_gpus_or_shorter_sequences_and_says_when_nothing_helps(qwen3_8b):
    assert skerry.plan(qwen3_8b, gpu_memory=80, gpus=8).ways[0].settings == {"trainer.processes": 8}
    long = changed(qwen3_8b, rollout={"max_context_tokens": 40_000}, lora={"rank": 16})
    (way,) = skerry.plan(long, gpu_memory=16).ways
    assert way.settings["lora.base"] == "4bit"
    assert way.settings["rollout.max_context_tokens"] < 40_000
    assert "no setting makes it" in str(skerry.plan(long, gpu_memory=4, tokens=600))


def test_plan_loses_no_way_to_more_gpus_and_counts_an_engine_that_has_its_own(qwen3_8b):
    lora = changed(qwen3_8b, lora={"rank": 16})
    assert {"lora.base": "4bit"} in [way.settings for way in skerry.plan(lora, gpu_memory=16, gpus=2).ways]
    partitioned = skerry.plan(changed(lora, engine={"placement": "partitioned"}), gpu_memory=24)
    assert partitioned.ways[0].settings == {"engine.placement": "colocated"}

    served = skerry.plan(changed(lora, lora={"base": "4bit"}, engine={"backend": "vllm"}), gpu_memory=16, gpus=2)
    assert served.estimate.total < served.device_bytes
    assert not served.fits
    assert "The engine needs at least" in str(served)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu-memory 0", "--gpu-memory must be a number above 0"),
        ("--gpu-memory lots", "invalid float value"),
        ("--gpu-memory 24 --gpus 1 --trainer.processes 2", "but --gpus is 1"),
    ],
)
def test_plan_refuses_impossible_hardware(qwen3_8b, flags, message, capsys):
    assert cli.main(["plan", as_file(qwen3_8b), *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "nemotron_h", "qwen3_5_vision"])
def test_plan_counts_the_weights_of_any_family(family, model_of):
    sees = family in tiny.SEEING
    plan = skerry.plan({"model": model_of(family), "device": "cpu", "vision": sees or None})
    assert plan.fits
    assert plan.estimate.parts["weights"] == sum(weight.nbytes for weight in tiny.plain(model_of(family)).parameters())
