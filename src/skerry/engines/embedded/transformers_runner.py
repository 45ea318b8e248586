"""The engine's path for models that cannot share prefixes: transformers' own forward pass and its own cache."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from skerry.engines.embedded.sequence import Sequence
from skerry.models.policy import Policy

HEADROOM = 256  # tokens that are reserved at a time, since most replies end long before their limit
FILLER_TOKEN = 0


@dataclass
class Cohort:
    """Sequences that entered together with one length, and run as one batch.

    So they need no padding, which recurrent layers would take into their state.
    """

    rows: list[Sequence]  # also those that have finished
    reserved: int  # tokens of the cache, for each row
    length: int  # of each row
    cache: dict[str, Cache] = field(default_factory=dict)  # by the name of the model's argument


class TransformersRunner:
    """A `ModelRunner` whose cohorts' caches hold `capacity` tokens in all. A sequence that is longer runs alone."""

    def __init__(self, policy: Policy, capacity: int, prefill_tokens: int) -> None:
        self._policy = policy
        self._capacity = capacity
        self._prefill_tokens = prefill_tokens
        self._cohorts: list[Cohort] = []  # oldest first
        self._running: set[Sequence] = set()

    def advance(self, sequences: list[Sequence]) -> tuple[list[Sequence], Tensor]:
        """Run one forward pass for each cohort. Returns the running sequences and their logits."""
        self._extend_reservations()
        self._admit(sequences)

        ready: list[Sequence] = []
        logits: list[Tensor] = []
        for cohort in self._cohorts:
            running_rows = [row for row, sequence in enumerate(cohort.rows) if sequence in self._running]
            ready += [cohort.rows[row] for row in running_rows]
            logits.append(self._forward(cohort)[running_rows])
        return ready, torch.cat(logits)

    def release(self, sequence: Sequence) -> None:
        self._running.discard(sequence)
        self._cohorts = [cohort for cohort in self._cohorts if not self._running.isdisjoint(cohort.rows)]

    def clear(self) -> None:
        self._cohorts = []
        self._running = set()

    def _free_tokens(self) -> int:
        return self._capacity - sum(cohort.reserved * len(cohort.rows) for cohort in self._cohorts)

    def _extend_reservations(self) -> None:
        """Reserve more of the cache for the cohorts that have used up theirs.

        If that takes more than there is, the newest cohorts are preempted: they lose their caches, and enter again.
        """
        for cohort in self._cohorts:
            if cohort.length > cohort.reserved:
                cohort.reserved = max(map(_reservation, cohort.rows))

        while self._free_tokens() < 0 and sum(len(cohort.rows) for cohort in self._cohorts) > 1:
            newest = self._cohorts.pop()
            self._running.difference_update(newest.rows)

    def _admit(self, sequences: list[Sequence]) -> None:
        """Make cohorts of the waiting sequences, oldest first, as far as the cache has room."""
        free_tokens = self._free_tokens()
        by_shape: dict[tuple[int, int], list[Sequence]] = defaultdict(list)
        for sequence in sequences:
            if sequence in self._running:
                continue
            reserved = _reservation(sequence)
            free_tokens -= reserved
            if free_tokens < 0 and self._running:
                break

            self._running.add(sequence)
            if sequence.request.images:  # the processor's inputs are made for one sequence at a time
                self._cohorts.append(Cohort([sequence], reserved, len(sequence.tokens)))
            else:
                by_shape[len(sequence.tokens), reserved].append(sequence)

        for (length, reserved), entering in by_shape.items():
            size = max(1, self._prefill_tokens // length)
            for start in range(0, len(entering), size):
                self._cohorts.append(Cohort(entering[start : start + size], reserved, length))

    def _forward(self, cohort: Cohort) -> Tensor:
        """The logits [rows, vocabulary] of each row's next token."""
        if cohort.length - 1 == self._policy.rope_switch:
            cohort.cache = {}  # past this length, LongRoPE encodes every position anew
        start = cohort.length - 1 if cohort.cache else 0

        # A finished row idles on a filler token, because not every cache can drop a row.
        filler = [FILLER_TOKEN] * (cohort.length - start)
        ids = [sequence.tokens[start:] if sequence in self._running else filler for sequence in cohort.rows]
        inputs = {"input_ids": self._policy.tensor(ids), **cohort.cache}
        images = cohort.rows[0].request.images
        if images:
            no_positions = np.empty(0, np.int64)
            inputs |= self._policy.inputs(np.array(ids[0]), no_positions, None, images)

        logits, output = self._policy.logits(inputs | {"use_cache": True}, slice(-1, None))
        if self._can_keep_cache():
            cohort.cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
        cohort.length += 1
        return logits[:, 0]

    def _can_keep_cache(self) -> bool:
        """False for a model that keeps its images' position offsets on itself: it cannot take turns among caches."""
        return not (self._policy.processor and hasattr(self._policy.model.base_model, "rope_deltas"))


def _reservation(sequence: Sequence) -> int:
    return min(sequence.max_tokens, len(sequence.tokens) + HEADROOM)
