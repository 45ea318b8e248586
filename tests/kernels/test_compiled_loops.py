"""The compiled CPU loops against plain torch in fp64, and against each model's own forward."""

import functools
import os
import random
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import reference
import tiny
import torch
from engine_steps import assert_own_logprobs, drain, engine_core, requests, trainer_logprobs
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_same, packed_gradient, padded_gradient, random_groups
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from skerry.attention import loop_decode
from skerry.attention.interface import KVCache, Scoring
from skerry.attention.prefix_tree import PrefixTree, tree_order
from skerry.attention.tree import TreeAttention
from skerry.kernels import choice, decode_loops, row_loops
from skerry.kernels.choice import Kernels
from skerry.models.layer import Rotate
from skerry.training.packing import PREFIX_SAVING

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the loops run on Linux alone")
cached_trainer = functools.cache(reference.trainer)
DTYPES = st.sampled_from([torch.float32, torch.bfloat16])


@pytest.fixture(autouse=True)
def tiny_models_too_on_several_threads(monkeypatch):
    monkeypatch.setattr(choice, "LEAST_WIDTH", 1)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def wide_model_of(tmp_path_factory):
    """With heads that fill a tile."""
    return functools.cache(lambda family: tiny.save(tmp_path_factory.mktemp(family), family, head_dim=16))


def assert_close_both_ways(function, plain, inputs):
    """Values and gradients. In bf16 only the results are rounded."""
    inputs, exact = [x.requires_grad_() for x in inputs], [x.detach().double().requires_grad_() for x in inputs]
    actual, expected = function(*inputs), plain(*exact)
    grad, tolerance = torch.randn_like(actual), 1e-5 if actual.dtype == torch.float32 else 2e-2
    results = [actual, *torch.autograd.grad(actual, inputs, grad)]
    for result, right in zip(results, [expected, *torch.autograd.grad(expected, exact, grad.double())], strict=True):
        assert (result - right).abs().max() <= tolerance * max(1, right.abs().max())


@settings(max_examples=60)
@given(rows=st.integers(0, 40), inputs=st.integers(1, 70), outputs=st.integers(1, 110))
def test_a_streamed_product_is_the_plain_one_for_any_shape(rows, inputs, outputs):
    torch.manual_seed(0)
    x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs)
    (product,) = decode_loops.linears(x, [(weight.numpy(), None)])
    assert torch.allclose(product.double(), x.double() @ weight.double().T, atol=2e-5)


@settings(max_examples=30)
@given(rows=st.integers(1, 50), width=st.integers(2, 90), spread=st.sampled_from([1e-3, 1, 200]), dtype=DTYPES)
def test_norm_and_gate_are_the_plain_ones(rows, width, spread, dtype):
    torch.manual_seed(0)
    x, other, functional = torch.randn(rows, width) * spread, torch.randn(rows, width), torch.nn.functional
    assert_close_both_ways(
        lambda x, weight: row_loops.rms_norm(x, weight, 1e-5),
        lambda x, weight: functional.rms_norm(x, [width], weight, 1e-5),
        [x.clone(), other[0].clone()],
    )
    gated = row_loops.swiglu
    assert_close_both_ways(gated, lambda gate, up: functional.silu(gate) * up, [x.to(dtype), other.to(dtype)])


@settings(max_examples=20)
@given(rows=st.integers(1, 40), half=st.integers(1, 40), dtype=DTYPES)
def test_rotation_is_that_of_transformers(rows, half, dtype):
    torch.manual_seed(0)
    angles = (torch.rand(1, rows, half) * 7).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()
    assert_close_both_ways(
        lambda query, key: torch.cat(Rotate.apply(row_loops, cos, sin, query, key), 1),
        lambda query, key: torch.cat(apply_rotary_pos_emb(query, key, cos[0], sin[0]), 1),
        [torch.randn(rows, heads, 2 * half, dtype=dtype) for heads in (3, 1)],
    )


def test_a_frozen_norm_passes_the_same_gradient_on():
    torch.manual_seed(0)
    weight, plain = torch.randn(9), torch.nn.functional.rms_norm
    assert_close_both_ways(
        lambda x: row_loops.rms_norm(x, weight, 1e-5),
        lambda x: plain(x, [9], weight.double(), 1e-5),
        [torch.randn(20, 2, 9)],
    )


def test_bf16_results_are_rounded_as_torch_rounds_them():
    torch.manual_seed(0)
    gate, up = torch.randint(30, 250, (64, 64)).bfloat16(), torch.randn(64, 64).bfloat16()  # silu is exact there
    assert row_loops.swiglu(gate, up).equal(gate * up)


