"""A run that is stopped while its engine takes new weights."""

import asyncio
import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import reference
import tiny
from engine_steps import batcher

from skerry.engines.embedded.engine import EmbeddedEngine
from skerry.engines.protocol import Request, Sampling
from skerry.engines.weights import Weights
from skerry.workers.rpc import ProcessClient, ThreadClient


class SlowRanks:
    """A trainer in other processes: as on several ranks, its call goes on when the caller is cancelled."""

    in_process = False

    def __init__(self, trainer):
        self._trainer = trainer
        self.was_called = asyncio.Event()
        self.may_answer = asyncio.Event()

    async def call(self, method, *args):
        self.last_call = asyncio.create_task(self._answer(method, args))
        return await asyncio.shield(self.last_call)

    async def _answer(self, method, args):
        self.was_called.set()
        await self.may_answer.wait()
        return getattr(self._trainer, method)(*args)


def run(main):
    return asyncio.run(asyncio.wait_for(main(), 60))


async def settle():
    """Let every task that is ready run as far as it can."""
    for _ in range(10):
        await asyncio.sleep(0)


def test_a_cancelled_load_lets_the_trainer_finish_the_file_that_it_is_writing(model_of):
    async def main():
        ranks = SlowRanks(reference.trainer(model_of("llama")))
        with ThreadPoolExecutor(1) as executor:
            engine = EmbeddedEngine(ThreadClient(executor, batcher(model_of("llama"))), 64, print)
            load = asyncio.create_task(engine.load(Weights(ranks), 1))
            await ranks.was_called.wait()
            load.cancel()
            await settle()
            ranks.may_answer.set()
            await asyncio.wait([load])
            assert load.cancelled()
            assert await ranks.last_call

    run(main)


def test_a_cancelled_load_leaves_no_request_to_be_sampled_on_half_of_the_weights(model_of, tmp_path, monkeypatch):
    monkeypatch.setattr("skerry.training.weight_sender.PART_BYTES", 1)
    other = reference.trainer(tiny.save(tmp_path, seed=1))

    async def main():
        with ThreadPoolExecutor(1) as executor:
            core = batcher(model_of("llama"))
            engine = EmbeddedEngine(ThreadClient(executor, core), 64, print)
            ranks = SlowRanks(other)
            ranks.may_answer.set()
            load = asyncio.create_task(engine.load(Weights(ranks), 1))
            for _ in range(2):  # by the second call, the first part is in the engine
                await ranks.was_called.wait()
                ranks.was_called.clear()
            load.cancel()
            await asyncio.wait([load])
            waiting = asyncio.create_task(engine.generate(Request([1], Sampling(3), 0)))
            await settle()
            await engine.load(Weights(ranks), 2)
            return await waiting

    assert run(main).versions == [2, 2, 2]


@pytest.mark.parametrize("is_sampling", [False, True])
def test_a_load_into_a_frozen_engine_can_be_cancelled_and_the_trainer_saves(model_of, tmp_path, is_sampling):
    class Core:
        def pid(self):
            return os.getpid()

    async def main():
        trainer = reference.trainer(model_of("llama"))
        core = await ProcessClient.start(Core)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(core.close)
            engine = EmbeddedEngine(core, 64, print)
            stack.callback(engine.close)
            os.kill(await core.call_by_name("pid"), signal.SIGSTOP)
            if is_sampling:
                stack.callback(asyncio.create_task(engine.generate(Request([1], Sampling(3), 0))).cancel)
                await settle()
            ranks = SlowRanks(trainer)
            ranks.may_answer.set()
            load = asyncio.create_task(engine.load(Weights(ranks), 1))
            await settle()
            load.cancel()
            await asyncio.wait([load])
            assert load.cancelled()
            await ranks.call_by_name("save_policy", tmp_path)

    run(main)
    assert (tmp_path / "model.safetensors").exists()
