"""The embedded engine against each model's own forward."""

import asyncio
import collections
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import reference
import tiny
import torch
from engine_steps import assert_own_logprobs, batcher, count_computed, drain, requests, trainer_logprobs
from hypothesis import given, settings
from hypothesis import strategies as st

from skerry.attention import dense_block, gathered_decode
from skerry.engines.embedded.engine import EmbeddedEngine
from skerry.engines.embedded.sampling import Generation, sample
from skerry.engines.protocol import Request, Sampling
from skerry.engines.weights import Weights
from skerry.errors import RunError
from skerry.models.frozen_projections import PackedProjection
from skerry.workers.rpc import ThreadClient


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_sampler_and_trainer_agree_at_a_temperature(family, model_of, device):
    turns = drain(batcher(model_of(family), device), requests(1, temperature=0.5), one_at_a_time=True)
    trainer = reference.trainer(model_of(family), device=device)
    for turn in turns:
        assert turn.logprobs == pytest.approx(trainer_logprobs(trainer, turn, 0.5), abs=1e-4)
    if family != "longrope":
        assert_own_logprobs(model_of(family), turns, 0.5)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_sampler_and_trainer_are_close_in_bf16(family, model_of, device):
    turns = drain(batcher(model_of(family), device, "bf16"), requests(2, temperature=1.0))
    trainer = reference.trainer(model_of(family), device=device, precision="bf16")
    gaps = [abs(a - b) for t in turns for a, b in zip(t.logprobs, trainer_logprobs(trainer, t, 1.0), strict=True)]
    assert sum(gaps) / len(gaps) < 0.03


@settings(max_examples=40)
@given(
    family=st.sampled_from(["llama", "qwen2", "gemma2", "bloom"]),
    seed=st.integers(0, 10**6),
    cache_tokens=st.integers(54, 200),
    prefill_tokens=st.integers(1, 60),
    max_batch=st.integers(1, 12),
    one_at_a_time=st.booleans(),
    worth_sharing=st.sampled_from([1, 20, 256]),
    call_cost=st.sampled_from([0, 512]),
    fused=st.booleans(),
)
def test_logprobs_are_right_under_any_schedule_and_cache_size(
    model_of, family, seed, cache_tokens, prefill_tokens, max_batch, one_at_a_time, worth_sharing, call_cost, fused
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gathered_decode, "WORTH_SHARING", worth_sharing)
        patch.setattr(gathered_decode, "CALL_COST", call_cost)
        if not fused:
            patch.setattr(dense_block, "is_fused", lambda *_: False)
        core = batcher(model_of(family), cache_tokens=cache_tokens, prefill_tokens=prefill_tokens, max_batch=max_batch)
        turns = drain(core, requests(seed), one_at_a_time)
    assert [len(turn.ids) for turn in turns] == [request.sampling.max_new_tokens for request in requests(seed)]
    assert_own_logprobs(model_of(family), turns)


@pytest.mark.parametrize("bias", [False, True])
def test_a_matrix_packed_in_pieces_gives_the_same_product(bias):
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(16, 100, bias).requires_grad_(False), torch.randn(1, 5, 16)
    assert torch.allclose(PackedProjection([linear], piece_rows=48).linear(x), linear(x), atol=1e-5)


def test_a_seed_gives_the_same_tokens_whatever_runs_beside_it(model_of):
    together = drain(batcher(model_of("llama")), requests(3))
    alone = drain(batcher(model_of("llama"), max_batch=1), requests(3))
    assert [turn.ids for turn in together] == [turn.ids for turn in alone]
    assert len({tuple(turn.ids) for turn in together}) == len(together)


def test_prefixes_are_computed_once_within_and_across_groups_and_turns(model_of):
    core = batcher(model_of("llama"))
    computed, system = count_computed(core), list(range(100))
    first = drain(core, [Request([*system, task, 9], Sampling(1), seed) for task in (1, 2) for seed in range(4)])
    assert computed == [100 + 2 * 2]
    drain(core, [Request([*first[0].context, *first[0].ids, 5, 5], Sampling(1), 0)])
    assert computed[1:] == [3]


def test_tokens_are_drawn_as_often_as_their_probability(model_of):
    turns = drain(batcher(model_of("llama")), [Request([1, 2], Sampling(1, 0.5), seed) for seed in range(8000)])
    probs = (tiny.plain(model_of("llama"))(torch.tensor([[1, 2]])).logits[0, -1] / 0.5).softmax(-1)
    counts = collections.Counter(turn.ids[0] for turn in turns)
    observed = torch.tensor([counts[token] for token in range(tiny.VOCAB)])
    common = probs * 8000 > 5
    chi_square = ((observed - probs * 8000) ** 2 / (probs * 8000))[common].sum()
    assert chi_square < 1.4 * common.sum()


@pytest.mark.parametrize("vocabulary", [5, 128, 1000])
def test_a_draw_falls_where_it_would_in_the_running_sum_of_the_whole_vocabulary(vocabulary, device):
    torch.manual_seed(0)
    logits = 3 * torch.randn(500, vocabulary)
    logits[:, 1::3], logits[:, 128:384] = -torch.inf, -torch.inf
    draws = torch.tensor([[random.Random(seed).random()] for seed in range(500)], dtype=torch.float64)
    expected = torch.searchsorted(logits.double().softmax(-1).cumsum(-1), draws, right=True)
    drawn = sample(logits.to(device), [Generation(Request([1], Sampling(1), seed)) for seed in range(500)])
    assert [token for token, _ in drawn] == expected.flatten().tolist()


