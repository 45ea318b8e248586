"""LoRA against peft's own forward."""

import json
from pathlib import Path

import peft
import pytest
import reference
import tiny
import torch
from reference import build_batch, group, packed_gradient, random_groups, relative_error, token_logprobs, turn
from safetensors.torch import load_file
from whole_runs import changed, column, low_share, train

import skerry
from skerry.engines.embedded.scheduler import BatchScheduler
from skerry.models import loading

GAP = "train/train_rollout_logprob_abs_diff"


@pytest.fixture
def project(project):
    return changed(project, agent={"reward": low_share}, debug=True, lora={"rank": 4}, optimizer={"lr": 1e-2})


def adapter_of(folder, target, **settings):
    """One that peft made, and that changes the model."""
    torch.manual_seed(0)
    settings = {"r": 3, "target_modules": "all-linear", "init_lora_weights": False} | settings
    peft.get_peft_model(tiny.plain(folder), peft.LoraConfig(**settings)).save_pretrained(target)
    return str(target)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"lora_dropout": 0.5}),
        (
            "qwen2",
            {"target_modules": ["q_proj", "v_proj", "down_proj"], "use_rslora": True, "rank_pattern": {"q_proj": 2}},
        ),
        ("gemma2", {}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("bloom", {}),
    ],
)
@pytest.mark.parametrize("budget", [None, 30])
@pytest.mark.usefixtures("short_prefixes")
def test_values_and_gradients_are_pefts_own(family, settings, budget, model_of, tmp_path, device, monkeypatch):
    folder, groups = model_of(family), random_groups(1)
    adapter = adapter_of(folder, tmp_path, **settings)
    trainer = reference.trainer(folder, device=device, lora={"adapter": adapter})
    assert trainer.policy.shares_prefixes == (family in tiny.SHARING), trainer.policy.why_unshared
    actual, theirs = (
        packed_gradient(trainer, groups, budget),
        peft.PeftModel.from_pretrained(tiny.plain(folder), adapter, is_trainable=True),
    )
    monkeypatch.setattr(tiny, "plain", lambda _: theirs.eval().get_base_model())
    expected = reference.padded_gradient(folder, groups)
    assert actual[:2] == pytest.approx(expected[:2], rel=1e-4, abs=1e-5)
    assert relative_error(actual[2], expected[2]) < 1e-4


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "qwen2_moe", "qwen3_next"])
def test_the_engine_follows_the_adapter_and_both_exports_are_the_policy(project, family, model_of, device):
    run = train(project, model=model_of(family), device=device, steps=2)
    merged, adapted = (
        tiny.plain(run / "model"),
        peft.PeftModel.from_pretrained(tiny.plain(model_of(family)), run / "adapter"),
    )
    assert not any("lora" in name for name in merged.state_dict())
    train(project, model=model_of(family), device=device, steps=3)
    assert max(column(run, GAP)) < 1e-4
    for episode in skerry.episodes(run, step=3, tokens=True):
        (said,) = episode["turns"]
        for model, is_policy in ((merged, True), (adapted, True), (tiny.plain(model_of(family)), False)):
            expected = tiny.plain_logprobs(model, said["context"], said["ids"]).tolist()
            assert (said["logprobs"] == pytest.approx(expected, abs=1e-4)) == is_policy


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_100_updates_leave_a_bf16_base_as_it_was_and_kl_starts_at_0_on_its_adapter(tmp_path, precision, device):
    folder, probe = tiny.save(tmp_path / "base", dtype=torch.bfloat16), turn([1, 2, 3], [4, 5, 6, 7])
    algorithm = {"kl_loss_coef": 0.01, "epochs_per_step": 10}
    trainer = reference.trainer(folder, 1.0, device, precision, algorithm, lora={"rank": 4})
    groups = [group((1, [probe]), (0, [turn([1, 2, 3], [9])]))]
    for _ in range(10):
        report = trainer.step(build_batch(groups), 1e-4)
    assert report.token_sums["kl"] > 0
    base = {name.replace(".base_layer", ""): tensor for name, tensor in trainer.weights(frozen_too=True)}
    for name, stored in load_file(Path(folder, "model.safetensors")).items():
        assert torch.equal(base[name].float().cpu(), stored.float())
    trainer.export(tmp_path / "model", None, "fp32")
    trainer.save_policy(tmp_path / "adapter")
    again = reference.trainer(
        folder, 1.0, device, "fp32", {"kl_loss_coef": 0.01}, lora={"adapter": str(tmp_path / "adapter")}
    )
    exported, start = (
        tiny.plain_logprobs(tiny.plain(path), probe.context, probe.ids).tolist()
        for path in (tmp_path / "model", folder)
    )
    assert token_logprobs(again, groups)[0] == pytest.approx(exported, abs=1e-4)
    assert token_logprobs(trainer, groups)[0] == pytest.approx(exported, abs=1e-4 if precision == "fp32" else 0.05)
    assert sum(exported) > sum(start) + 1
    assert [again.step(build_batch(groups), 1e-3).token_sums["kl"] > 0 for _ in range(2)] == [False, True]


