"""Decoding as a CUDA graph. Launching a forward's kernels one by one takes ten times as long as running them."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from skerry.attention.prefix_tree import Ints

LEAST_ROWS, LEAST_SLOTS = 32, 2**16
COLUMNS = 5  # of each row: its token, position and slot, and where its path starts and stops


class DecodeGraph:
    """`forward` takes those five columns and all the paths' slots, and returns the rows' logits."""

    def __init__(self, forward: Callable[..., Tensor], device: torch.device) -> None:
        self._forward, self._device, self._stream = forward, device, torch.cuda.Stream(device)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs = torch.empty(0, dtype=torch.int64)
        self._rows, self._is_fit = 0, True

    def forget(self) -> None:
        """It must be called when the weights or the cache move in memory."""
        self._rows = 0

    def __call__(self, ids: Ints, paths: Sequence[Ints]) -> Tensor:
        slots, lengths = np.concatenate(paths), np.array([len(path) for path in paths])
        stops, rows = lengths.cumsum(), max(LEAST_ROWS, 1 << (len(paths) - 1).bit_length())
        is_new = not rows <= self._rows <= 2 * rows or len(self._inputs) < COLUMNS * self._rows + len(slots)
        if is_new:
            self._rows = rows
            self._inputs = torch.empty(
                COLUMNS * rows + max(LEAST_SLOTS, 4 * len(slots)), dtype=torch.int64, device=self._device
            )
        # Spare rows repeat a real one, so they write to the cache only what that writes too.
        order = np.concatenate([np.arange(len(paths)), np.full(self._rows - len(paths), lengths.argmin())])
        columns = np.stack([ids, lengths - 1, slots[stops - 1], stops - lengths, stops])[:, order]
        self._inputs[: columns.size + len(slots)].copy_(torch.from_numpy(np.concatenate([*columns, slots])))
        with torch.cuda.device(self._device):
            if is_new and self._is_fit:
                self._capture()
            if self._graph is None:
                return self._run()
            self._graph.replay()
        return self._logits

    def _run(self) -> Tensor:
        return self._forward(
            *self._inputs[: COLUMNS * self._rows].view(COLUMNS, -1), self._inputs[COLUMNS * self._rows :]
        )

    def _capture(self) -> None:
        # What is compiled, fused or allocated only once must be there already, and belong to the usual stream.
        self._run()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if self._graph is None:
                self._is_fit = _never_waits(self._run)
            if self._is_fit:
                # Not torch.cuda.graph, which would empty the allocator's cache under the trainer at every step.
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(self._graph.pool() if self._graph else None, capture_error_mode="thread_local")
                self._logits = self._run()
                graph.capture_end()
                self._graph = graph
        torch.cuda.current_stream().wait_stream(self._stream)


def _never_waits(run: Callable[[], Tensor]) -> bool:
    """Whether the model's code reads no result on the host, which a graph could not replay."""
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        except RuntimeError:
            return False
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return True