def test_evaluation_settings_match_transformers(model_of):
    model, context, core = tiny.plain(model_of("llama")), [1, 2, 3], batcher(model_of("llama"))
    greedy = model.generate(torch.tensor([context]), max_new_tokens=20, do_sample=False, repetition_penalty=1.5)
    (turn,) = drain(core, [Request(context, Sampling(20, 0.0, repetition_penalty=1.5), 0)])
    assert turn.ids[: greedy.shape[1] - 3] == greedy[0, 3:].tolist()
    probs, order = model(torch.tensor([context])).logits[0, -1].softmax(-1).sort(descending=True)
    nucleus = int((probs.cumsum(0) < 0.1).sum()) + 1
    mixed = [Request(context, s, seed) for s in (Sampling(1, top_k=3), Sampling(1, top_p=0.1)) for seed in range(300)]
    tokens = [turn.ids[0] for turn in drain(core, mixed)]
    assert set(tokens[:300]) == set(order[:3].tolist())
    assert set(tokens[300:]) == set(order[:nucleus].tolist())


def test_t6_any_stop_id_stops_even_at_the_limit_and_none_is_invented(model_of):
    core = batcher(model_of("llama"))
    (free,) = drain(core, [Request([1], Sampling(6), 0)])
    assert (len(set(free.ids)), free.finish) == (6, "length")
    for position, other in [(2, tiny.EOS), (5, tiny.EOS), (1, free.ids[4])]:
        (turn,) = drain(core, [Request([1], Sampling(6, stop_ids=frozenset({free.ids[position], other})), 0)])
        assert (turn.ids, turn.finish) == (free.ids[: position + 1], "stop")


def test_a_stop_string_may_span_tokens_but_not_reach_into_the_prompt(model_of):
    core = batcher(model_of("llama"))
    (free,) = drain(core, [Request([65], Sampling(200), 0)])
    start = next(i for i in range(5, 190) if max(free.ids[i : i + 3]) < 128)
    stops = (bytes(free.ids[start : start + 3]).decode(), "A" + tiny.tokenizer().decode(free.ids[:1]))
    (turn,) = drain(core, [Request([65], Sampling(200, stop=stops), 0)])
    assert (turn.ids, turn.finish) == (free.ids[: start + 3], "stop")


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_w1_w4_an_update_drops_the_cache_and_each_token_keeps_its_version(family, model_of, tmp_path):
    old, new = model_of(family), tiny.save(tmp_path, family, seed=1)
    core, request = batcher(old), Request([1, 2, 3, 4], Sampling(8), 0)
    assert not core.step({0: request}, [])
    for _ in range(4):
        assert not core.step({}, [])
    core.write(reference.trainer(new).weights())
    core.restart(1)
    (turn,) = drain(core, count=1)
    assert turn.versions == [0] * 5 + [1] * 3
    before, after = (tiny.plain_logprobs(tiny.plain(folder), turn.context, turn.ids).tolist() for folder in (old, new))
    assert turn.logprobs == pytest.approx(before[:5] + after[5:], abs=1e-4)
    assert_own_logprobs(new, drain(core, [request]), 1.0)


def serve(core, main, failures=None):
    async def run():
        with ThreadPoolExecutor(1) as executor:
            engine = EmbeddedEngine(ThreadClient(executor, core), 64, (failures if failures is not None else []).append)
            async with asyncio.timeout(60):
                return await main(engine)

    return asyncio.run(run())


def test_a_cancelled_request_frees_its_place(model_of):
    core = batcher(model_of("llama"), max_batch=1)
    computed = count_computed(core)

    async def main(engine):
        long = asyncio.create_task(engine.generate(Request([1], Sampling(60), 0)))
        short = asyncio.create_task(engine.generate(Request([2], Sampling(2), 0)))
        asyncio.get_running_loop().call_soon(asyncio.get_running_loop().call_soon, long.cancel)
        return await short

    assert len(serve(core, main).ids) == 2
    assert len(computed) <= 3


def test_requests_wait_while_the_trainer_has_the_device(model_of):
    async def main(engine):
        await engine.yield_device()
        waiting = asyncio.create_task(engine.generate(Request([1], Sampling(3), 0)))
        await engine.load(None, version=7)
        return await waiting

    assert serve(batcher(model_of("llama")), main).versions == [7, 7, 7]


def test_a_request_that_can_never_fit_is_refused(model_of):
    with pytest.raises(ValueError, match="at most 64 tokens"):
        serve(batcher(model_of("llama")), lambda engine: engine.generate(Request([1] * 60, Sampling(5), 0)))


def test_a_broken_model_fails_every_request_with_the_cause(model_of):
    failures = []

    async def main(engine):
        trainer = reference.trainer(model_of("llama"))
        trainer.policy.model.model.norm.weight.data.fill_(torch.nan)
        await engine.load(Weights(ThreadClient(ThreadPoolExecutor(1), trainer)), version=1)
        calls = [engine.generate(Request([1], Sampling(3), seed)) for seed in range(2)]
        return await asyncio.gather(*calls, return_exceptions=True)

    results = serve(batcher(model_of("llama")), main, failures)
    assert results == failures * 2
    assert isinstance(failures[0], RunError)
    assert "logits are not finite" in str(failures[0])
