"""The packed trainer against each model's own forward on a padded batch."""

import functools
from unittest import mock

import numpy as np
import pytest
import reference
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import (
    assert_same,
    build_batch,
    group,
    packed_gradient,
    padded_gradient,
    random_groups,
    token_logprobs,
    turn,
)

from skerry.attention import dense_block, flash, tiled
from skerry.attention.prefix_tree import PrefixTree
from skerry.attention.visibility import Visibility
from skerry.models import head, verify
from skerry.training.packing import PREFIX_SAVING

cached_trainer = functools.cache(reference.trainer)


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family != "longrope"])
@pytest.mark.parametrize("budget", [None, 1])
@pytest.mark.usefixtures("short_prefixes")
def test_values_and_gradients_equal_the_models_own_forward(family, budget, model_of, device):
    groups = random_groups(1, longest=3 * tiny.WINDOW)
    trainer = reference.trainer(model_of(family), temperature=0.7, device=device)
    assert trainer.policy.shares_prefixes == (family in tiny.SHARING), trainer.policy.why_unshared
    assert_same(packed_gradient(trainer, groups, budget), padded_gradient(model_of(family), groups, temperature=0.7))


@settings(max_examples=120)
@given(
    family=st.sampled_from(["llama", "qwen2", "gemma2", "gpt_oss", *tiny.HYBRID]),
    seed=st.integers(0, 10**6),
    longest=st.sampled_from([1, 4, 12, 80]),
    budget=st.integers(1, 600),
    prefix_saving=st.sampled_from([1, 20, 10**6]),
)
def test_the_gradient_is_the_padded_one_for_any_tree_and_budget(model_of, family, seed, longest, budget, prefix_saving):
    groups = random_groups(seed, longest=longest)
    with mock.patch.dict(PREFIX_SAVING, cpu=prefix_saving):
        actual = packed_gradient(cached_trainer(model_of(family)), groups, budget)
    assert_same(actual, padded_gradient(model_of(family), groups))


@pytest.mark.parametrize("algorithm", [{}, {"kl_loss_coef": 0.1, "epochs_per_step": 2}])
def test_long_prompts_are_computed_once_however_many_micro_batches_they_span(algorithm, model_of):
    groups = [
        group(*[(reply, [turn([1] * 150 + [task] * 100, [reply] * 11)]) for reply in range(20, 26)]) for task in (2, 3)
    ]
    trainer, computed = reference.trainer(model_of("llama"), algorithm=algorithm, micro_batch_tokens=271), []
    words = trainer.policy.model.get_input_embeddings()
    words.register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    report = trainer.step(build_batch(groups, **algorithm), 0.0)
    # A prompt's last token is scored, so it stays with the replies.
    once = [150, *2 * [99, 21, 21, 21]]
    assert computed == once * algorithm.get("epochs_per_step", 1)
    assert report.packed_tokens == sum(once)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("fused", [True, False], ids=["cpu kernel", "the plain kernel"])
def test_small_tiles_and_head_chunks_change_nothing(family, fused, model_of, monkeypatch):
    monkeypatch.setattr(tiled, "CALL_COST", 0)
    monkeypatch.setattr(tiled, "MASKED_QUERIES", 7)
    monkeypatch.setattr(tiled, "MASKED_KEYS", 5)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 1)
    monkeypatch.setattr(head, "KEPT_LOGITS", 0)
    if not fused:
        monkeypatch.setattr(dense_block, "is_fused", lambda *_: False)
    groups = random_groups(2)
    assert_same(packed_gradient(reference.trainer(model_of(family)), groups), padded_gradient(model_of(family), groups))


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_next"])
def test_activation_checkpointing_keeps_the_gradient_and_saves_memory(family, model_of):
    groups, saved = random_groups(3), {}
    batch = build_batch(groups)
    for on in (False, True):
        trainer, sizes = reference.trainer(model_of(family), activation_checkpointing=on), []
        assert_same(packed_gradient(trainer, groups), padded_gradient(model_of(family), groups))
        with torch.autograd.graph.saved_tensors_hooks(lambda t, sizes=sizes: sizes.append(t.numel()), lambda t: t):
            trainer.policy(trainer.pack(batch)[0].packed, 1.0)
        saved[on] = sum(sizes)
    assert saved[True] < saved[False] / 2


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt2", "qwen2_moe", "qwen3_5", "gpt_oss"])
@pytest.mark.parametrize("budget", [None, 30])
@pytest.mark.usefixtures("short_prefixes")
def test_bf16_is_no_further_from_fp32_than_the_models_own_autocast(family, budget, model_of, device):
    groups = random_groups(4)
    actual = packed_gradient(reference.trainer(model_of(family), device=device, precision="bf16"), groups, budget)[2]
    assert all(gradient.dtype == torch.float32 for gradient in actual.values())
    own, exact = (padded_gradient(model_of(family), groups, autocast=on)[2] for on in (True, False))
    actual, own, exact = (torch.cat([g.flatten() for g in gradients.values()]) for gradients in (actual, own, exact))
    assert 0 < (actual - exact).norm() < 1.5 * (own - exact).norm()