def test_exp_logits_are_right_to_the_last_bits_and_keep_a_nan():
    logits = torch.linspace(-100, 0, 100_000).view(4, -1)
    logits[3, 7], expected = torch.nan, logits.double().clamp(min=-50)
    exp_logits, totals, moments = row_loops.exp_logits_(logits, torch.zeros(4), -50)
    assert torch.allclose(exp_logits[:3].double(), expected[:3].exp(), rtol=2e-7, atol=0)
    assert torch.allclose(totals[:3].double(), expected[:3].exp().sum(1), rtol=1e-4, atol=0)
    assert torch.allclose(moments[:3].double(), (expected * expected.exp())[:3].sum(1), rtol=1e-4, atol=0)
    assert totals[3].isnan()


@settings(max_examples=80)
@given(
    seed=st.integers(0, 10**6),
    longest=st.sampled_from([1, 5, 150]),
    heads=st.sampled_from([(1, 1), (9, 3), (10, 2), (64, 1)]),
    dim=st.sampled_from([16, 48]),
    window=st.sampled_from([None, 1, 7, 120]),
    cached=st.sampled_from([0, 3, 110]),
    dtype=DTYPES,
)
def test_tree_attention_is_attention_under_the_mask_of_ancestors(seed, longest, heads, dim, window, cached, dtype):
    rng, sequences = random.Random(seed), [np.array([], int)]
    for branch in range(rng.randint(1, 5)):
        prefix = rng.choice(sequences)
        sequences.append(np.append(prefix[: rng.randint(0, len(prefix))], [branch] * rng.randint(1, longest)))
    tree = PrefixTree([sequences[1 + index] for index in tree_order(sequences[1:])])
    positions = torch.tensor(tree.positions())
    is_query, sees = positions >= min(cached, positions.max()), torch.zeros(len(positions), len(positions), dtype=bool)
    for path in tree.paths():
        sees[np.ix_(path, path)] = torch.ones(len(path), len(path), dtype=bool).tril()
    sees &= positions[:, None] - positions < (window or 10**6)

    def plain(*tensors):
        tensors = (x.transpose(0, 1) for x in tensors)
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*tensors, sees[is_query], scale=0.3, enable_gqa=True).transpose(0, 1)

    torch.manual_seed(seed)
    shapes = [(int(is_query.sum()), heads[0], dim), *2 * [(len(positions), heads[1], dim)]]
    attention = functools.partial(
        TreeAttention(tree, Kernels(attention="loops"), is_query.numpy()), scoring=Scoring(0.3, window)
    )
    with mock.patch("skerry.attention.dense_block.attend", side_effect=AssertionError("the tiles ran")):
        assert_close_both_ways(attention, plain, [torch.randn(shape, dtype=dtype) for shape in shapes])


@settings(max_examples=80)
@given(
    seed=st.integers(0, 10**6),
    rows=st.integers(1, 40),
    heads=st.sampled_from([(9, 3), (8, 1)]),
    window=st.sampled_from([None, 1, 7, 120]),
    shared_read=st.sampled_from([-256, 14]),
    dtype=DTYPES,
)
def test_decoding_attends_to_each_rows_own_path(seed, rows, heads, window, shared_read, dtype):
    """Rows may share nothing, and one may be a prefix of another."""
    rng, paths = random.Random(seed), [[]]
    free = rng.sample(range(150 * rows), 150 * rows)
    for _ in range(rows):
        prefix = rng.choice(paths)
        prefix = prefix[: rng.choice([0, len(prefix), rng.randint(0, len(prefix))])]
        paths.append(prefix + [free.pop() for _ in range(rng.choice([1, 5, 150]))])
    paths = [np.array(path) for path in paths[1:]]
    paths = [paths[index] for index in tree_order(paths)]
    torch.manual_seed(seed)
    query, cache = torch.randn(rows, heads[0], 16, dtype=dtype), torch.randn(2, 150 * rows, heads[1], 16, dtype=dtype)
    cache[:, free] = torch.nan
    with (
        mock.patch.object(loop_decode, "SHARED_READ", shared_read),
        mock.patch("skerry.attention.dense_block.attend", side_effect=AssertionError("the gathers ran")),
    ):
        actual = loop_decode.LoopDecodeAttention(paths)(query, KVCache(*cache), Scoring(0.3, window))
    for row, path in enumerate(paths):
        seen = cache[:, path[-(window or len(path)) :]].transpose(1, 2).double()
        attend = torch.nn.functional.scaled_dot_product_attention
        expected = attend(query[row, :, None].double(), *seen, scale=0.3, enable_gqa=True)[:, 0]
        assert (actual[row] - expected).abs().max() <= (1e-5 if dtype == torch.float32 else 2e-2)


