"""A prefix that the trainer computes for the engine, and then trains on without computing it again."""

import numpy as np
import pytest
import reference
import tiny
import torch
from engine_steps import count_computed, drain, engine_core
from reference import group, packed_gradient, padded_gradient, relative_error, turn
from whole_runs import changed, column, low_share, train, write_tasks

from skerry.engines.protocol import Request, Sampling
from skerry.models.policy import Policy

GAP = "train/train_rollout_logprob_abs_diff"
SYSTEM = [index % 11 for index in range(300)]
GROUPS = [group(*[(reply, [turn([*SYSTEM, task, 9], [reply] * 3)]) for reply in (20, 21, 22)]) for task in (30, 31)]


@pytest.fixture
def project(project):
    return changed(project, data={"system": "Be brief. " * 30}, agent={"reward": low_share}, debug=True)


def prefilled(trainer, ids=SYSTEM):
    with torch.inference_mode():
        trainer.sender.prefiller(2**20)(np.array(ids), {})
    return trainer


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt2", "qwen3_5"])
@pytest.mark.parametrize("ids", [SYSTEM, SYSTEM[:-1], [*SYSTEM, 30], SYSTEM[::-1]], ids=range(4))
def test_the_gradient_has_the_same_bits_whatever_was_prefilled(family, ids, model_of):
    trainer = reference.trainer(model_of(family))
    expected, actual = packed_gradient(trainer, GROUPS)[2], packed_gradient(prefilled(trainer, ids), GROUPS)[2]
    assert all(torch.equal(actual[name], gradient) for name, gradient in expected.items())
    assert relative_error(actual, padded_gradient(model_of(family), GROUPS)[2]) < 1e-4


@pytest.mark.parametrize(
    ("algorithm", "lora"),
    [
        ({"epochs_per_step": 2}, None),
        ({"updates_per_step": 2, "loss": "gspo"}, None),
        ({"kl_loss_coef": 1.0}, {"rank": 2}),
    ],
)
def test_no_later_update_and_no_reference_takes_the_prefilled_work(algorithm, lora, model_of):
    reports = []
    for before_step in (prefilled, lambda trainer: trainer):
        torch.manual_seed(0)
        trainer = reference.trainer(model_of("llama"), algorithm=algorithm, lora=lora)
        reports.append([before_step(trainer).step(reference.build_batch(GROUPS, **algorithm), 1e-2) for _ in range(3)])
    assert reports[0] == reports[1]


def test_work_from_before_a_merge_of_islands_is_dropped(model_of):
    trainer = reference.trainer(model_of("llama"))
    trainer.base_weights.reset(None)
    trainer.step(reference.build_batch(GROUPS), 1e-2)
    prefilled(trainer).base_weights.reset(None)
    assert relative_error(packed_gradient(trainer, GROUPS)[2], padded_gradient(model_of("llama"), GROUPS)[2]) < 1e-4


@pytest.mark.parametrize(
    ("changes", "times"),
    [
        ({}, 3),
        ({"checkpoint": {"every": 1}, "lora": {"rank": 2}}, 3),
        ({"engine": {"cache_tokens": 360, "prefill_tokens": 50}}, 3),
        ({"trainer": {"activation_checkpointing": True}}, 6),
    ],
)
def test_a_run_computes_its_system_prompt_once_a_step(project, changes, times, monkeypatch):
    positions, inputs = [], Policy.inputs
    monkeypatch.setattr(Policy, "inputs", lambda *given: positions.extend(given[2]) or inputs(*given))
    run = train(project, steps=3, **changes)
    assert positions.count(200) == times
    assert max(column(run, GAP)) < 1e-4
    assert min(column(run, "train/grad_norm")) > 0


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "qwen2_moe", "qwen3_5", "granite"])
@pytest.mark.parametrize(("precision", "bound"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_the_engine_samples_on_from_the_trainers_keys_and_values(family, precision, bound, model_of):
    trainer = reference.trainer(model_of(family), precision=precision)
    core, sampling = engine_core(model_of(family), precision=precision), Sampling(20, is_for_training=True)
    core.load_weights(trainer.weights(), True, trainer.sender.prefiller(2**20))
    computed = count_computed(core)
    for each in drain(core, [Request([*SYSTEM, task, 9], sampling, task) for task in (30, 31)]):
        expected = tiny.plain_logprobs(tiny.plain(model_of(family)), each.context, each.ids)
        assert (torch.tensor(each.logprobs) - expected).abs().mean() < bound
    assert computed[0] == 4


@pytest.mark.parametrize("max_staleness", [0, 2])
def test_the_trainer_prefills_nothing_for_an_evaluation(project, max_staleness, tmp_path, monkeypatch):
    lengths, prefill = [], Policy.prefill
    monkeypatch.setattr(Policy, "prefill", lambda *given: lengths.append(len(given[1])) or prefill(*given))
    data = {"eval": write_tasks(tmp_path / "test.jsonl", ["A long document. " * 60])}
    run = train(project, steps=3, data=data, eval={"every": 1}, rollout={"max_staleness": max_staleness})
    assert 300 < max(lengths) < 400
    assert max(column(run, GAP)[: 1 if max_staleness else None]) < 1e-4
