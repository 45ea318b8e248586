"""Long prefixes that are computed once for all the micro-batches that begin with them."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from skerry.attention.interface import Scoring
from skerry.attention.prefix_tree import PrefixTree, Tokens
from skerry.attention.tree import TreeAttention
from skerry.kernels.choice import Kernels

LEAST_PREFILL = 256  # the shortest prefix that the trainer computes for the engine too


class SharedPrefix:
    """A prefix of several micro-batches. Its `ids` begin with those of its `parent`, a shorter one.

    A forward pass opens it. From then on, detached copies of its keys and values stand in for its tokens, and collect
    the gradient of each micro-batch. `close` then makes the prefix's one backward pass.
    """

    def __init__(self, ids: Tokens, parent: "SharedPrefix | None") -> None:
        self.ids = ids
        self.parent = parent
        self.detached_kv: list[Tensor] = []  # each layer's keys, then its values: [tokens, key_heads, head_dim]
        self._attached_kv: list[Tensor] = []  # the same, in autograd's graph

    @property
    def is_open(self) -> bool:
        return bool(self.detached_kv)

    def keep(self, keys_or_values: Tensor) -> None:
        """Take the next tensor of the forward pass that opens this prefix."""
        self._attached_kv.append(keys_or_values)
        # In fp32, since many gradients add up in it.
        self.detached_kv.append(keys_or_values.detach().float().requires_grad_(keys_or_values.requires_grad))

    def adopt(self, other: "SharedPrefix") -> None:
        """Take over the forward pass of an open prefix, if that has the same tokens."""
        if not self.parent and np.array_equal(self.ids, other.ids):
            self._attached_kv = other._attached_kv
            self.detached_kv = other.detached_kv

    def close(self) -> None:
        """Pass the collected gradient on to the weights and the parent, and free the keys and values."""
        pairs = zip(self._attached_kv, self.detached_kv, strict=True)
        due = [(attached, detached.grad) for attached, detached in pairs if detached.grad is not None]
        self._attached_kv = []
        self.detached_kv = []
        torch.autograd.backward([tensor for tensor, _ in due], [grad for _, grad in due])


def length(prefix: SharedPrefix | None) -> int:
    return len(prefix.ids) if prefix else 0


def lineage(prefix: SharedPrefix | None) -> Iterator[SharedPrefix]:
    """A prefix and its ancestors, longest first."""
    while prefix:
        yield prefix
        prefix = prefix.parent


class SharedPrefixAttention(TreeAttention):
    """Attention on a tree whose first nodes are those of the open `prefix`, which are not computed again.

    If the tree is itself a shared prefix, `opens` is that one, and is given the keys and values.
    """

    def __init__(
        self, tree: PrefixTree, kernels: Kernels, prefix: SharedPrefix | None, opens: SharedPrefix | None
    ) -> None:
        super().__init__(tree, kernels, is_query=tree.positions() >= length(prefix))
        self._prefix = prefix
        self._opens = opens
        self._kv_indices = itertools.count()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        return super().__call__(query, self._with_prefix(key), self._with_prefix(value), scoring)

    def _with_prefix(self, keys_or_values: Tensor) -> Tensor:
        if self._prefix:
            earlier = self._prefix.detached_kv[next(self._kv_indices)]
            keys_or_values = torch.cat([earlier.to(keys_or_values.dtype), keys_or_values])
        if self._opens:
            self._opens.keep(keys_or_values)
        return keys_or_values
