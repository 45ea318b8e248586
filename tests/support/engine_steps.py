"""Drives the embedded engine's core one step at a time, and checks what it samples."""

import functools
import random

import pytest
import reference
import tiny
import torch

from skerry.config import EngineConfig
from skerry.engines.embedded.scheduler import BatchScheduler
from skerry.engines.protocol import Request, Sampling
from skerry.models.loading import ModelSpec


def engine_core(folder, device="cpu", precision="fp32", kernels="auto", **settings):
    """A core with the model in `folder`. `settings` are those of [engine]."""
    config = EngineConfig(**{"cache_tokens": 4096} | settings)
    return BatchScheduler(ModelSpec(folder, device, precision, kernels=kernels), config, tiny.tokenizer())


def drain(core, requests=(), one_at_a_time=False, count=None):
    """Step until all `requests` have finished, or `count` turns. With `one_at_a_time`, one request enters a step."""
    waiting = dict(enumerate(requests))
    turns = {}
    while len(turns) < (count or len(requests)):
        entering = list(waiting)[:1] if one_at_a_time else list(waiting)
        turns |= core.step({request_id: waiting.pop(request_id) for request_id in entering}, [])
    return [turns[request_id] for request_id in sorted(turns)]


def requests(seed, count=10, longest=20, temperature=0.8):
    """Random requests, most of which share a system prompt, and some their whole prompt."""
    rng = random.Random(seed)
    system = rng.choices(range(256), k=rng.randint(0, longest))
    prompts = [system + rng.choices(range(3), k=rng.randint(1, longest)) for _ in range(3)] + [[7]]
    return [Request(rng.choice(prompts), Sampling(rng.randint(1, 14), temperature), index) for index in range(count)]


@torch.no_grad()
def own_logprobs(folder, turn, temperature=1.0):
    """The log-probs of a turn's tokens by transformers' own forward. The model in `folder` must not change."""
    return tiny.plain_logprobs(_plain_model(str(folder)), turn.context, turn.ids, temperature).tolist()


def assert_own_logprobs(folder, turns, temperature=0.8, tolerance=1e-4):
    for turn in turns:
        assert turn.logprobs == pytest.approx(own_logprobs(folder, turn, temperature), abs=tolerance)


def trainer_logprobs(trainer, turn, temperature):
    return reference.token_logprobs(trainer, [reference.group((1, [turn]))], temperature)[0]


def count_computed(core):
    """A list that gains the number of tokens in each of the core's forward passes."""
    counts = []
    embedding = core._policy.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, args: counts.append(args[0].numel()))
    return counts


_plain_model = functools.lru_cache(maxsize=16)(tiny.plain)
