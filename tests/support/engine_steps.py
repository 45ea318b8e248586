"""The embedded engine's core, driven one step at a time."""

import random

import pytest
import reference
import tiny

from skerry.config import EngineConfig
from skerry.engines.embedded.batcher import Batcher
from skerry.engines.protocol import Request, Sampling
from skerry.models.loading import ModelSpec


def batcher(folder, device="cpu", precision="fp32", **config):
    return Batcher(
        ModelSpec(folder, device, precision), EngineConfig(**{"cache_tokens": 4096} | config), tiny.tokenizer()
    )


def drain(core, requests=(), one_at_a_time=False, count=None):
    waiting, turns = dict(enumerate(requests)), {}
    while len(turns) < (count or len(requests)):
        keys = list(waiting)[: 1 if one_at_a_time else None]
        turns |= core.step({key: waiting.pop(key) for key in keys}, [])
    return [turns[key] for key in sorted(turns)]


def requests(seed, count=10, longest=20, temperature=0.8):
    rng = random.Random(seed)
    system = rng.choices(range(256), k=rng.randint(0, longest))
    prompts = [system + rng.choices(range(3), k=rng.randint(1, longest)) for _ in range(3)] + [[7]]
    return [Request(rng.choice(prompts), Sampling(rng.randint(1, 14), temperature), index) for index in range(count)]


def assert_own_logprobs(folder, turns, temperature=0.8):
    model = tiny.plain(folder)
    for turn in turns:
        expected = tiny.plain_logprobs(model, turn.context, turn.ids, temperature)
        assert turn.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def trainer_logprobs(trainer, turn, temperature):
    return reference.token_logprobs(trainer, [reference.group((1, [turn]))], temperature)[0]


def count_computed(core):
    counts = []
    core._policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: counts.append(args[0].numel()))
    return counts
