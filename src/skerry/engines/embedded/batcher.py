"""The embedded engine's core: continuous batching, one forward a call. It is synchronous and runs in any process."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from skerry.config import EngineConfig
from skerry.engines.embedded.prefix_caching_runner import PrefixCachingRunner
from skerry.engines.embedded.sampling import Generation, sample
from skerry.engines.embedded.transformers_runner import TransformersRunner
from skerry.engines.protocol import Request, finish_of
from skerry.engines.weights import Prefill
from skerry.errors import if_out_of_memory
from skerry.models.loading import DTYPES, ModelSpec
from skerry.models.policy import Policy
from skerry.records import Turn

CPU_CACHE_BYTES = 2**31
GPU_CACHE_SHARE = 0.3
MOST_CACHE_TOKENS = 2**21  # the prefix tree's bookkeeping takes memory too


class Batcher:
    @if_out_of_memory("Loading the engine's model", "Take a smaller one, or serve it elsewhere: see engine.backend.")
    def __init__(self, spec: ModelSpec, config: EngineConfig, tokenizer: Any, version: int = 0) -> None:
        self._policy = Policy(spec).freeze()
        self._tokenizer, self._max_batch, self._version = tokenizer, config.max_batch, version
        self._context_tokens = spec.context_tokens
        cache_tokens = config.cache_tokens or default_cache_tokens(self._policy.model.config, spec)
        runner = PrefixCachingRunner if self._policy.shares else TransformersRunner
        self._runner = runner(self._policy, cache_tokens, config.prefill_tokens)
        self._generations: dict[int, Generation] = {}  # oldest first
        self._keys: dict[Generation, int] = {}
        self._prefill: Prefill | None = None

    def describe(self) -> tuple[int, str | None]:
        """The longest sequence that it takes, and why prefixes are not shared (None if they are)."""
        return self._context_tokens, self._policy.why_unshared

    @if_out_of_memory(
        "It", "Lower engine.cache_tokens, engine.max_batch, engine.prefill_tokens or rollout.max_context_tokens."
    )
    @torch.inference_mode()
    def step(self, added: dict[int, Request], cancelled: list[int]) -> dict[int, Turn]:
        """Take in and cancel requests, run one forward, and return the turns that it finished."""
        for key, request in added.items():
            self._generations[key] = Generation(request)
            self._keys[self._generations[key]] = key
        for key in cancelled:
            if key in self._generations:
                self._remove(self._generations[key])
        if not self._generations:
            return {}
        if self._prefill and isinstance(self._runner, PrefixCachingRunner):
            self._runner.borrow_prefix((each.request for each in self._generations.values()), self._prefill)
        ready, logits = self._runner.advance(list(islice(self._generations.values(), self._max_batch)))
        finished = {}
        for generation, (token, logprob) in zip(ready, sample(logits, ready), strict=True):
            generation.tokens.append(token)
            generation.logprobs.append(logprob)
            generation.versions.append(self._version)
            if finish := finish_of(
                generation.tokens, len(generation.logprobs), generation.request.sampling, self._tokenizer
            ):
                context = generation.request.context
                turn = Turn(
                    context, generation.tokens[len(context) :], generation.logprobs, generation.versions, finish
                )
                finished[self._remove(generation)] = turn
        return finished

    def write(self, weights: Iterable[tuple[str, Tensor]], lent: bool = False, prefill: Prefill | None = None) -> None:
        """The trainer's own tensors may be kept uncopied: a colocated engine is at rest whenever the trainer writes."""
        self._policy.write(weights, lent)
        self._prefill = prefill

    def read(self, path: Path) -> None:
        self.write(load_file(path).items())

    def restart(self, version: int) -> None:
        """Drop all keys and values, so that every later token is wholly the work of `version`."""
        self._runner.clear()
        self._version = version

    def free(self, for_another_process: bool = False) -> None:
        self._runner.clear()
        self._policy.forget()
        if for_another_process:
            torch.cuda.empty_cache()

    def _remove(self, generation: Generation) -> int:
        self._runner.release(generation)
        key = self._keys.pop(generation)
        del self._generations[key]
        return key


def cache_bytes_a_token(config: Any, dtype: torch.dtype) -> int:
    heads = getattr(config, "num_attention_heads", 1)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    return config.num_hidden_layers * key_heads * head_dim * 2 * dtype.itemsize


def default_cache_tokens(config: Any, spec: ModelSpec) -> int:
    token_bytes = cache_bytes_a_token(config.get_text_config(), DTYPES[spec.precision])
    budget = CPU_CACHE_BYTES
    if spec.device != "cpu":
        budget = int(GPU_CACHE_SHARE * torch.cuda.mem_get_info(spec.device)[0])
    return min(budget // token_bytes, MOST_CACHE_TOKENS)
