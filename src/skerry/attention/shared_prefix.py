"""Long prefixes that are computed once for all the micro-batches that hang from them."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from skerry.attention.dense_block import Scoring
from skerry.attention.prefix_tree import Ints, PrefixTree
from skerry.attention.tiled import TreeAttention

LEAST_PREFILL = 256  # the shortest prefix that is worth a forward of its own, to save the engine's


class SharedPrefix:
    """While it is open, its keys and values stand in for its tokens, and gather the gradient that is due to them."""

    def __init__(self, ids: Ints, parent: "SharedPrefix | None") -> None:
        self.ids, self.parent = ids, parent  # the ids begin with the parent's
        self.detached_kv: list[Tensor] = []  # each layer's keys, then its values
        self._computed: list[Tensor] = []

    def keep(self, tensor: Tensor) -> None:
        self._computed.append(tensor)
        # In fp32, since many gradients add up in it.
        self.detached_kv.append(tensor.detach().float().requires_grad_(tensor.requires_grad))

    def adopt(self, other: "SharedPrefix") -> None:
        """Take over the work of an open stem, if that has the same tokens."""
        if not self.parent and np.array_equal(self.ids, other.ids):
            self._computed, self.detached_kv = other._computed, other.detached_kv

    def close(self) -> None:
        """Pass the gathered gradient on, to the weights and the parent."""
        due = [
            (x, twin.grad) for x, twin in zip(self._computed, self.detached_kv, strict=True) if twin.grad is not None
        ]
        self._computed, self.detached_kv = [], []
        torch.autograd.backward([x for x, _ in due], [grad for _, grad in due])


def length(stem: SharedPrefix | None) -> int:
    return len(stem.ids) if stem else 0


def lineage(stem: SharedPrefix | None) -> Iterator[SharedPrefix]:
    while stem:
        yield stem
        stem = stem.parent


class SharedPrefixAttention(TreeAttention):
    """For a forest whose first nodes are those of the open `stem`. If the forest is itself a stem, it `opens` that."""

    def __init__(self, forest: PrefixTree, stem: SharedPrefix | None, opens: SharedPrefix | None) -> None:
        super().__init__(forest, forest.positions() >= length(stem))
        self._stem, self._opens, self._calls_so_far = stem, opens, itertools.count()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        return super().__call__(query, self._whole(key), self._whole(value), scoring)

    def _whole(self, own: Tensor) -> Tensor:
        whole = torch.cat([self._stem.detached_kv[next(self._calls_so_far)].to(own.dtype), own]) if self._stem else own
        if self._opens:
            self._opens.keep(whole)
        return whole