def test_the_reference_is_no_second_model_and_only_the_adapter_goes_to_the_engine(project, monkeypatch):
    loads, written, load_model, write = [], [], loading.load_model, BatchScheduler.load_weights
    monkeypatch.setattr(loading, "load_model", lambda spec, without: loads.append(spec) or load_model(spec, without))

    def load_weights(core, weights, **options):
        written.extend((core._version, name) for name, _ in weights)
        write(core, weights, **options)

    monkeypatch.setattr(BatchScheduler, "load_weights", load_weights)
    run = train(project, algorithm={"kl_loss_coef": 0.1})
    assert len(loads) == 2  # the engine's and the trainer's
    assert column(run, "train/kl")[0] == 0 < column(run, "train/kl")[1]
    sent = [name for version, name in written if version == 1]
    assert len(sent) == 2 * 7 * 2
    assert all(".lora_" in name for name in sent)
    assert not (run / "checkpoints/step-000002/model.safetensors").exists()


def test_a_partitioned_engine_makes_the_same_adapter_and_resumes_from_it(project):
    project = changed(project, engine={"placement": "partitioned"})
    train(project, steps=1)
    assert max(column(train(project, steps=3), GAP)) < 1e-4


def test_eval_scores_a_model_with_its_adapter(project):
    project = changed(project, data={"eval": project["data"]["train"]}, eval={"group_size": 4})
    run = train(project)
    before, after = column(run, "eval/test")
    assert skerry.evaluate(changed(project, lora={"adapter": str(run / "adapter")}))["eval/test"] == after != before


def test_a_vision_tower_gets_no_adapter(model_of, project):
    run = train(project, model=model_of("idefics3"), steps=1, vision=True)
    names = load_file(run / "adapter/adapter_model.safetensors")
    assert len(names) == 2 * 7 * 2
    assert all(".text_model." in name for name in names)
    assert tiny.plain(run / "model").config.vision_config


def test_the_default_rate_is_higher_for_an_adapter(project):
    del project["optimizer"]
    assert column(train(project, steps=1), "train/lr") == [1e-5]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "is not plain LoRA"),
        ({"target_modules": ["q_proj", "lm_head"]}, "changes more than"),
        ({"modules_to_save": ["norm"]}, "changes more than"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "changes more than"),
    ],
)
def test_an_adapter_that_the_fast_paths_would_get_wrong_is_refused(project, model_of, tmp_path, settings, message):
    adapter = adapter_of(model_of("qwen3"), tmp_path / "adapter", **settings)
    with pytest.raises(skerry.UsageError, match=message):
        train(project, model=model_of("qwen3"), lora={"adapter": adapter})


def test_wrong_names_are_refused(project, model_of, tmp_path):
    with pytest.raises(skerry.UsageError, match='Did you mean "q_proj"'):
        train(project, lora={"targets": ["qproj"]})
    with pytest.raises(skerry.UsageError, match="no router"):
        train(project, trainer={"freeze_router": True})
    adapter = adapter_of(project["model"], tmp_path / "adapter", target_modules=["q_proj"])
    with pytest.raises(skerry.UsageError, match=r"Give it as lora\.adapter"):
        train(project, model=adapter)
    with pytest.raises(skerry.UsageError, match="does not load as an adapter of this model"):
        train(project, model=model_of("qwen3"), lora={"adapter": adapter})
    config = Path(adapter, "adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"target_modules": ["q_proj", "v_proj"]}))
    with pytest.raises(skerry.UsageError, match="missing adapter keys"):
        train(project, lora={"adapter": adapter})
