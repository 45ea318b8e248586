"""The trainer's three calls, without a training step around them."""

import numpy as np
import pytest
import reference
import tiny
import torch
from reference import gradient_of, relative_error

from skerry.algorithms import losses
from skerry.attention.prefix_tree import PrefixTree
from skerry.models.policy import Packed
from skerry.training.micro_batches import MicroBatch

FIRST = [1, 2, 3, 4, 5]
SECOND = [9, 8, 7]


def packed(ids):
    """Every token after the first is a target."""
    return Packed(PrefixTree([np.array(ids[:-1])]), np.arange(len(ids) - 1), np.array(ids[1:]), {})


def micro_batch(ids):
    ones = np.ones(len(ids) - 1, np.float32)
    return MicroBatch(packed(ids), {"weights": ones, "advantages": ones})


def plain_gradient(folder, *sequences):
    model = tiny.plain(folder)
    for ids in sequences:
        (-tiny.plain_logprobs(model, ids[:1], ids[1:]).sum()).backward()
    return gradient_of(model)


@pytest.fixture
def trainer(model_of):
    return reference.trainer(model_of("llama"), algorithm={"loss": losses.likelihood})


def test_forward_gives_the_models_own_logprobs(trainer, model_of):
    model = tiny.plain(model_of("llama"))
    for scores, ids in zip(trainer.forward("policy", [packed(FIRST), packed(SECOND)]), (FIRST, SECOND), strict=True):
        assert scores.tolist() == pytest.approx(tiny.plain_logprobs(model, ids[:1], ids[1:]).tolist(), abs=1e-5)


def test_gradients_add_up_until_an_optimizer_step(trainer, model_of):
    for ids in (FIRST, SECOND):
        result = trainer.forward_backward("policy", [micro_batch(ids)])
        assert result.sums["tokens"] == len(ids) - 1
        assert result.sums["loss"] == pytest.approx(-result.scores[0].sum())
    expected = plain_gradient(model_of("llama"), FIRST, SECOND)
    assert relative_error(gradient_of(trainer.policy.model), expected) < 1e-4

    norm = trainer.optim_step("policy", lr=0.0)
    assert norm == pytest.approx(torch.cat([part.flatten() for part in expected.values()]).norm().item(), rel=1e-4)

    trainer.forward_backward("policy", [micro_batch(SECOND)])
    assert relative_error(gradient_of(trainer.policy.model), plain_gradient(model_of("llama"), SECOND)) < 1e-4


def test_a_pass_that_fails_leaves_nothing_in_the_next_gradient(trainer, model_of):
    with pytest.raises(KeyError):
        trainer.forward_backward("policy", [micro_batch(FIRST), MicroBatch(packed(FIRST), {})])
    trainer.forward_backward("policy", [micro_batch(SECOND)])
    assert relative_error(gradient_of(trainer.policy.model), plain_gradient(model_of("llama"), SECOND)) < 1e-4
