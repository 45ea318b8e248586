"""The embedded engine's core: continuous batching, one forward pass a call.

It is synchronous, and runs on the trainer's thread or in a process of its own. engine.py is its asynchronous front.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Protocol

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from skerry.config import EngineConfig
from skerry.engines.embedded.cache_size import CacheSizes, cache_budget
from skerry.engines.embedded.hybrid_runner import HybridRunner
from skerry.engines.embedded.prefix_caching_runner import PrefixCachingRunner
from skerry.engines.embedded.sampling import sample
from skerry.engines.embedded.sequence import Sequence
from skerry.engines.embedded.transformers_runner import TransformersRunner
from skerry.engines.protocol import Request, Sampling, finish_reason
from skerry.engines.weights import Prefill
from skerry.errors import if_out_of_memory
from skerry.kernels.report import KernelReport
from skerry.models import verify
from skerry.models.decoding_policy import DecodingPolicy
from skerry.models.loading import ModelSpec
from skerry.models.matrices import Matrices
from skerry.records import Turn

PROBE_CACHE_TOKENS = 64


class ModelRunner(Protocol):
    """Runs the model's forward passes, and owns the KV cache."""

    def advance(self, sequences: list[Sequence], /) -> tuple[list[Sequence], Tensor]:
        """Work on as many of `sequences`, oldest first, as the cache has room for.

        Returns those that are ready for a new token, and their logits [ready, vocabulary].
        """

    def release(self, sequence: Sequence, /) -> None:
        """Forget a sequence that has ended."""

    def clear(self) -> None:
        """Drop the whole cache. Unfinished sequences are prefilled again."""


@dataclass(frozen=True)
class EngineInfo:
    """What the core says of itself once its model is loaded."""

    capacity: int  # the most tokens in a context and its reply
    why_unshared: str | None  # why the model cannot share prefixes, or None if it does
    kernel_report: KernelReport


class BatchScheduler:
    """Keeps the unfinished requests, and samples one more token for a batch of them at each `step`."""

    @if_out_of_memory("Loading the engine's model", "Take a smaller one, or serve it elsewhere: see engine.backend.")
    def __init__(
        self,
        spec: ModelSpec,
        config: EngineConfig,
        tokenizer: PreTrainedTokenizerBase,
        version: int = 0,
        lent: Matrices | None = None,
    ) -> None:
        self._policy = DecodingPolicy(spec, lent)
        verify.check_kernels(self._policy, "a decoding step", self._probe)
        self._policy.free_derived_weights()
        self._tokenizer = tokenizer
        self._capacity = spec.context_tokens
        self._config = config
        self._version = version

        self._sequences: dict[int, Sequence] = {}  # by request id, oldest first
        self._request_ids: dict[Sequence, int] = {}
        self._trainer_prefill: Prefill | None = None

    def describe(self) -> EngineInfo:
        return EngineInfo(self._capacity, self._policy.why_unshared, self._policy.kernel_report)

    @if_out_of_memory(
        "It", "Lower engine.cache_tokens, engine.max_batch, engine.prefill_tokens or rollout.max_context_tokens."
    )
    @torch.inference_mode()
    def step(self, added: dict[int, Request], cancelled: list[int]) -> dict[int, Turn]:
        """Take in and cancel requests, run one forward pass, and return the turns that it finished, all by id."""
        for request_id, request in added.items():
            self._add(request_id, request)
        for request_id in cancelled:
            if request_id in self._sequences:
                self._remove(request_id)
        if not self._sequences:
            return {}

        if self._trainer_prefill and isinstance(self._runner, PrefixCachingRunner):
            requests = (sequence.request for sequence in self._sequences.values())
            self._runner.borrow_prefix(requests, self._trainer_prefill)

        batch = list(islice(self._sequences.values(), self._config.max_batch))
        ready, logits = self._runner.advance(batch)

        finished: dict[int, Turn] = {}
        for sequence, (token, logprob) in zip(ready, sample(logits, ready), strict=True):
            sequence.append(token, logprob, self._version)
            finish = finish_reason(sequence.tokens, sequence.sampled, sequence.request.sampling, self._tokenizer)
            if finish:
                request_id = self._request_ids[sequence]
                finished[request_id] = sequence.to_turn(finish)
                self._remove(request_id)
        return finished

    def load_weights(
        self, weights: Iterable[tuple[str, Tensor]], lent: bool = False, prefill: Prefill | None = None
    ) -> None:
        """Replace some of the weights. Call `restart` once all are in.

        `lent` tensors are the trainer's own, and may be kept without a copy: a colocated engine is at rest whenever
        the trainer changes them. `prefill` is the trainer's forward pass, which then computes the prompts' common
        prefix for both.
        """
        self._policy.load_weights(weights, lent)
        self._trainer_prefill = prefill

    def load_weights_file(self, path: Path) -> None:
        """Replace the weights that a safetensors file has."""
        self.load_weights(load_file(path).items())

    def restart(self, version: int) -> None:
        """Drop the KV cache, so that every later token is wholly the work of the policy of this `version`."""
        self._runner.clear()
        self._version = version

    def free_memory(self, for_another_process: bool = False) -> None:
        """Free the KV cache, and all that can be derived again from the weights."""
        self._runner.clear()
        self._policy.free_derived_weights()
        if for_another_process:
            torch.cuda.empty_cache()

    @functools.cached_property
    def _runner(self) -> ModelRunner:
        """It is made when it is first needed, so that its cache is sized after the trainer has loaded."""
        config, policy = self._config, self._policy
        sizes = CacheSizes.of(policy.model, policy.dtype)
        tokens = config.cache_tokens or sizes.tokens_in(cache_budget(str(policy.device), config.placement))
        return self._new_runner(tokens, config.prefill_tokens)

    def _new_runner(self, cache_tokens: int, prefill_tokens: int) -> ModelRunner:
        policy = self._policy
        if not policy.shares_prefixes:
            return TransformersRunner(policy, cache_tokens, prefill_tokens)
        if not policy.state_bytes:
            return PrefixCachingRunner(policy, cache_tokens, prefill_tokens)
        states = CacheSizes.of(policy.model, policy.dtype).most_states(cache_tokens)
        return HybridRunner(policy, cache_tokens, prefill_tokens, states)

    @torch.inference_mode()
    def _probe(self) -> list[Tensor]:
        """The logits after a prefill and after one decoding step, for the start-up check."""
        runner = self._new_runner(PROBE_CACHE_TOKENS, PROBE_CACHE_TOKENS)
        sequences = [Sequence(Request(ids[:-1], Sampling(2), seed=0)) for ids in verify.PROBE_SEQUENCES]
        _, after_prefill = runner.advance(sequences)
        for sequence, ids in zip(sequences, verify.PROBE_SEQUENCES, strict=True):
            sequence.append(ids[-1], logprob=0.0, version=0)
        _, after_decoding = runner.advance(sequences)
        # Only the differences between logits mean anything.
        return [logits - logits.mean(-1, keepdim=True) for logits in (after_prefill, after_decoding)]

    def _add(self, request_id: int, request: Request) -> None:
        sequence = Sequence(request)
        self._sequences[request_id] = sequence
        self._request_ids[sequence] = request_id

    def _remove(self, request_id: int) -> None:
        sequence = self._sequences.pop(request_id)
        del self._request_ids[sequence]
        self._runner.release(sequence)
