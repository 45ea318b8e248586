"""Tokens are drawn from the distribution that the settings describe."""

import collections
import random

import pytest
import tiny
import torch
from engine_steps import drain, engine_core

from skerry.engines.embedded.sampling import sample
from skerry.engines.embedded.sequence import Sequence
from skerry.engines.protocol import Request, Sampling

CONTEXT = [1, 2, 3]


@pytest.fixture(scope="module")
def core(model_of):
    return engine_core(model_of("llama"))


@pytest.fixture(scope="module")
def model(model_of):
    return tiny.plain(model_of("llama")).requires_grad_(False)


def next_logits(model, context):
    return model(torch.tensor([context])).logits[0, -1]


def test_tokens_are_drawn_as_often_as_their_probability(core, model):
    draws = 8000
    turns = drain(core, [Request([1, 2], Sampling(1, temperature=0.5), seed) for seed in range(draws)])

    counts = collections.Counter(turn.ids[0] for turn in turns)
    observed = torch.tensor([counts[token] for token in range(tiny.VOCAB)])
    expected = draws * (next_logits(model, [1, 2]) / 0.5).softmax(-1)
    is_common = expected > 5
    chi_square = ((observed - expected) ** 2 / expected)[is_common].sum()
    assert chi_square < 1.4 * is_common.sum()


@pytest.mark.parametrize("vocabulary", [5, 128, 1000])
def test_a_draw_falls_where_it_would_in_the_running_sum_of_the_whole_vocabulary(vocabulary, device):
    seeds = range(500)
    torch.manual_seed(0)
    logits = 3 * torch.randn(len(seeds), vocabulary)
    logits[:, 1::3] = -torch.inf
    logits[:, 128:384] = -torch.inf  # two whole blocks
    draws = torch.tensor([[random.Random(seed).random()] for seed in seeds], dtype=torch.float64)
    expected = torch.searchsorted(logits.double().softmax(-1).cumsum(-1), draws, right=True)

    sampled = sample(logits.to(device), [Sequence(Request([1], Sampling(1), seed)) for seed in seeds])

    assert [each.token for each in sampled] == expected.flatten().tolist()


def test_greedy_decoding_with_a_repetition_penalty_matches_transformers(core, model):
    generated = model.generate(torch.tensor([CONTEXT]), max_new_tokens=20, do_sample=False, repetition_penalty=1.5)
    expected = generated[0, len(CONTEXT) :].tolist()

    [turn] = drain(core, [Request(CONTEXT, Sampling(20, temperature=0.0, repetition_penalty=1.5), 0)])

    assert turn.ids[: len(expected)] == expected


def test_top_k_and_top_p_each_apply_to_their_own_requests_in_one_batch(core, model):
    probs, order = next_logits(model, CONTEXT).softmax(-1).sort(descending=True)
    nucleus = int((probs.cumsum(0) < 0.1).sum()) + 1
    top_k = [Request(CONTEXT, Sampling(1, top_k=3), seed) for seed in range(300)]
    top_p = [Request(CONTEXT, Sampling(1, top_p=0.1), seed) for seed in range(300)]

    tokens = [turn.ids[0] for turn in drain(core, top_k + top_p)]

    assert set(tokens[:300]) == set(order[:3].tolist())
    assert set(tokens[300:]) == set(order[:nucleus].tolist())
