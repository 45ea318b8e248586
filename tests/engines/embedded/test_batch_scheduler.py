"""The embedded engine's core, against each model's own forward."""

import pytest
import reference
import tiny
import torch
from engine_steps import (
    assert_own_logprobs,
    count_computed,
    drain,
    engine_core,
    own_logprobs,
    requests,
    trainer_logprobs,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from skerry.attention import dense_block, gathered_decode
from skerry.engines.protocol import Request, Sampling
from skerry.models.frozen_projections import PackedProjection


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_sampler_and_trainer_agree_at_a_temperature(family, model_of, device):
    folder = model_of(family)
    turns = drain(engine_core(folder, device), requests(1, temperature=0.5), one_at_a_time=True)

    trainer = reference.trainer(folder, device=device)
    for turn in turns:
        assert turn.logprobs == pytest.approx(trainer_logprobs(trainer, turn, 0.5), abs=1e-4)
    if family != "longrope":  # one forward over a whole turn encodes its first positions differently
        assert_own_logprobs(folder, turns, 0.5)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_sampler_and_trainer_are_close_in_bf16(family, model_of, device):
    folder = model_of(family)
    turns = drain(engine_core(folder, device, "bf16"), requests(2, temperature=1.0))

    trainer = reference.trainer(folder, device=device, precision="bf16")
    sampled = torch.tensor([logprob for turn in turns for logprob in turn.logprobs])
    scored = torch.tensor([logprob for turn in turns for logprob in trainer_logprobs(trainer, turn, 1.0)])
    assert (sampled - scored).abs().mean() < 0.03


@settings(max_examples=40)
@given(
    family=st.sampled_from(["llama", "qwen2", "gemma2", "bloom", "gpt_oss"]),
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
    folder = model_of(family)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gathered_decode, "WORTH_SHARING", worth_sharing)
        patch.setattr(gathered_decode, "CALL_COST", call_cost)
        if not fused:
            patch.setattr(dense_block, "is_fused", lambda *_: False)
        core = engine_core(folder, cache_tokens=cache_tokens, prefill_tokens=prefill_tokens, max_batch=max_batch)
        turns = drain(core, requests(seed), one_at_a_time)

    assert [len(turn.ids) for turn in turns] == [request.sampling.max_new_tokens for request in requests(seed)]
    assert_own_logprobs(folder, turns)


@pytest.mark.parametrize("bias", [False, True])
def test_a_matrix_packed_in_pieces_gives_the_same_product(bias):
    torch.manual_seed(0)
    linear = torch.nn.Linear(16, 100, bias).requires_grad_(False)
    x = torch.randn(1, 5, 16)
    assert torch.allclose(PackedProjection([linear], piece_rows=48).linear(x), linear(x), atol=1e-5)


def test_a_seed_gives_the_same_tokens_whatever_runs_beside_it(model_of):
    together = drain(engine_core(model_of("llama")), requests(3))
    alone = drain(engine_core(model_of("llama"), max_batch=1), requests(3))

    assert [turn.ids for turn in together] == [turn.ids for turn in alone]
    assert len({tuple(turn.ids) for turn in together}) == len(together)


def test_prefixes_are_computed_once_within_and_across_groups_and_turns(model_of):
    core = engine_core(model_of("llama"))
    computed = count_computed(core)
    system = list(range(100))

    two_groups = [Request([*system, task, 9], Sampling(1), seed) for task in (1, 2) for seed in range(4)]
    first, *_ = drain(core, two_groups)
    assert computed == [100 + 2 * 2]

    drain(core, [Request([*first.context, *first.ids, 5, 5], Sampling(1), 0)])
    assert computed[1:] == [3]


def test_any_stop_id_stops_even_at_the_limit_and_none_is_invented(model_of):
    core = engine_core(model_of("llama"))
    [free] = drain(core, [Request([1], Sampling(6), 0)])
    assert len(set(free.ids)) == 6
    assert free.finish == "length"

    for position, other in [(2, tiny.EOS), (5, tiny.EOS), (1, free.ids[4])]:
        sampling = Sampling(6, stop_ids=frozenset({free.ids[position], other}))
        [turn] = drain(core, [Request([1], sampling, 0)])
        assert turn.ids == free.ids[: position + 1]
        assert turn.finish == "stop"


def test_a_stop_string_may_span_tokens_but_not_reach_into_the_prompt(model_of):
    core = engine_core(model_of("llama"))
    prompt = list(b"A")
    [free] = drain(core, [Request(prompt, Sampling(200), 0)])
    start = next(index for index in range(5, 190) if max(free.ids[index : index + 3]) < 128)
    of_three_tokens = bytes(free.ids[start : start + 3]).decode()
    from_the_prompt = "A" + tiny.tokenizer().decode(free.ids[:1])

    [turn] = drain(core, [Request(prompt, Sampling(200, stop=(of_three_tokens, from_the_prompt)), 0)])

    assert turn.ids == free.ids[: start + 3]
    assert turn.finish == "stop"


@pytest.mark.parametrize("family", ["llama", "bloom", "gpt_oss", *tiny.HYBRID])
def test_an_update_drops_the_cache_and_each_token_keeps_its_version(family, model_of, tmp_path):
    old = model_of(family)
    new = tiny.save(tmp_path, family, seed=1)
    core = engine_core(old)
    request = Request([1, 2, 3, 4], Sampling(8), 0)
    assert not core.step({0: request}, [])
    for _ in range(4):
        assert not core.step({}, [])

    core.load_weights(reference.trainer(new).policy.weights())
    core.restart(1)
    [turn] = drain(core, count=1)

    assert turn.versions == [0] * 5 + [1] * 3
    assert turn.logprobs == pytest.approx(own_logprobs(old, turn)[:5] + own_logprobs(new, turn)[5:], abs=1e-4)
    assert_own_logprobs(new, drain(core, [request]), 1.0)
