"""Advantages, the loss and the optimizer."""

import math

import pytest
import reference
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import build_batch, gradient_of, group, random_groups, relative_error, turn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from skerry.algorithms.algorithm import Algorithm, LossInputs
from skerry.config import AlgorithmConfig, OptimizerConfig
from skerry.models import head
from skerry.training.optimizer import learning_rate


def weights_of(trainer):
    return {name: tensor.clone() for name, tensor in trainer.weights()}


def test_gradient_and_diagnostics_do_not_depend_on_the_split(model_of):
    settings = {"updates_per_step": 2, "kl_loss_coef": 0.1, "clip_ratio": [0.95, 1.05]}
    groups = [group((1, [turn([1, 2], [first])]), (0, [turn([1, 2], range(10, 19))])) for first in (3, 4)]
    results = []
    for budget in (1000, 1):
        trainer = reference.trainer(model_of("llama"), algorithm=settings, micro_batch_tokens=budget)
        report = trainer.step(build_batch(groups, **settings), lr=1e-3)
        results.append((report, gradient_of(trainer.policy.model)))
    (whole, whole_gradient), (split, split_gradient) = results
    assert whole.packed_tokens < split.packed_tokens
    assert all(whole.token_sums[name] > 0 for name in ("pg_clipfrac", "kl", "entropy"))
    for name in ("token_sums", "losses", "grad_norms"):
        assert getattr(split, name) == pytest.approx(getattr(whole, name), rel=1e-4)
    assert relative_error(split_gradient, whole_gradient) < 1e-4


@pytest.mark.parametrize("estimator", ["grpo", "dr_grpo", "rloo", "reinforce_baseline", "reinforce"])
@given(st.floats(-1e9, 1e9) | st.just(0.35), st.integers(2, 64))
def test_equal_rewards_give_advantages_of_exactly_zero(estimator, reward, size):
    algorithm = Algorithm(AlgorithmConfig(estimator=estimator))
    batch = algorithm.build_batch([group(*[(reward, [turn([1], [2])])] * size)])
    assert algorithm.advantages(batch, None, None)[0].tolist() == [0.0] * size


def test_a_group_without_signal_is_skipped_but_stays_in_the_denominator(model_of):
    flat = group((0.35, [turn([1], [2, 3, 4])]), (0.35, [turn([1], [5, 6, 7])]))
    batch = build_batch([flat, group((1, [turn([8], [9])]), (0, [turn([8], [10])]))])
    assert batch.signal.round(4).tolist() == [0] * 6 + [0.7071, -0.7071]
    assert batch.weights.tolist() == [1 / 8] * 8
    assert reference.trainer(model_of("llama")).step(batch, 0.0).token_sums["tokens"] == 2


@pytest.mark.parametrize("log_ratio", [100.0, -100.0])
@pytest.mark.parametrize("other", ["sampler_logprobs", "old_logprobs", "reference_logprobs"])
@pytest.mark.parametrize("loss", ["ppo", "gspo", "cispo"])
@pytest.mark.parametrize("correction", ["token", "sequence"])
def test_a_huge_log_ratio_gives_finite_gradients_on_live_and_masked_tokens(log_ratio, other, loss, correction):
    logprobs = torch.full((3,), -150.0, requires_grad=True)
    given = dict.fromkeys(["sampler_logprobs", "old_logprobs"], logprobs.detach())
    given[other] = logprobs.detach() - log_ratio
    given |= {"episode_tokens": torch.full((3,), 3), "episode_log_ratio": 3 * (-150 - given["old_logprobs"])}
    if correction == "sequence":
        given["episode_log_correction"] = 3 * (given["old_logprobs"] - given["sampler_logprobs"])
    algorithm = Algorithm(AlgorithmConfig(kl_loss_coef=0.1, loss=loss, correction=correction))
    each, _ = algorithm.loss(logprobs, torch.zeros(3), LossInputs(torch.tensor([1.0, -1.0, -1.0]), **given))
    (each * torch.tensor([1.0, 1.0, 0.0])).sum().backward()
    assert each.isfinite().all()
    assert logprobs.grad.isfinite().all()
    assert logprobs.grad[2] == 0


