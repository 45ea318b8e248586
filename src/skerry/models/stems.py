"""Long prefixes that are computed once for all the micro-batches that hang from them."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from skerry.models.forest import Forest, Ints
from skerry.models.kernels import Scoring
from skerry.models.tree_attention import TreeAttention

LEAST_PREFILL = 256  # the shortest prefix that is worth a forward of its own, to save the engine's


class Stem:
    """While it is open, its keys and values stand in for its tokens, and gather the gradient that is due to them."""

    def __init__(self, ids: Ints, parent: "Stem | None") -> None:
        self.ids, self.parent = ids, parent  # the ids begin with the parent's
        self.stand_ins: list[Tensor] = []  # each layer's keys, then its values
        self._computed: list[Tensor] = []

    def keep(self, tensor: Tensor) -> None:
        self._computed.append(tensor)
        # In fp32, since many gradients add up in it.
        self.stand_ins.append(tensor.detach().float().requires_grad_(tensor.requires_grad))

    def adopt(self, other: "Stem") -> None:
        """Take over the work of an open stem, if that has the same tokens."""
        if not self.parent and np.array_equal(self.ids, other.ids):
            self._computed, self.stand_ins = other._computed, other.stand_ins

    def close(self) -> None:
        """Pass the gathered gradient on, to the weights and the parent."""
        due = [(x, twin.grad) for x, twin in zip(self._computed, self.stand_ins, strict=True) if twin.grad is not None]
        self._computed, self.stand_ins = [], []
        torch.autograd.backward([x for x, _ in due], [grad for _, grad in due])


def length(stem: Stem | None) -> int:
    return len(stem.ids) if stem else 0


def lineage(stem: Stem | None) -> Iterator[Stem]:
    while stem:
        yield stem
        stem = stem.parent


class StemAttention(TreeAttention):
    """For a forest whose first nodes are those of the open `stem`. If the forest is itself a stem, it `opens` that."""

    def __init__(self, forest: Forest, stem: Stem | None, opens: Stem | None) -> None:
        super().__init__(forest, forest.positions() >= length(stem))
        self._stem, self._opens, self._calls_so_far = stem, opens, itertools.count()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        return super().__call__(query, self._whole(key), self._whole(value), scoring)

    def _whole(self, own: Tensor) -> Tensor:
        whole = torch.cat([self._stem.stand_ins[next(self._calls_so_far)].to(own.dtype), own]) if self._stem else own
        if self._opens:
            self._opens.keep(whole)
        return whole
