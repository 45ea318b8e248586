"""The attention of one forward pass of the embedded engine. It writes to the KV cache, and reads from it."""

import numpy as np
import torch
from torch import Tensor

from skerry.attention.gathered_decode import GatheredDecodeAttention
from skerry.attention.interface import DecodeAttention, KVCache, Recurrence, Scoring
from skerry.attention.paged_decode import PagedDecodeAttention
from skerry.attention.prefix_tree import PrefixTree
from skerry.attention.tree import TreeAttention
from skerry.kernels.aligned_memory import grown
from skerry.kernels.common import Ints
from skerry.models.policy import Policy


class CachedAttention:
    """An `Attention` whose rows are the tokens to prefill, and then those to decode.

    `caches` has an entry for each layer, which this makes or grows to `slot_count` slots. A path is the cache slots of
    one sequence, and paths are given in tree order.
    """

    read_rows: Tensor | None = None
    recurrence: Recurrence  # whoever runs a hybrid model sets it

    def __init__(self, policy: Policy, caches: list[KVCache], slot_count: int) -> None:
        self.row_of: dict[int, int] = {}  # by slot
        self.prefill_parents = np.empty(0, np.int64)  # for each row to prefill, the slot before it, or -1
        self._policy = policy
        self._caches = caches
        self._slot_count = slot_count
        self._positions: list[Ints] = []
        self._written = torch.empty(0, dtype=torch.int64, device=policy.device)  # each row's slot
        self._prefill: TreeAttention | None = None
        self._prefill_slots = self._written  # of the keys that it reads
        self._decode: DecodeAttention | None = None
        self._layer = 0

    @property
    def positions(self) -> Ints:
        """Each row's position in its sequence."""
        return np.concatenate(self._positions)

    def add_prefill(self, paths: list[Ints], new_slots: list[int]) -> None:
        """Add a row for each of `new_slots` that lies on these paths."""
        tree = PrefixTree(paths)
        slots = tree.tokens()
        is_new = np.isin(slots, new_slots)
        self._prefill = TreeAttention(tree, self._policy.kernels, is_query=is_new)
        self._prefill_slots = self._policy.tensor(slots)
        parents = tree.parents()[is_new]
        self.prefill_parents = np.where(parents < 0, -1, slots[parents])
        self._add_rows(slots[is_new], self._prefill.visibility.query_positions)

    def add_decode(self, paths: list[Ints]) -> None:
        """Add a row for the last token of each path."""
        lengths = np.array([len(path) for path in paths])
        match self._policy.kernels.decode_attention:
            case "triton":
                stops = lengths.cumsum()
                arrays = (np.concatenate(paths), stops - lengths, stops)
                self._decode = PagedDecodeAttention(*map(self._policy.tensor, arrays))
            case "loops":
                from skerry.attention.loop_decode import LoopDecodeAttention  # it imports Numba

                self._decode = LoopDecodeAttention(paths)
            case "torch":
                self._decode = GatheredDecodeAttention(paths)
        self._add_rows(np.array([path[-1] for path in paths]), lengths - 1)

    def decode_only(self, written: Tensor, attention: DecodeAttention) -> None:
        """Set all rows from tensors alone, as a CUDA graph needs. `written` [rows] has each row's slot."""
        self._written = written
        self._decode = attention

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        cache = self._next_cache(key, value)
        cache.keys.index_copy_(0, self._written, key)
        cache.values.index_copy_(0, self._written, value)
        if self._prefill is None:
            assert self._decode is not None
            return self._decode(query, cache, scoring)

        prefill_rows = len(self._prefill.visibility.query_positions)
        keys, values = (part.index_select(0, self._prefill_slots) for part in cache)
        prefilled = self._prefill(query[:prefill_rows], keys, values, scoring)
        if self._decode is None:
            return prefilled
        return torch.cat([prefilled, self._decode(query[prefill_rows:], cache, scoring)])

    def _add_rows(self, slots: Ints, positions: Ints) -> None:
        self.row_of |= {slot: row for row, slot in enumerate(slots.tolist(), len(self._written))}
        self._written = torch.cat([self._written, self._policy.tensor(slots)])
        self._positions.append(positions)

    def _next_cache(self, key: Tensor, value: Tensor) -> KVCache:
        """The cache of the layer that is calling, with enough slots."""
        layer = self._layer
        self._layer += 1
        if layer == len(self._caches):
            self._caches.append(KVCache(key[:0], value[:0]))
        if len(self._caches[layer].keys) < self._slot_count:
            self._caches[layer] = KVCache(*(grown(part, self._slot_count) for part in self._caches[layer]))
        return self._caches[layer]
