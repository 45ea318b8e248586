"""The engine's path for models that cannot share prefixes: their own forward and their own cache."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from skerry.engines.embedded.sampling import Generation
from skerry.models.policy import Policy

HEADROOM = 256  # tokens that are reserved at a time, since most replies end long before their limit


@dataclass
class Cohort:
    """Requests that entered together with one length. They need no padding, which recurrent layers would take in."""

    rows: list[Generation]
    reserved: int  # tokens for each row
    length: int
    cache: dict[str, Any] = field(default_factory=dict)


class TransformersRunner:
    """The cohorts' caches hold `capacity` tokens in all. A sequence that is longer runs alone."""

    def __init__(self, policy: Policy, capacity: int, prefill_tokens: int) -> None:
        self._policy, self._capacity, self._prefill_tokens = policy, capacity, prefill_tokens
        self.clear()

    def clear(self) -> None:
        self._cohorts: list[Cohort] = []
        self._running: set[Generation] = set()

    def release(self, generation: Generation) -> None:
        self._running.discard(generation)
        self._cohorts = [cohort for cohort in self._cohorts if not self._running.isdisjoint(cohort.rows)]

    def advance(self, generations: Sequence[Generation]) -> tuple[list[Generation], Tensor]:
        self._extend_reservations()
        self._admit(generations)
        ready, logits = [], []
        for cohort in self._cohorts:
            live = [row for row, generation in enumerate(cohort.rows) if generation in self._running]
            ready += [cohort.rows[row] for row in live]
            logits.append(self._forward(cohort)[live])
        return ready, torch.cat(logits)

    def _room(self) -> int:
        return self._capacity - sum(cohort.reserved * len(cohort.rows) for cohort in self._cohorts)

    def _extend_reservations(self) -> None:
        """Where that takes more room than there is, the newest cohorts lose their caches and enter again later."""
        for cohort in self._cohorts:
            if cohort.length > cohort.reserved:
                cohort.reserved = max(map(_reservation, cohort.rows))
        while self._room() < 0 and sum(len(cohort.rows) for cohort in self._cohorts) > 1:
            self._running.difference_update(self._cohorts.pop().rows)

    def _admit(self, generations: Sequence[Generation]) -> None:
        room = self._room()
        by_shape: dict[tuple[int, int], list[Generation]] = defaultdict(list)
        for generation in generations:
            if generation not in self._running:
                reserved = _reservation(generation)
                room -= reserved
                if room < 0 and self._running:
                    break
                self._running.add(generation)
                if generation.request.images:
                    self._cohorts.append(Cohort([generation], reserved, len(generation.tokens)))
                else:
                    by_shape[len(generation.tokens), reserved].append(generation)
        for (length, reserved), entering in by_shape.items():
            size = max(1, self._prefill_tokens // length)
            for start in range(0, len(entering), size):
                self._cohorts.append(Cohort(entering[start : start + size], reserved, length))

    def _forward(self, cohort: Cohort) -> Tensor:
        if cohort.length - 1 == self._policy.rope_switch:
            cohort.cache = {}  # every position is encoded anew from here
        start = cohort.length - 1 if cohort.cache else 0
        # A finished row idles on a filler token, because not every cache can drop one.
        ids = [row.tokens[start:] if row in self._running else [0] * (cohort.length - start) for row in cohort.rows]
        inputs = {"input_ids": self._policy.tensor(ids), "use_cache": True, **cohort.cache}
        if images := cohort.rows[0].request.images:
            inputs |= self._policy.inputs(np.array(ids[0]), np.empty(0, np.int64), None, images) | {"use_cache": True}
        logits, output = self._policy.logits(inputs, slice(-1, None))
        # A model that keeps its images' position offsets on itself cannot take turns among caches.
        if not hasattr(self._policy.model.base_model, "rope_deltas") or not self._policy.processor:
            cohort.cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
        cohort.length += 1
        return logits[:, 0]


def _reservation(generation: Generation) -> int:
    return min(generation.most_tokens, len(generation.tokens) + HEADROOM)