def test_a_head_that_cannot_be_chunked_uses_the_models_own_logits(model_of, monkeypatch):
    monkeypatch.setattr(head.LogitTransform, "of", classmethod(lambda cls, _: cls()))  # as if its name were unknown
    folder, groups = model_of("gemma2"), random_groups(5)
    assert verify.find_logit_transform(tiny.plain(folder)) is None
    assert_same(packed_gradient(reference.trainer(folder), groups), padded_gradient(folder, groups))


@pytest.mark.parametrize("family", ["qwen2_moe", "mistral"])
def test_the_check_notices_a_window_that_is_ignored_however_wide(family, tmp_path, monkeypatch):
    monkeypatch.setattr("skerry.attention.interface.window_of", lambda _: None)
    monkeypatch.setattr("skerry.models.layer.window_of", lambda _: None)
    folder, groups = tiny.save(tmp_path, family, sliding_window=2048), random_groups(6)
    trainer = reference.trainer(folder)
    assert trainer.policy.why_unshared == "packing changes its logits"
    assert_same(packed_gradient(trainer, groups), padded_gradient(folder, groups))


def test_a_sequence_scores_the_same_alone_and_packed_after_another(model_of):
    first, second = turn([1, 2, 3, 4], [5, 6, 7]), turn([9, 8], [7, 6, 5, 4])
    together = token_logprobs(reference.trainer(model_of("llama")), [group((0, [first]), (1, [second]))])[1]
    alone = tiny.plain_logprobs(tiny.plain(model_of("llama")), second.context, second.ids)
    assert together == pytest.approx(alone.tolist(), abs=1e-5)


def test_longrope_scores_each_token_with_the_encoding_that_sampled_it(model_of):
    folder, crossing = model_of("longrope"), turn(range(1, 9), range(20, 30))
    found = token_logprobs(reference.trainer(folder), [group((1, [crossing]), (0, [turn(range(40), [3])]))])[0]
    model, ids = tiny.plain(folder), crossing.context + crossing.ids
    expected = [tiny.plain_logprobs(model, ids[:index], [ids[index]]).item() for index in range(8, 18)]
    assert found == pytest.approx(expected, abs=1e-5)
    assert found != pytest.approx(tiny.plain_logprobs(model, crossing.context, crossing.ids).tolist(), abs=1e-3)


def test_a_sampled_eos_is_trained_when_it_is_also_the_pad_id(model_of):
    groups = [group((1, [turn([1, 2], [tiny.EOS])]), (0, [turn([1, 2], [3])]))]
    trainer = reference.trainer(model_of("qwen3"))
    before = token_logprobs(trainer, groups)[0]
    trainer.step(build_batch(groups), lr=1e-3)
    assert token_logprobs(trainer, groups)[0][0] > before[0] + 0.01


@pytest.mark.parametrize("window", [None, 3])
def test_the_plan_for_flash_attention_gives_each_query_its_own_keys_with_cached_nodes_between(window):
    """The kernel needs a GPU. It takes a run's queries for its last keys."""
    tree = PrefixTree([np.arange(12), np.array([0, 1, 2, 3, 4, 9, 9, 9, 9])])
    is_query = ~np.isin(tree.positions(), [0, 3, 4, 6])
    ancestors = {node: path[: place + 1].tolist() for path in tree.paths() for place, node in enumerate(path)}

    (call,) = flash.plan(Visibility(tree, is_query), window, torch.device("cpu"))
    seen = []
    for queries, keys in zip(
        call.layout.query_starts.diff(), call.keys.split(call.layout.key_starts.diff().tolist()), strict=True
    ):
        seen += [keys[: len(keys) - later].tolist()[-(window or 99) :] for later in reversed(range(queries))]
    assert seen == [ancestors[node][-(window or 99) :] for node in np.flatnonzero(is_query)]
