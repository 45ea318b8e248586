"""The kernels and graphs that only a GPU has."""

import random

import numpy as np
import pytest
import tiny
import torch
from engine_steps import assert_own_logprobs, drain, engine_core, requests

from skerry.attention import flash
from skerry.attention.forest import Forest
from skerry.attention.gathered_decode import GatheredDecodeAttention
from skerry.attention.interface import KVCache, Scoring
from skerry.attention.paged_decode import PagedDecodeAttention
from skerry.attention.prefix_tree import PrefixTree, tree_order
from skerry.attention.tree import TreeAttention
from skerry.engines.embedded import graphs
from skerry.engines.protocol import Request, Sampling
from skerry.kernels.choice import Kernels
from skerry.kernels.torch_scan import Scan

pytestmark = pytest.mark.cuda


def random_tree(seed, longest, cached=0):
    rng, sequences = random.Random(seed), [[]]
    for _ in range(12):
        earlier = rng.choice(sequences)
        sequences.append(earlier[: rng.randint(0, len(earlier))] + rng.choices(range(50), k=rng.randint(1, longest)))
    arrays = [np.array(sequence) for sequence in {*map(tuple, sequences)} if len(sequence) > cached]
    return PrefixTree([arrays[index] for index in tree_order(arrays)])


def error(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("window", [None, 1, 7, 300])
@pytest.mark.parametrize(
    ("longest", "most_keys", "cached"), [(1, 2**18, 0), (40, 50, 3), (700, 2**18, 0), (700, 2000, 200)]
)
def test_flash_attention_equals_the_tiles_in_values_and_gradients(window, longest, most_keys, cached, monkeypatch):
    monkeypatch.setattr(flash, "MOST_KEYS", most_keys)
    tree, scoring = random_tree(longest, longest, cached), Scoring(0.2, window)
    is_query = tree.positions() >= cached
    torch.manual_seed(0)
    shapes = [(is_query.sum(), 6, 64), *[(len(is_query), 2, 64)] * 2, (is_query.sum(), 6, 64)]
    *tensors, grad = (torch.randn(shape, device="cuda").bfloat16() for shape in shapes)
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors]
        assert flash.applies(*inputs, scoring) == (dtype == torch.bfloat16)
        output = TreeAttention(tree, Kernels(attention="flash"), is_query)(*inputs, scoring)
        results.append([output, *torch.autograd.grad(output, inputs, grad.to(dtype))])
    for actual, expected in zip(*results, strict=True):
        # With a window of 1, queries and keys have no gradient but rounding.
        assert error(actual, expected) < 0.01 or (window == 1 and actual.abs().max() < 1e-3)


def test_flash_attention_equals_the_tiles_with_sinks_and_with_cached_nodes_between_queries():
    tree = random_tree(3, 200)
    is_query = tree.positions() // 50 != 1
    torch.manual_seed(0)
    shapes = [(is_query.sum(), 6, 64), *[(len(is_query), 2, 64)] * 2, (6,), (is_query.sum(), 6, 64)]
    *tensors, sinks, grad = (torch.randn(shape, device="cuda").bfloat16() for shape in shapes)
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors]
        own_sinks = sinks.float().requires_grad_()
        output = TreeAttention(tree, Kernels(attention="flash"), is_query)(*inputs, Scoring(0.2, 70, sinks=own_sinks))
        results.append([output, *torch.autograd.grad(output, [*inputs, own_sinks], grad.to(dtype))])
    for actual, expected in zip(*results, strict=True):
        assert error(actual, expected) < 0.02


@pytest.mark.parametrize("has_beta", [True, False], ids=["Gated DeltaNet", "Mamba2"])
def test_flash_linear_attention_equals_the_chunks_in_values_and_gradients(has_beta):
    pytest.importorskip("fla")
    parents = random_tree(2, 150).parents()
    count, ends = len(parents), np.array([10, len(parents) - 1])
    torch.manual_seed(0)
    query, key = torch.nn.functional.normalize(torch.randn(2, count, 2, 64), dim=-1)
    given = [query, key, torch.randn(count, 4, 64), -0.1 * torch.rand(count, 4), torch.rand(count, 4)]
    results = []
    for kernel in ("fla", "torch"):
        *inputs, beta, start = (each.cuda().requires_grad_() for each in [*given, given[2][:64].transpose(0, 1)[None]])
        forest = Forest(parents, ends, Kernels(scan=kernel), torch.device("cuda"))
        output, states = forest.scan(Scan(*inputs, beta if has_beta else None), start)
        grads = torch.autograd.grad(output.square().sum() + states.square().sum(), [*inputs, start])
        results.append([output, states, *grads])
    for actual, expected in zip(*results, strict=True):
        assert error(actual, expected) < 0.03


@pytest.mark.parametrize("scoring", [Scoring(0.2), Scoring(0.2, 70), Scoring(0.5, None, 2.0)])
@pytest.mark.parametrize(
    ("dtype", "dim", "bound"), [(torch.float32, 80, 1e-5), (torch.bfloat16, 128, 0.01), (torch.bfloat16, 256, 0.01)]
)
def test_the_decoding_kernel_equals_the_gathering_one(scoring, dtype, dim, bound):
    paths = list(random_tree(1, 900).paths())
    torch.manual_seed(0)
    cache = KVCache(*(torch.randn(max(map(max, paths)) + 1, 2, dim, device="cuda").to(dtype) for _ in range(2)))
    query, stops = torch.randn(len(paths), 6, dim, device="cuda").to(dtype), np.cumsum([0, *map(len, paths)])
    paged = PagedDecodeAttention(
        *(torch.as_tensor(part).cuda() for part in (np.concatenate(paths), stops[:-1], stops[1:]))
    )
    expected = GatheredDecodeAttention(paths)(query.float(), KVCache(*(part.float() for part in cache)), scoring)
    assert error(paged(query, cache, scoring), expected) < bound


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5", "lfm2"])
@pytest.mark.parametrize("cache_tokens", [300, 4096])
def test_a_graph_follows_rows_cache_and_weights_as_they_change(family, cache_tokens, model_of, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "LEAST_ROWS", 2)
    monkeypatch.setattr(graphs, "LEAST_SLOTS", 1)
    core, new = engine_core(model_of(family), "cuda", cache_tokens=cache_tokens), tiny.save(tmp_path, family, seed=1)
    asked = [*requests(3, count=20), Request([5], Sampling(150, 0.8), 0)]
    assert_own_logprobs(model_of(family), drain(core, asked))
    assert core._runner._graph._graph is not None
    core.load_weights(tiny.plain(new).requires_grad_(False).named_parameters())
    core.restart(1)
    assert_own_logprobs(new, drain(core, asked))


def test_a_model_that_waits_for_the_gpu_decodes_without_a_graph(tmp_path):
    folder = tiny.save(tmp_path, rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0})
    core = engine_core(folder, "cuda")
    assert_own_logprobs(folder, drain(core, requests(1)))
    assert core._runner._graph._graph is None


def test_without_triton_decoding_is_still_right(model_of, monkeypatch):
    monkeypatch.setattr("skerry.kernels.triton_decode._attend", None)
    core = engine_core(model_of("qwen2"), "cuda")
    assert "a decoding step raised" in core.describe().kernel_report.fallback
    assert_own_logprobs(model_of("qwen2"), drain(core, requests(1)))
