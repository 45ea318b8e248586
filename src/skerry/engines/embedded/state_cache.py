"""The states of recurrent layers in the embedded engine. Each operation has a pool of them, [states, ...]."""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from skerry.attention.forest import Forest
from skerry.engines.embedded.sequence import Sequence
from skerry.kernels.aligned_memory import grown
from skerry.kernels.choice import Kernels
from skerry.kernels.torch_scan import Scan

EMPTY = 0  # the index of the state before any token
SCRATCH = 1  # and of one that a trial run may change
RESERVED = 2


class StateCache:
    """Which state lies at which index. Each running sequence has its own, and the rest of `capacity` holds snapshots.

    A snapshot is the state after the token of one slot of the KV cache. A later request can go on from there.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.extent = RESERVED  # how many indices have ever been used
        self.own: dict[Sequence, int] = {}
        self._snapshots: OrderedDict[int, int] = OrderedDict()  # by slot, least recently used first
        self._free: list[int] = []

    def has_snapshot(self, slot: int) -> bool:
        return slot in self._snapshots

    def use_snapshot(self, slot: int) -> int:
        self._snapshots.move_to_end(slot)
        return self._snapshots[slot]

    def index_for(self, sequence: Sequence) -> int:
        """A running sequence's index. Fewer than `capacity` others may have one."""
        if sequence not in self.own:
            self.own[sequence] = self._take()
        return self.own[sequence]

    def add_snapshot(self, slot: int) -> int | None:
        """The index for the caller to fill, or None if the slot has a snapshot or there is no room."""
        if slot in self._snapshots or len(self.own) == self.capacity:
            return None
        self._snapshots[slot] = self._take()
        return self._snapshots[slot]

    def release(self, sequence: Sequence, slot: int) -> None:
        """Keep a sequence's state, which is that after `slot`, as a snapshot."""
        self.forget(slot)
        self._snapshots[slot] = self.own.pop(sequence)

    def forget(self, slot: int) -> None:
        if slot in self._snapshots:
            self._free.append(self._snapshots.pop(slot))

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        if self.extent < RESERVED + self.capacity:
            self.extent += 1
            return self.extent - 1
        _, index = self._snapshots.popitem(last=False)
        return index


class Prefill(NamedTuple):
    """The rows that a forward pass prefills, and the indices that they read and write."""

    forest: Forest
    rows: int
    sources: Tensor  # the index of each of the forest's starting states
    ends: Tensor  # [targets]: the end of the forest whose state goes to each target
    targets: Tensor


class CachedRecurrence:
    """The `Recurrence` of one forward pass, whose rows are those of `prefill`, and then one for each of `decoding`.

    A row that decodes changes the state at its index in place. `pools` are made or grown to `state_count` states.
    """

    def __init__(
        self, kernels: Kernels, pools: list[Tensor], state_count: int, prefill: Prefill | None, decoding: Tensor | None
    ) -> None:
        self._steps = kernels.step_kernels
        self._pools = pools
        self._state_count = state_count
        self._prefill = prefill
        self._decoding = decoding
        self._first_decoding = prefill.rows if prefill else 0
        self._operation = 0

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        rows = self._first_decoding
        return self._run(
            self._next_pool(x, weight[1:].shape),
            prefill=lambda forest, starts: forest.convolve(x[:rows], weight, starts),
            decode=lambda pool, indices: self._steps.convolve_step(x[rows:], weight, pool, indices),
        )

    def scan(self, inputs: Scan) -> Tensor:
        rows = self._first_decoding
        decoded = inputs.rows(slice(rows, None)) if rows else inputs
        return self._run(
            self._next_pool(inputs.value, inputs.state_shape),
            prefill=lambda forest, starts: forest.scan(inputs.rows(slice(rows)), starts),
            decode=lambda pool, indices: self._steps.scan_step(decoded, pool, indices),
        )

    def _run(
        self,
        pool: Tensor,
        prefill: Callable[[Forest, Tensor], tuple[Tensor, Tensor]],
        decode: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        """The prefill goes first, since it may read a state that a decoding row then changes."""
        outputs = []
        if self._prefill:
            output, at_ends = prefill(self._prefill.forest, pool.index_select(0, self._prefill.sources))
            pool.index_copy_(0, self._prefill.targets, at_ends.index_select(0, self._prefill.ends))
            outputs.append(output)
        if self._decoding is not None:
            outputs.append(decode(pool, self._decoding))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _next_pool(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The pool of the operation that is calling, with enough states."""
        operation = self._operation
        self._operation += 1
        if operation == len(self._pools):
            self._pools.append(like.new_zeros(RESERVED, *shape))
        if len(self._pools[operation]) < self._state_count:
            self._pools[operation] = grown(self._pools[operation], self._state_count)
        return self._pools[operation]