@settings(max_examples=40)
@given(
    family=st.sampled_from(["llama", "qwen2", "qwen3", "gemma3", "gpt_oss", "qwen3_5"]),
    seed=st.integers(0, 10**6),
    longest=st.sampled_from([1, 12, 80]),
    budget=st.integers(1, 600),
    prefix_saving=st.sampled_from([1, 10**6]),
    recomputes=st.booleans(),
)
def test_the_gradient_is_the_padded_one(wide_model_of, family, seed, longest, budget, prefix_saving, recomputes):
    groups = random_groups(seed, longest=longest)
    trainer = cached_trainer(wide_model_of(family), activation_checkpointing=recomputes)
    assert trainer.policy.shares_prefixes, trainer.policy.why_unshared
    assert trainer.policy.kernels.attention == "loops", trainer.policy.why_plain
    with mock.patch.dict(PREFIX_SAVING, cpu=prefix_saving):
        assert_same(packed_gradient(trainer, groups, budget), padded_gradient(wide_model_of(family), groups))


@settings(max_examples=30)
@given(
    family=st.sampled_from(["llama", "qwen2", "gemma3", "gpt_oss", "qwen3_5", "nemotron_h"]),
    seed=st.integers(0, 10**6),
    prefill_tokens=st.integers(1, 60),
    streamed=st.sampled_from([4, 192]),
    shared_read=st.sampled_from([-256, 14]),
)
def test_sampled_logprobs_are_the_models_own(wide_model_of, family, seed, prefill_tokens, streamed, shared_read):
    with (
        mock.patch.object(loop_decode, "SHARED_READ", shared_read),
        mock.patch("skerry.models.frozen_projections.STREAMED_ROWS", streamed),
    ):
        core = engine_core(wide_model_of(family), prefill_tokens=prefill_tokens)
        assert core.describe().why_unshared is None
        assert core._policy.kernels.decode_attention == "loops", core._policy.why_plain
        assert_own_logprobs(wide_model_of(family), drain(core, requests(seed), one_at_a_time=seed % 2))


def test_bf16_is_as_close_as_the_models_own_autocast_and_its_sampler_close_to_its_trainer(wide_model_of):
    folder, groups = wide_model_of("qwen3"), random_groups(4)
    trainer = reference.trainer(folder, precision="bf16")
    turns = drain(engine_core(folder, precision="bf16"), requests(2, temperature=1.0))
    gaps = [abs(a - b) for t in turns for a, b in zip(t.logprobs, trainer_logprobs(trainer, t, 1.0), strict=True)]
    assert sum(gaps) / len(gaps) < 0.03
    gradients = [
        packed_gradient(trainer, groups),
        *(padded_gradient(folder, groups, autocast=on) for on in (True, False)),
    ]
    actual, own, exact = (torch.cat([g.flatten() for g in each[2].values()]) for each in gradients)
    assert 0 < (actual - exact).norm() < 1.5 * (own - exact).norm()


def test_a_loop_is_compiled_once_a_machine_and_runs_where_nothing_can_be_kept(tmp_path):
    program = (
        "import torch, skerry.kernels.decode_loops as d; x = torch.ones(1, 5); "
        "print(d.linears(x, [(x.numpy(), None)])[0].item())"
    )

    def output(cache):
        numba = {"NUMBA_CACHE_DIR": str(cache), "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
        env = os.environ | numba | {"NUMBA_DEBUG_CACHE": "1"}
        return subprocess.run([sys.executable, "-c", program], env=env, check=True, capture_output=True).stdout.decode()

    (tmp_path / "file").touch()
    first, second, nowhere = output(tmp_path), output(tmp_path), output(tmp_path / "file/cache")
    assert "data saved" in first
    assert "data loaded" in second
    assert "data saved" not in second
    assert first.split()[-1] == second.split()[-1] == nowhere.strip() == "5.0"


def test_a_loop_gives_the_same_bits_just_after_compiling_as_from_the_cache(tmp_path):
    """Otherwise the first run on a machine would not resume to the same weights."""
    program = (
        "import numpy as np, skerry.kernels.decode_loops as d, torch; torch.manual_seed(0); x = torch.randn(40, 256); "
        "print(d.linears(x, [(x.numpy(), None)])[0].tolist()); x = x.view(40, 4, 64); "
        "print(d.attend(x[:1], x, x, 0.01, np.arange(40), np.array([0, 40]), None).tolist())"
    )
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first, second = (subprocess.check_output([sys.executable, "-c", program], env=env) for _ in range(2))
    assert first == second
