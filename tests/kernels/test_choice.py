"""Which kernels a run takes, how it falls back, and what run.log says of that."""

import re
import subprocess
import sys

import pytest
import reference
import tiny
import torch
import transformers
from engine_steps import assert_own_logprobs, drain, engine_core, requests
from reference import assert_same, packed_gradient, padded_gradient, random_groups
from whole_runs import as_file, changed, column, low_share, notices, train

from skerry.kernels.choice import PLAIN_TORCH, choose_kernels

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the loops run on Linux alone")

GAP = "train/train_rollout_logprob_abs_diff"


@pytest.fixture
def project(project, wide_model):
    return changed(project, model=wide_model, agent={"reward": low_share}, debug=True)


def broken(*_):
    raise RuntimeError("an illegal instruction")


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])
def test_plain_torch_gives_the_same_gradient(wide_model, lora):
    own, plain = (reference.trainer(wide_model, lora=lora, kernels=kernels) for kernels in ("auto", "torch"))
    assert (own.policy.kernels.rows, own.policy.kernels.attention) == ("loops", "loops")
    assert plain.policy.kernels == PLAIN_TORCH
    assert plain.policy.shares_prefixes
    groups = random_groups(1, longest=40)
    assert_same(packed_gradient(plain, groups, budget=60), packed_gradient(own, groups, budget=60))


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2", "qwen3_next"])
def test_plain_torch_samples_from_the_models_own_distribution(family, model_of):
    assert_own_logprobs(model_of(family), drain(engine_core(model_of(family), kernels="torch"), requests(1)))


def test_a_run_on_plain_torch_never_imports_numba(project, tmp_path):
    config = as_file(project, kernels="torch", steps=1, agent={"reward": f"{tmp_path}/rewards.py:low_share"})
    program = f"import sys, skerry; skerry.train({config!r}); sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
    log = (tmp_path / "run/run.log").read_text()
    assert "policy, attention: plain torch, with prefixes shared" in log
    assert "compiled" not in log


def test_the_log_has_the_kernels_of_each_start_and_they_may_change(project):
    train(project, steps=1, algorithm={"estimator": "gae"})
    run = train(project, steps=2, algorithm={"estimator": "gae"}, kernels="torch")
    first, second = (run / "run.log").read_text().split("Finished after step 1.")
    for line in ("policy, attention", "critic, attention", "engine, decoding attention"):
        assert f"{line}: compiled CPU loops" in first
        assert f"{line}: plain torch" in second
    assert f"torch {torch.__version__.partition('+')[0]}" in first
    assert "Resuming after step 1." in second
    assert max(column(run, GAP)) < 1e-4


@pytest.mark.parametrize(
    ("kernel", "fault", "notice"),
    [
        ("row_loops._rms_norm_loop", broken, "it does not run packed: an illegal instruction"),
        ("tree_loops._backward", broken, "In the trainer, .* a backward pass raised an illegal instruction"),
        ("row_loops._RmsNorm.backward", lambda _, grad: (grad, grad[0], None), "a backward pass gave other results"),
        ("decode_loops.attend", broken, "In the engine, .* a decoding step raised an illegal instruction"),
        ("decode_loops.attend", lambda query, *_: query * 0, "a decoding step gave other results"),
    ],
)
def test_a_run_whose_kernel_fails_goes_on_in_plain_torch_and_says_so(project, monkeypatch, kernel, fault, notice):
    plain = train(project, steps=1, kernels="torch", output=f"{project['output']}-plain")
    monkeypatch.setattr(f"skerry.kernels.{kernel}", staticmethod(fault))
    run = train(project, steps=1)
    assert re.search(notice, notices(run))
    assert re.search(notice, (run / "run.log").read_text())
    assert column(run, GAP)[0] < 1e-4
    assert column(run, "train/grad_norm") == pytest.approx(column(plain, "train/grad_norm"), rel=1e-4)


def test_the_check_runs_in_the_runs_own_precision(wide_model, monkeypatch):
    from skerry.kernels import row_loops

    swiglu = row_loops.swiglu
    monkeypatch.setattr(
        row_loops, "swiglu", lambda gate, up: broken() if gate.dtype.itemsize == 2 else swiglu(gate, up)
    )
    assert reference.trainer(wide_model).policy.why_plain is None
    assert "illegal instruction" in reference.trainer(wide_model, precision="bf16").policy.why_plain
    assert "illegal instruction" in engine_core(wide_model, precision="bf16").describe().kernel_report.fallback


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_no_sound_model_falls_back(family, precision, model_of, device):
    folder = model_of(family)
    assert reference.trainer(folder, device=device, precision=precision).policy.why_plain is None
    assert engine_core(folder, device, precision).describe().kernel_report.fallback is None


def test_the_check_leaves_no_trace_in_the_first_gradient(wide_model):
    trainer = reference.trainer(wide_model)
    assert not any(parameter.grad.any() for parameter in trainer.policy.model.parameters())
    assert_same(packed_gradient(trainer, random_groups(2)), padded_gradient(wide_model, random_groups(2)))


@pytest.mark.parametrize(
    ("config", "dtype", "attention"),
    [
        (transformers.Qwen3Config(), torch.bfloat16, "flash"),
        (transformers.Qwen3Config(), torch.float32, "torch"),
        (transformers.Gemma2Config(), torch.bfloat16, "torch"),  # it caps its scores
        (transformers.DeepseekV3Config(), torch.bfloat16, "torch"),  # its values are narrower than its keys
    ],
)
def test_a_gpu_gets_flash_attention_where_that_applies(config, dtype, attention):
    assert choose_kernels("auto", torch.device("cuda"), dtype, config).attention == attention
    assert choose_kernels("torch", torch.device("cuda"), dtype, config) == PLAIN_TORCH
