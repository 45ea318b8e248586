"""The embedded engine's asynchronous front: cancelled requests, pauses and failures."""

import asyncio
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import reference
import torch
from engine_steps import count_computed, engine_core

from skerry.engines.embedded.engine import EmbeddedEngine
from skerry.engines.protocol import Request, Sampling
from skerry.errors import RunError
from skerry.workers.rpc import ThreadClient


@pytest.fixture
def executor():
    with ThreadPoolExecutor(1) as executor:
        yield executor


def engine_of(core, executor, on_failure=print):
    """An engine that takes 64 tokens."""
    info = dataclasses.replace(core.describe(), capacity=64)
    return EmbeddedEngine(ThreadClient(executor, core), info, on_failure)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


def test_a_cancelled_request_frees_its_place(model_of, executor):
    core = engine_core(model_of("llama"), max_batch=1)
    computed = count_computed(core)
    engine = engine_of(core, executor)

    async def main():
        long = asyncio.create_task(engine.generate(Request([1], Sampling(60), 0)))
        short = asyncio.create_task(engine.generate(Request([2], Sampling(2), 0)))
        await asyncio.sleep(0)  # both are made
        long.cancel()
        return await short

    assert len(run(main()).ids) == 2
    assert len(computed) <= 3


def test_requests_wait_while_the_trainer_has_the_device(model_of, executor):
    engine = engine_of(engine_core(model_of("llama")), executor)

    async def main():
        await engine.yield_device()
        waiting = asyncio.create_task(engine.generate(Request([1], Sampling(3), 0)))
        await engine.load(None, version=7)
        return await waiting

    assert run(main()).versions == [7, 7, 7]


def test_a_request_that_can_never_fit_is_refused(model_of, executor):
    engine = engine_of(engine_core(model_of("llama")), executor)
    with pytest.raises(ValueError, match="at most 64 tokens"):
        run(engine.generate(Request([1] * 60, Sampling(5), 0)))


def test_a_broken_model_fails_every_request_with_the_cause(model_of, executor):
    trainer = reference.trainer(model_of("llama"))
    trainer.policy.model.model.norm.weight.data.fill_(torch.nan)
    failures = []
    engine = engine_of(engine_core(model_of("llama")), executor, failures.append)

    async def main():
        await engine.load(reference.weights_of(trainer, executor), version=1)
        calls = [engine.generate(Request([1], Sampling(3), seed)) for seed in range(2)]
        return await asyncio.gather(*calls, return_exceptions=True)

    results = run(main())

    [failure] = failures
    assert results == [failure, failure]
    assert isinstance(failure, RunError)
    assert "logits are not finite" in str(failure)
