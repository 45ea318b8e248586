"""The engine's fast path: one forward pass prefills and decodes all running sequences, each distinct token once."""

import math
from array import array
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from skerry.attention import shared_prefix
from skerry.attention.interface import KVCache
from skerry.attention.paged_decode import PagedDecodeAttention
from skerry.attention.prefix_tree import shared_lengths, tree_order
from skerry.attention.shared_prefix import Prefilled
from skerry.engines.embedded.cached_attention import CachedAttention
from skerry.engines.embedded.graphs import DecodeGraph
from skerry.engines.embedded.prefix_cache import PrefixCache, new_path
from skerry.engines.embedded.sequence import Sequence
from skerry.engines.protocol import Request
from skerry.engines.weights import Prefill
from skerry.kernels.common import Ints
from skerry.models.policy import Policy

OVERSIZE_GROWTH = 1.25  # small, since memory is short by then
LAST_GROWTH_MARGIN = 1.15


class Schedule(NamedTuple):
    """The work of one forward pass."""

    token_of: dict[int, int]  # by the slot that it is computed into
    owner_of: dict[int, Sequence]  # likewise: the oldest sequence that it is computed for
    prefilling: list[Sequence]


class PrefixCachingRunner:
    """A `ModelRunner` whose sequences share a cache of `capacity` tokens.

    For a sequence that is longer, the cache grows until the next `clear`.
    """

    def __init__(self, policy: Policy, capacity: int, prefill_tokens: int) -> None:
        self._policy = policy
        self._capacity = capacity
        self._prefill_tokens = prefill_tokens
        self._graph: DecodeGraph | None = None
        if policy.kernels.decode_attention == "triton":
            self._graph = DecodeGraph(self._decode_from_tensors, policy.device)
        self._slot_count = 0  # of the cache's tensors, which grow as they are needed
        self.clear()

    def clear(self) -> None:
        self._cache = PrefixCache(self._capacity)
        self._paths: dict[Sequence, array[int]] = {}  # of the running sequences, oldest first
        # An idle cache takes no memory. Its tensors come back at their last size, since each growth costs a copy and
        # a new graph, and leaves holes in a CPU's heap.
        self._kv_caches: list[KVCache] = []  # one a layer
        self._resize(min(self._slot_count, self._capacity))

    def borrow_prefix(self, requests: Iterable[Request], prefill: Prefill) -> None:
        """Have the trainer fill an empty cache with what all its prompts begin with. It needs that forward anyway."""
        if self._cache.extent:
            return
        for_training = [request for request in requests if request.sampling.is_for_training]
        if not for_training:
            return
        prompts = [np.array(request.context[:-1]) for request in for_training]
        ids = prompts[0][: min(shared_lengths(prompts)[1:], default=None)]
        if len(ids) < shared_prefix.LEAST_PREFILL:
            return

        prefilled = prefill(ids, for_training[0].images)
        if prefilled:
            self._cache.capacity = max(self._cache.capacity, len(ids) + 1)
            slots = self._cache.allocate(new_path(), ids.tolist(), len(ids))
            self._cache.release(slots)
            self._take_prefix(prefilled, slots[-1])

    def release(self, sequence: Sequence) -> None:
        if sequence in self._paths:
            self._cache.release(self._paths.pop(sequence))

    def advance(self, sequences: list[Sequence]) -> tuple[list[Sequence], Tensor]:
        """Run one forward pass. Returns the sequences that are ready for a new token, and their logits."""
        self._make_room_for(sequences[0])
        schedule = self._schedule(sequences)
        if self._cache.extent > self._slot_count:
            self._resize(min(self._cache.capacity, self._next_slot_count()))

        attention = CachedAttention(self._policy, self._kv_caches, self._slot_count)
        if schedule.prefilling:
            attention.add_prefill(self._in_tree_order(schedule.prefilling), list(schedule.token_of))

        ready = [sequence for sequence, path in self._paths.items() if len(path) == len(sequence.tokens)]
        last_slots = [self._paths[sequence][-1] for sequence in ready]
        # This includes a prompt that is wholly cached: its last token is computed again, for the logits.
        decoding = {slot: each for slot, each in zip(last_slots, ready, strict=True) if slot not in attention.row_of}
        for slot, sequence in decoding.items():
            schedule.token_of[slot] = sequence.tokens[-1]
            schedule.owner_of.setdefault(slot, sequence)

        has_image_tokens = min(schedule.token_of.values()) < 0
        if self._graph and not schedule.prefilling and not has_image_tokens:
            states = self._add_states(attention, schedule, list(decoding))
            return ready, self._replay(self._graph, decoding, states, last_slots)
        if decoding:
            attention.add_decode(self._in_tree_order(decoding.values()))
        self._add_states(attention, schedule, list(attention.row_of)[len(attention.prefill_parents) :])
        return ready, self._forward(attention, schedule, last_slots)

    # What a hybrid model does in another way

    def _take_prefix(self, prefilled: Prefilled, last_slot: int) -> None:
        """Fill the first slots."""
        tensors = prefilled.keys_and_values
        self._kv_caches = list(map(KVCache, tensors[::2], tensors[1::2], strict=True))
        self._resize(max(self._slot_count, last_slot + 2))  # so that they are copied before anything is written

    def _follow(self, sequence: Sequence, path: array[int], schedule: Schedule) -> None:
        """Extend a path by the tokens that need not be computed for it."""
        self._cache.follow(path, sequence.tokens)

    def _add_states(self, attention: CachedAttention, schedule: Schedule, decoding: list[int]) -> list[int]:
        """Give `attention` its recurrence. Returns the index of the state for each slot that is decoded."""
        return [0] * len(decoding)

    def _decode_states(self, attention: CachedAttention, indices: Tensor) -> None:
        """Likewise, for a pass that only decodes, from those indices."""

    # Forward passes

    def _forward(self, attention: CachedAttention, schedule: Schedule, last_slots: list[int]) -> Tensor:
        """Compute the rows of `attention`, and return the logits [last_slots, vocabulary]."""
        policy = self._policy
        ids = np.array([schedule.token_of[slot] for slot in attention.row_of])
        images = {digest: content for sequence in self._paths for digest, content in sequence.request.images.items()}
        positions = attention.positions
        if images and policy.has_grid_positions:
            positions = self._grid_positions([schedule.owner_of[slot] for slot in attention.row_of], positions)
        inputs = policy.inputs(ids, positions, attention, images)

        # Equal prompts end in the same row, whose logits are computed once.
        rows = np.array([attention.row_of[slot] for slot in last_slots], np.int64)
        distinct_rows, copies = np.unique(rows, return_inverse=True)
        are_distinct = len(distinct_rows) == len(rows)
        read_rows = policy.tensor(rows if are_distinct else distinct_rows)
        attention.read_rows = read_rows if schedule.prefilling else None
        logits, _ = policy.logits(inputs, read_rows)
        return logits[0] if are_distinct else logits[0].index_select(0, policy.tensor(copies))

    def _replay(
        self, graph: DecodeGraph, decoding: dict[int, Sequence], states: list[int], last_slots: list[int]
    ) -> Tensor:
        """Decode by the CUDA graph, and return the logits [last_slots, vocabulary]."""
        sequences = list(decoding.values())
        ids = np.array([sequence.tokens[-1] for sequence in sequences])
        positions = np.array([len(sequence.tokens) - 1 for sequence in sequences])
        if self._policy.has_grid_positions:
            positions = self._grid_positions(sequences, positions)[0]  # a text token's three are equal
        logits = graph(ids, positions, np.array(states), [np.array(self._paths[sequence]) for sequence in sequences])
        row_of = {slot: row for row, slot in enumerate(decoding)}
        return logits[self._policy.tensor([row_of[slot] for slot in last_slots])]

    def _decode_from_tensors(
        self,
        ids: Tensor,
        positions: Tensor,
        states: Tensor,
        written: Tensor,
        starts: Tensor,
        stops: Tensor,
        slots: Tensor,
    ) -> Tensor:
        """The forward pass that the graph captures: see `DecodeGraph`."""
        attention = CachedAttention(self._policy, self._kv_caches, self._slot_count)
        attention.decode_only(written, PagedDecodeAttention(slots, starts, stops))
        self._decode_states(attention, states)
        inputs = {"input_ids": ids[None], "position_ids": positions[None], "skerry_attention": attention}
        logits, _ = self._policy.logits(inputs | {"use_cache": False}, slice(None))
        return logits[0]

    def _grid_positions(self, sequences: list[Sequence], indices: Ints) -> Ints:
        """The positions [3, rows] of the token `indices[i]` of each `sequences[i]`: see `Vision.positions`."""
        assert self._policy.vision is not None
        columns = []
        for sequence, index in zip(sequences, indices.tolist(), strict=True):
            if sequence.positions is None:
                with_a_reply = np.array([*sequence.request.context, 0])
                sequence.positions = self._policy.vision.positions(with_a_reply, sequence.request.images)
            known = min(index, len(sequence.request.context))
            columns.append(sequence.positions[:, known] + index - known)
        return np.stack(columns, 1)

    # Scheduling

    def _schedule(self, sequences: list[Sequence]) -> Schedule:
        """Give out slots, oldest sequence first. When the cache is full, the newest sequences are preempted."""
        schedule = Schedule({}, {}, [])
        budget = self._prefill_tokens
        for sequence in sequences:
            is_entering = sequence not in self._paths
            path = self._paths.setdefault(sequence, new_path())
            computed = len(path)
            self._follow(sequence, path, schedule)
            missing = len(sequence.tokens) - len(path)
            is_decoding = missing == 1 and len(path) == computed and not is_entering

            # It needs room for the next token of each of the others too, or it would be preempted at once.
            has_room = missing + len(self._paths) - 1 <= self._cache.room
            if is_entering and missing and (budget <= 0 or not has_room):
                self.release(sequence)
                break

            count = min(missing, max(budget, 1))
            while count > self._cache.room and sequence in self._paths:
                self.release(next(reversed(self._paths)))
            if sequence not in self._paths:
                break

            tokens = sequence.tokens[len(path) : len(path) + count]
            slots = self._cache.allocate(path, sequence.tokens, count)
            schedule.token_of.update(zip(slots, tokens, strict=True))
            schedule.owner_of.update(dict.fromkeys(slots, sequence))
            if missing and not is_decoding:
                schedule.prefilling.append(sequence)
                budget -= count
        return schedule

    def _make_room_for(self, oldest: Sequence) -> None:
        """Grow the cache if it cannot hold even the oldest sequence alone. That one can preempt all others."""
        if len(oldest.tokens) > self._cache.capacity:
            self._cache.capacity = min(oldest.max_tokens, math.ceil(OVERSIZE_GROWTH * len(oldest.tokens)))

    def _next_slot_count(self) -> int:
        """Twice as many. On a CPU, the last growth goes to a size that will last, since each one strands memory."""
        extent = self._cache.extent
        most_needed = extent + sum(sequence.max_tokens - len(path) for sequence, path in self._paths.items())
        if self._graph or most_needed > 4 * extent:
            return 2 * extent
        return int(LAST_GROWTH_MARGIN * most_needed)

    def _resize(self, slot_count: int) -> None:
        self._slot_count = slot_count
        if self._graph:
            self._graph.invalidate()

    def _in_tree_order(self, sequences: Iterable[Sequence]) -> list[Ints]:
        paths = [np.array(self._paths[sequence]) for sequence in sequences]
        return [paths[index] for index in tree_order(paths)]
