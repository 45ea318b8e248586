"""The engine's fast path: one forward prefills and decodes all running requests, each distinct token once."""

import math
import warnings
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skerry.attention import shared_prefix
from skerry.attention.dense_block import Scoring
from skerry.attention.gathered_decode import KVCache
from skerry.attention.loop_decode import LoopAttention
from skerry.attention.prefix_tree import Ints, PrefixTree, shared_lengths, tree_order
from skerry.attention.tiled import TreeAttention
from skerry.engines.embedded.graphs import DecodeGraph
from skerry.engines.embedded.prefix_cache import PrefixCache
from skerry.engines.embedded.sampling import Generation
from skerry.engines.protocol import Request
from skerry.engines.weights import Prefill
from skerry.errors import first_line
from skerry.kernels.aligned_memory import recurring
from skerry.models.policy import Policy

Decode = Callable[[Tensor, KVCache, Scoring], Tensor]
OVERSIZE_GROWTH = 1.25  # small, since memory is short by then


class PrefixCachingRunner:
    """Requests share a cache of `capacity` tokens. For a sequence that is longer, it grows until the next `clear`."""

    def __init__(self, policy: Policy, capacity: int, prefill_tokens: int) -> None:
        self._policy, self._capacity, self._prefill_tokens = policy, capacity, prefill_tokens
        self._paged = _paged_attention(policy.device)
        self._graph = DecodeGraph(self._decode_all, policy.device) if self._paged else None
        self._slots = 0
        self.clear()

    def clear(self) -> None:
        self._cache = PrefixCache(self._capacity)
        self._paths: dict[Generation, array[int]] = {}  # oldest first
        # One a layer. An idle cache takes no memory. They come back at their last size, since each growth costs
        # a copy and a new graph, and leaves holes in a CPU's heap.
        self._pools: list[KVCache] = []
        self._slots = min(self._slots, self._capacity)
        if self._graph:
            self._graph.forget()

    def borrow_prefix(self, requests: Iterable[Request], prefill: Prefill) -> None:
        """Have the trainer fill an empty cache with what all its prompts begin with. It needs that forward anyway."""
        if self._cache.extent or not (trained := [each for each in requests if each.sampling.is_for_training]):
            return
        prompts = [np.array(request.context[:-1]) for request in trained]
        ids = prompts[0][: min(shared_lengths(prompts)[1:], default=None)]
        if len(ids) >= shared_prefix.LEAST_PREFILL:
            self._cache.capacity = max(self._cache.capacity, len(ids) + 1)
            states = prefill(ids, trained[0].images)
            self._pools = list(map(KVCache, states[::2], states[1::2]))
            self._slots = max(self._slots, len(ids) + 1)  # so that they are copied before anything is written
            self._cache.release(self._cache.allocate(array("q"), ids.tolist(), len(ids)))

    def release(self, generation: Generation) -> None:
        if generation in self._paths:
            self._cache.release(self._paths.pop(generation))

    def advance(self, generations: Sequence[Generation]) -> tuple[list[Generation], Tensor]:
        """Run one forward. Returns the generations that are ready for a new token, and their logits."""
        self._make_room_for(generations[0])
        token_of, prefilling = self._schedule(generations)
        ready = [generation for generation, path in self._paths.items() if len(path) == len(generation.tokens)]
        if self._cache.extent > self._slots:
            self._slots = min(self._cache.capacity, self._more_slots())
            if self._graph:
                self._graph.forget()
        step, row_of = _Step(self._policy, self._pools, self._slots), dict[int, int]()
        if prefilling:
            row_of |= step.prefill(self._forest(prefilling), list(token_of))
        # A prompt that is wholly cached still needs its last token computed, for the logits.
        decoding = {self._paths[g][-1]: g for g in ready if self._paths[g][-1] not in row_of}
        token_of |= {slot: generation.tokens[-1] for slot, generation in decoding.items()}
        if self._graph and not prefilling and min(token_of.values()) >= 0:
            row_of = {slot: row for row, slot in enumerate(decoding)}
            paths = [np.array(self._paths[generation]) for generation in decoding.values()]
            logits = self._graph(np.array([token_of[slot] for slot in decoding]), paths)
            return ready, logits[self._policy.tensor([row_of[self._paths[generation][-1]] for generation in ready])]
        if decoding:
            row_of |= step.decode(self._forest(list(decoding.values())), self._paged)
        images = {
            digest: content for generation in self._paths for digest, content in generation.request.images.items()
        }
        inputs = self._policy.inputs(
            np.array([token_of[slot] for slot in row_of]), np.concatenate(step.positions), step, images
        )
        wanted = np.array([row_of[self._paths[generation][-1]] for generation in ready], np.int64)
        rows, copies = np.unique(wanted, return_inverse=True)
        are_distinct = len(rows) == len(wanted)
        columns = self._policy.tensor(wanted if are_distinct else rows)
        step.wanted = columns if prefilling else None
        logits, _ = self._policy.logits(inputs, columns)
        return ready, logits[0] if are_distinct else logits[0].index_select(0, self._policy.tensor(copies))

    def _make_room_for(self, oldest: Generation) -> None:
        """The oldest request can push all others out, so it always goes on if the cache holds it alone."""
        if len(oldest.tokens) > self._cache.capacity:
            self._cache.capacity = min(oldest.most_tokens, math.ceil(OVERSIZE_GROWTH * len(oldest.tokens)))

    def _more_slots(self) -> int:
        """Twice as many. On a CPU, the last growth goes to a size that will last, since each one strands memory."""
        extent = self._cache.extent
        most = extent + sum(generation.most_tokens - len(path) for generation, path in self._paths.items())
        return 2 * extent if self._graph or most > 4 * extent else int(1.15 * most)

    def _decode_all(
        self, ids: Tensor, positions: Tensor, written: Tensor, starts: Tensor, stops: Tensor, slots: Tensor
    ) -> Tensor:
        """A forward that only decodes, from tensors alone."""
        step = _Step(self._policy, self._pools, self._slots, written, self._paged(slots, starts, stops))
        inputs = {"input_ids": ids[None], "position_ids": positions[None], "skerry_attention": step, "use_cache": False}
        return self._policy.logits(inputs, slice(None))[0][0]

    def _schedule(self, generations: Sequence[Generation]) -> tuple[dict[int, int], list[Generation]]:
        """Give out slots, oldest request first. Returns each new slot's token, and the requests that prefill."""
        token_of: dict[int, int] = {}
        prefilling, budget = [], self._prefill_tokens
        for generation in generations:
            entering = generation not in self._paths
            path = self._paths.setdefault(generation, array("q"))
            self._cache.follow(path, generation.tokens)
            missing = len(generation.tokens) - len(path)
            # Entering needs room for everyone's next token too, or it would be pushed out at once.
            if entering and missing and (budget <= 0 or missing + len(self._paths) - 1 > self._cache.room):
                self.release(generation)
                break
            count = min(missing, max(budget, 1))
            while count > self._cache.room and generation in self._paths:
                self.release(next(reversed(self._paths)))
            if generation not in self._paths:
                break
            tokens = generation.tokens[len(path) : len(path) + count]
            token_of.update(zip(self._cache.allocate(path, generation.tokens, count), tokens, strict=True))
            if missing > 1 or (entering and missing):
                prefilling.append(generation)
                budget -= count
        return token_of, prefilling

    def _forest(self, generations: Sequence[Generation]) -> PrefixTree:
        paths = [np.array(self._paths[generation]) for generation in generations]
        return PrefixTree([paths[index] for index in tree_order(paths)])