def test_with_no_live_token_the_optimizer_rests(model_of):
    trainer = reference.trainer(model_of("llama"), optimizer={"weight_decay": 0.1})
    trainer.step(build_batch(random_groups(0)), lr=1e-3)
    before = weights_of(trainer)
    report = trainer.step(build_batch([group((1, [turn([1], [2])]), (1, [turn([1], [3])]))]), lr=1e-3)
    assert (report.losses, report.skipped_updates) == ([], 0)
    torch.testing.assert_close(weights_of(trainer), before, rtol=0, atol=0)


def test_a_step_that_is_not_finite_is_skipped_counted_and_leaves_no_trace(model_of):
    clean, upset = reference.trainer(model_of("llama")), reference.trainer(model_of("llama"))
    poisoned = group((1, [turn([1], [2], math.nan)]), (0, [turn([1], [3])]))
    assert upset.step(build_batch([poisoned]), lr=1e-3).skipped_updates == 1
    for trainer in (clean, upset):
        trainer.step(build_batch(random_groups(0)), lr=1e-3)
    torch.testing.assert_close(weights_of(upset), weights_of(clean), rtol=0, atol=0)


def test_small_updates_accumulate_on_a_bf16_checkpoint_and_reach_the_export(tmp_path):
    folder = tiny.save(tmp_path / "model", dtype=torch.bfloat16)
    trainer = reference.trainer(folder, precision="bf16")
    for _ in range(20):
        trainer.step(build_batch(random_groups(0)), lr=1e-6)
    trainer.export(tmp_path / "out", None, "fp32")
    before, after = (tiny.plain(path).model.layers[0].mlp.up_proj.weight for path in (folder, tmp_path / "out"))
    assert (after - before).abs().median().item() == pytest.approx(20e-6, rel=0.1)


class LiveMemory(TorchDispatchMode):
    """The most bytes that the results of operations held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if not tensor.is_sparse:
                storage = tensor.untyped_storage()
                self.live[torch.multiprocessing.reductions.StorageWeakRef(storage)] = storage.nbytes()
        self.live = {held: size for held, size in self.live.items() if not held.expired()}
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def test_memory_follows_the_chunk_size_in_both_passes(monkeypatch):
    monkeypatch.setattr(head, "KEPT_LOGITS", 2**21)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 2**20)
    layer, hidden = torch.nn.Linear(8, 150_000, bias=False), torch.randn(4000, 8, requires_grad=True)
    rows, targets = torch.arange(4000), torch.randint(150_000, (4000,))
    with LiveMemory() as memory:
        logprobs, _ = head.chunked_logprobs(hidden, layer, head.LogitTransform(), 1.0, rows, targets)
        logprobs.sum().backward()
    assert memory.peak < 4 * 4000 * 150_000 / 30
    few = hidden.detach()[:5].requires_grad_()
    layer(few).log_softmax(-1)[range(5), targets[:5]].sum().backward()
    torch.testing.assert_close(hidden.grad[:5], few.grad, rtol=1e-4, atol=1e-5)


def test_updates_equal_torchs_adamw_after_clipping(model_of):
    trainer = reference.trainer(model_of("llama"), optimizer={"weight_decay": 0.1, "max_grad_norm": 0.01})
    model = tiny.plain(model_of("llama"))
    by_decay = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
    adamw = torch.optim.AdamW(by_decay, lr=1e-2)
    for seed in range(3):
        gradient = reference.packed_gradient(trainer, random_groups(seed))[2]
        report = trainer.step(build_batch(random_groups(seed)), lr=1e-2)
        for name, parameter in model.named_parameters():
            parameter.grad = gradient[name]
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01).item()
        adamw.step()
        assert report.grad_norms == pytest.approx([norm], rel=1e-5)
        assert norm > 0.01
    torch.testing.assert_close(weights_of(trainer), dict(model.named_parameters()))


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1, 1, 1, 1]),
        ({"warmup_steps": 2}, [0.5, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "cosine", "warmup_steps": 1, "min_lr_ratio": 0.2}, [1, 1, 0.8, 0.4]),
    ],
)
def test_schedules(settings, rates):
    config = OptimizerConfig(lr=1.0, **settings)
    assert [learning_rate(config, step, 4) for step in (1, 2, 3, 4)] == pytest.approx(rates)
