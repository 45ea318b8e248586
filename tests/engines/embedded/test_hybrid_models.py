"""The engine's states of recurrent layers: shared, kept across turns, evicted, and always right."""

import random

import pytest
import tiny
from engine_steps import assert_own_logprobs, count_computed, drain, engine_core
from hypothesis import given, settings
from hypothesis import strategies as st

from skerry.engines.embedded import cache_size
from skerry.engines.protocol import Request, Sampling

SYSTEM = list(range(100))


@settings(max_examples=40)
@given(
    family=st.sampled_from(tiny.HYBRID),
    seed=st.integers(0, 10**6),
    cache_tokens=st.sampled_from([20, 60, 150, 4096]),
    least_states=st.sampled_from([1, 2, 4, 30]),
    prefill_tokens=st.sampled_from([1, 3, 20, 1024]),
    temperature=st.sampled_from([0.2, 1.0]),  # at the first, a group's replies often go on alike
)
def test_logprobs_are_right_across_turns_cancellations_and_evictions(
    model_of, family, seed, cache_tokens, least_states, prefill_tokens, temperature
):
    rng = random.Random(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache_size, "LEAST_STATES", least_states)
        core = engine_core(model_of(family), cache_tokens=cache_tokens, prefill_tokens=prefill_tokens)
        most_states = core._runner._most_states

    contexts, running, turns = [rng.choices(range(3), k=rng.randint(1, 20))], set(), []
    for request_id in range(10**6):
        added = {}
        if request_id < 14:
            earlier = rng.choice(contexts)
            context = earlier[: rng.choice([len(earlier), rng.randint(1, len(earlier))])] + [1] * rng.choice(
                [0, 0, 1, 5]
            )
            request = [Request(context, Sampling(rng.randint(1, 6), temperature), rng.random()) for _ in range(2)]
            added = {2 * request_id + copy: request[copy] for copy in range(rng.randint(0, 2))}
        elif not running:
            break
        cancelled = [each for each in running if rng.random() < 0.01]
        finished = core.step(added, cancelled)
        running = (running | added.keys()) - {*cancelled, *finished}
        turns += finished.values()
        contexts += [turn.sequence.tolist() for turn in finished.values()]
        assert all(len(pool) <= most_states + 2 for pool in core._runner._pools)

    assert_own_logprobs(model_of(family), turns, temperature, tolerance=1e-4 / temperature)


@pytest.mark.parametrize("family", tiny.HYBRID)
def test_states_are_shared_within_and_across_groups_and_turns(family, model_of):
    core = engine_core(model_of(family))
    computed = count_computed(core)

    def cost_of(*contexts):
        computed.clear()
        turns = drain(core, [Request(context, Sampling(3), seed) for seed, context in enumerate(contexts)])
        assert_own_logprobs(model_of(family), turns, 1.0)
        return computed[0], turns[0]

    prefilled, first = cost_of(*[[*SYSTEM, 1, 9]] * 4, *[[*SYSTEM, 2, 8, 9]] * 4)
    assert prefilled == 100 + 2 + 3  # and requests of two lengths ran in one pass
    assert cost_of([*first.context, *first.ids, 5, 5])[0] == 3  # the next turn
    assert cost_of([*SYSTEM, 1, 9])[0] == 1  # a late episode of the group
    assert cost_of([*SYSTEM, 3, 9])[0] == 2  # a later group

    # Where a prompt parts from the cached ones for the first time, there is no state yet.
    assert [cost_of([*SYSTEM[:50], token])[0] for token in (200, 201)] == [51, 1]