class _Step:
    """The attention of one forward. Its rows are the tokens to prefill, then those to decode."""

    wanted: Tensor | None = None  # as in `TreeAttention`

    def __init__(
        self,
        policy: Policy,
        pools: list[KVCache],
        slots: int,
        written: Tensor | None = None,
        decode: Decode | None = None,
    ) -> None:
        self._policy, self._pools, self._slots = policy, pools, slots
        self._prefill: TreeAttention | None = None
        self._decode = decode
        self._written = torch.empty(0, dtype=torch.int64, device=policy.device) if written is None else written
        self._layer = 0
        self.positions: list[Ints] = []

    def prefill(self, forest: PrefixTree, new_slots: list[int]) -> dict[int, int]:
        slots = forest.tokens()
        is_new = np.isin(slots, new_slots)
        self._prefill, self._prefill_reads = TreeAttention(forest, is_new), self._policy.tensor(slots)
        return self._add_rows(slots[is_new], self._prefill.positions)

    def decode(self, forest: PrefixTree, paged: Any) -> dict[int, int]:
        paths, lengths = forest.sequences, np.array([len(path) for path in forest.sequences])
        if paged:
            self._decode = paged(
                *map(self._policy.tensor, (np.concatenate(paths), lengths.cumsum() - lengths, lengths.cumsum()))
            )
        else:
            self._decode = LoopAttention(forest)
        return self._add_rows(np.array([path[-1] for path in paths]), lengths - 1)

    def _add_rows(self, slots: Ints, positions: Ints) -> dict[int, int]:
        row_of = {slot: row for row, slot in enumerate(slots.tolist(), len(self._written))}
        self._written = torch.cat([self._written, self._policy.tensor(slots)])
        self.positions.append(positions)
        return row_of

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if self._layer == len(self._pools):
            self._pools.append(KVCache(key[:0], value[:0]))
        if (pool := self._pools[self._layer]).keys.shape[0] < self._slots:
            pool = self._pools[self._layer] = KVCache(*(_grown(part, self._slots) for part in pool))
        pool.keys.index_copy_(0, self._written, key)
        pool.values.index_copy_(0, self._written, value)
        self._layer += 1
        if self._prefill is None:
            assert self._decode
            return self._decode(query, pool, scoring)
        cached, split = [part.index_select(0, self._prefill_reads) for part in pool], len(self._prefill.positions)
        prefilled = self._prefill(query[:split], cached[0], cached[1], scoring)
        return torch.cat([prefilled, self._decode(query[split:], pool, scoring)]) if self._decode else prefilled


def _paged_attention(device: torch.device) -> Any:
    """`PagedAttention`, if it runs here: Triton needs a GPU that it knows and a C compiler."""
    if device.type != "cuda":
        return None
    try:
        from skerry.attention.paged_decode import PagedAttention

        ones, at = torch.ones(1, 1, 16, device=device), torch.zeros(1, dtype=torch.int64, device=device)
        return (
            PagedAttention
            if PagedAttention(at, at, at + 1)(ones, KVCache(ones, ones), Scoring(1.0)).equal(ones)
            else None
        )
    except Exception as error:
        warnings.warn(f"Decoding will be slow, because Triton does not run: {first_line(error)}", stacklevel=1)
        return None


def _grown(tensor: Tensor, rows: int) -> Tensor:
    larger = recurring(tensor, (rows, *tensor.shape[1:]))
    larger[: len(tensor)] = tensor
    return larger
