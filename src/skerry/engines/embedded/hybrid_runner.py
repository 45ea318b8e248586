"""The engine's fast path for models that also have recurrent layers, such as Qwen3.5.

Cached keys are not enough for those: a sequence can go on only from a token whose state is there too. States are large,
so snapshots are kept only where a later request is likely to begin: at the end of a prompt, at the end of a reply, and
where a prompt parts from the cached ones.
"""

from array import array

import numpy as np
import torch
from torch import Tensor

from skerry.attention.forest import Forest
from skerry.attention.shared_prefix import Prefilled
from skerry.engines.embedded.cached_attention import CachedAttention
from skerry.engines.embedded.prefix_caching_runner import PrefixCachingRunner, Schedule
from skerry.engines.embedded.sequence import Sequence
from skerry.engines.embedded.state_cache import EMPTY, RESERVED, CachedRecurrence, Prefill, StateCache
from skerry.models.policy import Policy


class HybridRunner(PrefixCachingRunner):
    """A `PrefixCachingRunner` that also holds at most `most_states` states. So at most that many sequences run."""

    def __init__(self, policy: Policy, capacity: int, prefill_tokens: int, most_states: int) -> None:
        self._most_states = most_states
        self._state_count = 0  # of the pools, which grow as they are needed
        super().__init__(policy, capacity, prefill_tokens)

    def clear(self) -> None:
        super().clear()
        self._states = StateCache(self._most_states)
        self._cache.on_eviction = self._states.forget
        self._pools: list[Tensor] = []
        self._slot_of_state: dict[Sequence, int] = {}  # the slot after which each sequence's own state is
        self._snapshot_lengths: dict[Sequence, set[int]] = {}  # the lengths at which to save one, as it is prefilled
        self._sources: dict[int, int] = {}  # by slot, the states that the next forward pass may go on from
        self._copies: list[tuple[int, int]] = []  # from and to, after that pass

    def release(self, sequence: Sequence) -> None:
        self._snapshot_lengths.pop(sequence, None)
        if sequence in self._slot_of_state:
            self._states.release(sequence, self._slot_of_state.pop(sequence))
        super().release(sequence)

    def advance(self, sequences: list[Sequence]) -> tuple[list[Sequence], Tensor]:
        self._sources = {}
        self._copies = []
        ready, logits = super().advance(sequences[: self._most_states])
        if self._copies:
            sources, targets = self._policy.tensor(self._copies).T
            for pool in self._pools:
                pool.index_copy_(0, targets, pool.index_select(0, sources))
        return ready, logits

    def _take_prefix(self, prefilled: Prefilled, last_slot: int) -> None:
        super()._take_prefix(prefilled, last_slot)
        self._states.add_snapshot(last_slot)  # the first, so it follows the reserved ones
        self._pools = [torch.cat([state.new_zeros(RESERVED, *state.shape[1:]), state]) for state in prefilled.states]

    def _follow(self, sequence: Sequence, path: array[int], schedule: Schedule) -> None:
        """Only as far as there will be a state: in a snapshot, or because this pass computes it for another."""
        is_entering = sequence not in self._slot_of_state
        computed = len(path)
        super()._follow(sequence, path, schedule)
        cached = len(path)

        def can_go_on_from(length: int) -> bool:
            slot = path[length - 1]
            # A snapshot has no logits, so the last token is computed in any case.
            has_snapshot = is_entering and length < len(sequence.tokens) and self._states.has_snapshot(slot)
            return has_snapshot or slot in schedule.token_of

        length = next(filter(can_go_on_from, range(cached, computed, -1)), computed)
        self._cache.release(path[length:])
        del path[length:]

        if is_entering:
            self._snapshot_lengths[sequence] = {cached, len(sequence.request.context) - 1}
        if path and path[-1] not in schedule.token_of:
            index = self._states.use_snapshot(path[-1]) if is_entering else self._states.own[sequence]
            self._sources[path[-1]] = index

    def _add_states(self, attention: CachedAttention, schedule: Schedule, decoding: list[int]) -> list[int]:
        prefill_rows = len(attention.prefill_parents)
        row_at: dict[int, int] = {}  # by the index that gets the state after it
        for sequence, path in self._paths.items():
            index = self._states.index_for(sequence)
            slot = self._slot_of_state[sequence] = path[-1]
            if attention.row_of.get(slot, prefill_rows) < prefill_rows:
                row_at[index] = attention.row_of[slot]
            elif schedule.owner_of[slot] is not sequence:  # it has sampled the same tokens as an older one
                self._copies.append((self._states.own[schedule.owner_of[slot]], index))

        for sequence in schedule.prefilling:
            path = self._paths[sequence]
            for length in self._snapshot_lengths[sequence]:
                is_prefilled = 0 < length <= len(path) and path[length - 1] in attention.row_of
                if is_prefilled and (saved := self._states.add_snapshot(path[length - 1])):
                    row_at[saved] = attention.row_of[path[length - 1]]

        if self._states.extent > self._state_count:
            self._state_count = min(2 * self._states.extent, RESERVED + self._most_states)
            self._resize(self._slot_count)

        indices = [self._states.own[schedule.owner_of[slot]] for slot in decoding]
        prefill = self._plan_prefill(attention, row_at) if prefill_rows else None
        attention.recurrence = self._recurrence(prefill, self._policy.tensor(indices) if indices else None)
        return indices

    def _plan_prefill(self, attention: CachedAttention, row_at: dict[int, int]) -> Prefill:
        start_of: dict[int, int] = {}  # each source's place among the starting states
        parents = []
        for slot in attention.prefill_parents.tolist():
            if slot in attention.row_of:
                parents.append(attention.row_of[slot])
            else:
                source = EMPTY if slot < 0 else self._sources[slot]
                parents.append(~start_of.setdefault(source, len(start_of)))

        ends, end_of_target = np.unique(np.array(list(row_at.values())), return_inverse=True)
        forest = Forest(np.array(parents), ends, self._policy.kernels, self._policy.device)
        tensor = self._policy.tensor
        return Prefill(forest, len(parents), tensor(list(start_of)), tensor(end_of_target), tensor(list(row_at)))

    def _recurrence(self, prefill: Prefill | None, decoding: Tensor | None) -> CachedRecurrence:
        return CachedRecurrence(self._policy.kernels, self._pools, self._state_count, prefill, decoding)

    def _decode_states(self, attention: CachedAttention, indices: Tensor) -> None:
        attention.recurrence = self._recurrence(None, indices)
