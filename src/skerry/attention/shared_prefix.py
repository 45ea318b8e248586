"""Long prefixes that are computed once for all the micro-batches that begin with them."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skerry.attention.forest import Forest
from skerry.attention.interface import Scoring
from skerry.attention.prefix_tree import PrefixTree, Tokens
from skerry.attention.tree import TreeAttention
from skerry.kernels.choice import Kernels
from skerry.kernels.torch_scan import Scan

LEAST_PREFILL = 256  # the shortest prefix that the trainer computes for the engine too


class Prefilled(NamedTuple):
    """All that later tokens need of a prefix."""

    keys_and_values: list[Tensor]  # each attention layer's keys, then its values: [tokens, key_heads, head_dim]
    states: list[Tensor]  # of each operation of the recurrent layers: [1, ...]


class SharedPrefix:
    """A prefix of several micro-batches. Its `ids` begin with those of its `parent`, a shorter one.

    A forward pass opens it. From then on, detached copies of its keys, values and states stand in for its tokens, and
    collect the gradient of each micro-batch. `close` then makes the prefix's one backward pass.
    """

    def __init__(self, ids: Tokens, parent: SharedPrefix | None) -> None:
        self.ids = ids
        self.parent = parent
        self.detached = Prefilled([], [])
        self._pairs: list[tuple[Tensor, Tensor]] = []  # each of those in autograd's graph, and detached

    @property
    def is_open(self) -> bool:
        return bool(self._pairs)

    def detach(self, tensor: Tensor) -> Tensor:
        """The stand-in for a tensor of the forward pass that opens this prefix."""
        # In fp32, since many gradients add up in it.
        detached = tensor.detach().float().requires_grad_(tensor.requires_grad)
        self._pairs.append((tensor, detached))
        return detached

    def adopt(self, other: SharedPrefix) -> None:
        """Take over the forward pass of an open prefix, if that has the same tokens."""
        if not self.parent and np.array_equal(self.ids, other.ids):
            self._pairs = other._pairs
            self.detached = other.detached

    def close(self) -> None:
        """Pass the collected gradient on to the weights and the parent, and free what was kept."""
        due = [(attached, detached.grad) for attached, detached in self._pairs if detached.grad is not None]
        self._pairs = []
        self.detached = Prefilled([], [])
        torch.autograd.backward([tensor for tensor, _ in due], [grad for _, grad in due])


def length(prefix: SharedPrefix | None) -> int:
    return len(prefix.ids) if prefix else 0


def lineage(prefix: SharedPrefix | None) -> Iterator[SharedPrefix]:
    """A prefix and its ancestors, longest first."""
    while prefix:
        yield prefix
        prefix = prefix.parent


class SharedPrefixAttention(TreeAttention):
    """The `Attention` on a tree whose first nodes are those of the open `prefix`, which are not computed again.

    If the tree is itself a shared prefix, `opens` is that one, and is given the keys, values and states.
    """

    read_rows: Tensor | None = None

    def __init__(
        self,
        tree: PrefixTree,
        kernels: Kernels,
        device: torch.device,
        prefix: SharedPrefix | None = None,
        opens: SharedPrefix | None = None,
    ) -> None:
        super().__init__(tree, kernels, is_query=tree.positions() >= length(prefix))
        self._kernels = kernels
        self._device = device
        self._prefix = prefix
        self._opens = opens
        self._kv_indices = itertools.count()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        return super().__call__(query, self._with_prefix(key), self._with_prefix(value), scoring)

    @functools.cached_property
    def recurrence(self) -> SharedPrefixRecurrence:
        skipped = length(self._prefix)
        parents = self.visibility.tree.parents()[skipped:] - skipped  # the prefix's last token becomes ~0
        ends = np.array([len(parents) - 1] if self._opens else [], np.int64)
        return SharedPrefixRecurrence(Forest(parents, ends, self._kernels, self._device), self._prefix, self._opens)

    def _with_prefix(self, keys_or_values: Tensor) -> Tensor:
        if self._prefix:
            earlier = self._prefix.detached.keys_and_values[next(self._kv_indices)]
            keys_or_values = torch.cat([earlier.to(keys_or_values.dtype), keys_or_values])
        if self._opens:
            self._opens.detached.keys_and_values.append(self._opens.detach(keys_or_values))
        return keys_or_values


class SharedPrefixRecurrence:
    """The `Recurrence` of such a tree. Its one starting state is the prefix's, or else zero."""

    def __init__(self, forest: Forest, prefix: SharedPrefix | None, opens: SharedPrefix | None) -> None:
        self._forest = forest
        self._prefix_states = iter(prefix.detached.states) if prefix else None
        self._opens = opens

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._keep(*self._forest.convolve(x, weight, self._start(x, weight[1:].shape)))

    def scan(self, inputs: Scan) -> Tensor:
        return self._keep(*self._forest.scan(inputs, self._start(inputs.value, inputs.state_shape)))

    def _start(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        return next(self._prefix_states) if self._prefix_states else like.new_zeros(1, *shape)

    def _keep(self, output: Tensor, last_state: Tensor) -> Tensor:
        if self._opens:
            self._opens.detached.states.append(self._opens.detach(last_state))
        return output
