"""What every engine must do. With --server it runs on a real one."""

import asyncio
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import reference
import tiny
import torch
from background import background_loop

from skerry.config import loading
from skerry.engines.protocol import Request, Sampling
from skerry.models.loading import ModelSpec
from skerry.run.engines import RunContext, start_embedded
from skerry.run.servers import start_remote
from skerry.workers.stop_signal import StopSignal

CONTEXT = [tiny.BOS, *b"A prefix that is longer than a block of the cache. " * 4]


class Served:
    def __init__(self, engine, wait, device, folders):
        self.engine, self.wait, self._device, self.folders, self._versions = (
            engine,
            wait,
            device,
            folders,
            itertools.count(),
        )

    async def load(self, folder):
        version = next(self._versions)
        await self.engine.load(reference.weights_of(reference.trainer(folder), self._device), version)
        return version

    def sample(self, *samplings, context=CONTEXT, seeds=None):
        async def main():
            requests = zip(samplings, seeds or itertools.repeat(0), strict=False)
            return await asyncio.gather(*(self.engine.generate(Request(context, *request)) for request in requests))

        return self.wait(main())


@pytest.fixture(scope="module", params=["embedded", "server"])
def engine(request, server_settings, tmp_path_factory):
    output = tmp_path_factory.mktemp("contract")
    folders = [tiny.save(output / f"model-{seed}", seed=seed, **tiny.SERVABLE) for seed in range(2)]
    opinions = {"top_k": 1, "repetition_penalty": 5.0, "temperature": 0.1, "eos_token_id": [tiny.EOS, *range(40)]}
    Path(folders[0], "generation_config.json").write_text(json.dumps(opinions | {"do_sample": True}))
    section = server_settings if request.param == "server" else {"cache_tokens": 8192}
    settings = {"model": folders[0], "output": output, "engine": section, "rollout": {"temperature": 0.5}}
    config, spec = loading.load(settings), ModelSpec(folders[0], max_context_tokens=2048)
    with background_loop() as (wait, stack), ThreadPoolExecutor(1) as device:
        start, last = (start_remote, True) if request.param == "server" else (start_embedded, 0)
        yield Served(
            wait(start(config, spec, tiny.tokenizer(), last, RunContext(stack, device, StopSignal(), print))),
            wait,
            device,
            folders,
        )


@pytest.fixture
def served(engine):
    engine.version = engine.wait(engine.load(engine.folders[0]))
    return engine


def expected(folder, turn, temperature=1.0):
    return tiny.plain_logprobs(tiny.plain(folder), turn.context, turn.ids, temperature).tolist()


@pytest.mark.parametrize("temperature", [0.5, 1.0])
def test_logprobs_are_those_of_the_full_distribution_whatever_the_generation_config_says(served, temperature):
    for turn in served.sample(*[Sampling(40, temperature)] * 3, seeds=range(3)):
        assert (turn.context, len(turn.ids), turn.finish, {*turn.versions}) == (CONTEXT, 40, "length", {served.version})
        assert turn.logprobs == pytest.approx(expected(served.folders[0], turn, temperature), abs=1e-3)


def test_a_seed_decides_the_tokens(served):
    first, again, other = served.sample(*[Sampling(12)] * 3, seeds=[2**62, 2**62, 1])
    assert first.ids == again.ids != other.ids


def test_evaluation_settings_reach_the_sampler(served):
    model = tiny.plain(served.folders[0])
    order = model(torch.tensor([CONTEXT])).logits[0, -1].argsort(descending=True).tolist()
    for sampling, choices in [(Sampling(1, 0.0), 1), (Sampling(1, top_k=3), 3), (Sampling(1, top_p=1e-3), 1)]:
        assert {turn.ids[0] for turn in served.sample(*[sampling] * 60, seeds=range(60))} == {*order[:choices]}
    free, penalised = served.sample(Sampling(40, 0.0), Sampling(40, 0.0, repetition_penalty=2.0))
    assert len({*free.ids}) < len({*penalised.ids})


def test_any_stop_id_stops_even_at_the_limit_and_none_is_invented(served):
    (free,) = served.sample(Sampling(6))
    assert len({*free.ids}) == 6
    for position in (2, 5):
        (turn,) = served.sample(Sampling(6, stop_ids=frozenset({free.ids[position], min({*range(256)} - {*free.ids})})))
        assert (turn.ids, turn.finish) == (free.ids[: position + 1], "stop")


def test_a_stop_string_may_span_tokens_and_its_last_token_is_kept(served):
    (free,) = served.sample(Sampling(200))
    start = next(i for i in range(5, 190) if all(32 < token < 127 for token in free.ids[i : i + 2]))
    (turn,) = served.sample(Sampling(200, stop=(bytes(free.ids[start : start + 2]).decode(),)))
    assert (turn.ids, turn.finish) == (free.ids[: start + 2], "stop")


def test_no_request_reads_cache_made_by_older_weights(served):
    served.sample(Sampling(4))
    version = served.wait(served.load(served.folders[1]))
    (turn,) = served.sample(Sampling(4))
    assert turn.versions == [version] * 4
    assert turn.logprobs == pytest.approx(expected(served.folders[1], turn), abs=1e-3)


def test_an_update_in_the_middle_of_a_turn_leaves_each_token_its_version(served):
    async def main():
        weights = reference.weights_of(reference.trainer(served.folders[1]), served._device)
        long = asyncio.create_task(served.engine.generate(Request(CONTEXT, Sampling(1200), 0)))
        await served.engine.generate(Request(CONTEXT, Sampling(8), 1))
        await served.engine.load(weights, 1000)
        return await long

    turn = served.wait(main())
    old = turn.versions.count(served.version)
    assert 0 < old < 1200
    assert turn.versions[old:] == [1000] * (1200 - old)
    before, after = (expected(folder, turn) for folder in served.folders)
    assert turn.logprobs == pytest.approx(before[:old] + after[old:], abs=1e-3)


def test_a_cancelled_request_holds_up_neither_an_update_nor_another_request(served):
    async def main():
        long = asyncio.create_task(served.engine.generate(Request(CONTEXT, Sampling(1800), 0)))
        await served.engine.generate(Request(CONTEXT, Sampling(2), 1))
        long.cancel()
        return await served.load(served.folders[1])

    version = served.wait(main())
    assert served.sample(Sampling(2))[0].versions == [version] * 2


def test_a_request_may_fill_the_engines_capacity(served):
    length = min(served.engine.capacity, 2048) - 3
    assert len(served.sample(Sampling(3), context=[5] * length)[0].ids) == 3
