"""A run that is stopped while its engine takes new weights."""

import asyncio
import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import reference
import tiny
from engine_steps import engine_core

from skerry.engines.embedded.engine import EmbeddedEngine
from skerry.engines.embedded.scheduler import EngineInfo
from skerry.engines.protocol import Request, Sampling
from skerry.kernels.report import KernelReport
from skerry.training.chat_files import ChatFiles
from skerry.training.client import TrainerClient
from skerry.workers.rpc import ProcessClient, ThreadClient

INFO = EngineInfo(capacity=64, why_unshared=None, kernel_report=KernelReport(()))
REQUEST = Request([1], Sampling(3), 0)


class SlowRanks:
    """The transport of a trainer in other processes: its call goes on when the caller is cancelled."""

    in_process = False

    def __init__(self, trainer):
        self._trainer = trainer
        self.was_called = asyncio.Event()
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    async def connect(self):
        client = await TrainerClient.connect(self, reference.InlineExecutor(), self._trainer.config)
        self.was_called.clear()
        return client

    async def broadcast(self, call):
        self.last_call = asyncio.create_task(self._answer(call))
        return await asyncio.shield(self.last_call)

    async def ping(self):
        """No rank fails."""

    async def _answer(self, call):
        self.was_called.set()
        await self.may_answer.wait()
        return call(self._trainer)


@pytest.fixture
def engine(model_of):
    with ThreadPoolExecutor(1) as executor:
        yield EmbeddedEngine(ThreadClient(executor, engine_core(model_of("llama"))), INFO, print)


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 60))


async def settle():
    """Let every task that is ready run as far as it can."""
    for _ in range(10):
        await asyncio.sleep(0)


def test_a_cancelled_load_lets_the_trainer_finish_the_file_that_it_is_writing(engine, model_of):
    async def main():
        ranks = SlowRanks(reference.trainer(model_of("llama")))
        trainer = await ranks.connect()
        ranks.may_answer.clear()
        load = asyncio.create_task(engine.load(trainer.weights(), 1))
        await ranks.was_called.wait()

        load.cancel()
        await settle()
        ranks.may_answer.set()
        await asyncio.wait([load])

        assert load.cancelled()
        assert await ranks.last_call  # it would raise if its folder were gone

    run(main())


def test_a_cancelled_load_leaves_no_request_to_be_sampled_on_half_of_the_weights(engine, tmp_path, monkeypatch):
    monkeypatch.setattr("skerry.training.weight_sender.PART_BYTES", 1)

    async def main():
        ranks = SlowRanks(reference.trainer(tiny.save(tmp_path, seed=1)))
        trainer = await ranks.connect()
        load = asyncio.create_task(engine.load(trainer.weights(), 1))
        for _ in range(2):  # by the second call, the first part is in the engine
            await ranks.was_called.wait()
            ranks.was_called.clear()
        load.cancel()
        await asyncio.wait([load])

        waiting = asyncio.create_task(engine.generate(REQUEST))
        await settle()
        await engine.load(trainer.weights(), 2)
        return await waiting

    assert run(main()).versions == [2, 2, 2]


@pytest.mark.parametrize("is_sampling", [False, True])
def test_a_load_into_a_frozen_engine_can_be_cancelled_and_the_trainer_saves(model_of, tmp_path, is_sampling):
    class Core:
        def pid(self):
            return os.getpid()

    async def main():
        trainer = await SlowRanks(reference.trainer(model_of("llama"))).connect()
        core = await ProcessClient.start(Core)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(core.close)
            engine = EmbeddedEngine(core, INFO, print)
            stack.callback(engine.close)
            os.kill(await core.call(Core.pid), signal.SIGSTOP)
            if is_sampling:
                sampling = asyncio.create_task(engine.generate(REQUEST))
                stack.callback(sampling.cancel)
                await settle()

            load = asyncio.create_task(engine.load(trainer.weights(), 1))
            await settle()
            load.cancel()
            await asyncio.wait([load])

            assert load.cancelled()
            await trainer.export(tmp_path, ChatFiles(model_of("llama"), {}), "fp32")

    run(main())
    assert (tmp_path / "model.safetensors").exists()
