"""An episode ends at the run's limit on the context, and never at the size of a cache or a server."""

import re

import pytest
import stand_in
import tiny
from background import background_loop
from engine_steps import assert_own_logprobs, count_computed, drain, engine_core
from whole_runs import changed, column, low_share, notices, train

import skerry
from skerry.config import loading
from skerry.engines.protocol import Request, Sampling
from skerry.models.loading import ModelSpec
from skerry.run import memory


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A model with a context of 256K tokens, which never ends a reply."""

    def silence_the_end(model):
        model.lm_head.bias[tiny.EOS] = -100

    return tiny.save(tmp_path_factory.mktemp("endless"), "phi", edit=silence_the_end, max_position_embeddings=2**18)


@pytest.fixture
def project(project, endless):
    rollout = {"groups_per_step": 1, "group_size": 2, "max_new_tokens": 40}
    return changed(project, model=endless, steps=1, agent={"reward": low_share}, debug=True, rollout=rollout)


def lengths(run):
    turns = [episode["turns"][0] for episode in skerry.episodes(run, tokens=True)]
    return {(len(turn["context"]) + len(turn["ids"]), len(turn["ids"])) for turn in turns}


def test_episodes_run_to_the_limit_in_a_cache_that_is_smaller(project):
    run = train(project, engine={"cache_tokens": 32}, rollout={"max_context_tokens": 60})
    assert {total for total, _ in lengths(run)} == {60}
    assert max(column(run, "train/train_rollout_logprob_abs_diff")) < 1e-4


def test_the_default_cache_cuts_no_episode(project, monkeypatch):
    monkeypatch.setattr("skerry.engines.embedded.cache_size.CPU_CACHE_BYTES", 32 * 256)
    assert {reply for _, reply in lengths(train(project))} == {40}


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_sequences_longer_than_the_cache_are_right_beside_short_ones(family, model_of, monkeypatch):
    monkeypatch.setattr("skerry.engines.embedded.transformers_runner.HEADROOM", 4, raising=False)
    shapes = [(3, 30), (3, 30), (50, 5), (2, 4), (10, 20)]
    asked = [Request([seed] * prompt, Sampling(reply, 0.8), seed) for seed, (prompt, reply) in enumerate(shapes)]
    turns = drain(engine_core(model_of(family), cache_tokens=20, prefill_tokens=16), asked)
    assert [(len(turn.context), len(turn.ids)) for turn in turns] == shapes
    assert_own_logprobs(model_of(family), turns)


def test_the_cache_grows_only_for_a_long_sequence_and_only_until_the_next_version(endless):
    core = engine_core(endless, cache_tokens=100)

    def slots_after(*prompts):
        # Any token ends these replies, long before their limit.
        sampling = Sampling(10**5, stop_ids=frozenset(range(tiny.VOCAB)))
        drain(core, [Request(prompt, sampling, 0) for prompt in prompts])
        return len(core._runner._kv_caches[0].keys)

    short = [[first] * 30 for first in range(20)]
    assert slots_after(*short) == 100
    assert 400 <= slots_after([1] * 400) <= 500
    core.restart(1)
    assert slots_after(*short) == 100


def test_room_for_long_replies_does_not_make_a_models_own_forward_run_one_by_one(model_of):
    core = engine_core(model_of("bloom"))
    computed = count_computed(core)
    core.step({seed: Request([seed, 1], Sampling(4000), seed) for seed in range(8)}, [])
    assert computed == [8 * 2]


def test_the_memory_estimate_counts_no_token_past_the_context(project):
    spec = ModelSpec(project["model"], max_context_tokens=64)

    def estimate(max_new_tokens):
        return memory.estimate(
            loading.load(changed(project, rollout={"max_new_tokens": max_new_tokens})), spec, 24, 2**33
        )

    assert estimate(1024) == estimate(40)


@pytest.fixture(scope="module")
def small_server(endless):
    with background_loop() as (wait, stack):
        yield wait(stand_in.serve(stack, stand_in.StandIn(endless, context_tokens=40)))


def test_a_limit_that_a_server_cannot_hold_is_refused_at_the_start(project, small_server):
    with pytest.raises(skerry.UsageError, match=r"holds 40 tokens, but rollout\.max_context_tokens is 60"):
        train(project, engine=small_server, rollout={"max_context_tokens": 60})


def test_a_server_smaller_than_the_model_trains_short_episodes_and_stops_the_run_at_a_long_one(project, small_server):
    run = train(project, engine=small_server, rollout={"max_new_tokens": 8})
    assert "holds 40 tokens" in notices(run)
    advice = re.escape("Set rollout.max_context_tokens = 40")
    with pytest.raises(skerry.RunError, match=f"outgrown its server.*{advice}"):
        train(project, engine=small_server, output=f"{run}-long")
    assert not column(f"{run}-long", "train/lr")


def test_the_few_tokens_that_a_server_keeps_for_itself_stop_no_run(project, small_server):
    run = train(project, engine=small_server, rollout={"max_context_tokens": 46})
    assert {total for total, _ in lengths(run)} == {40}
