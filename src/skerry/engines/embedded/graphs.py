"""Decoding as a CUDA graph. Launching a forward's kernels one by one takes ten times as long as running them."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from skerry.engines.embedded.state_cache import SCRATCH
from skerry.kernels.common import Ints

LEAST_ROWS = 32
LEAST_SLOTS = 2**16
COLUMNS = 6  # of each row: its token, its position, its state, its slot, and where its path starts and stops
STATE_COLUMN = 2


class DecodeGraph:
    """Captures `forward` for a number of rows, and replays it for as long as the rows fit.

    `forward` takes the columns [rows] and all the paths' slots, and returns the logits [rows, vocabulary].
    """

    def __init__(self, forward: Callable[..., Tensor], device: torch.device) -> None:
        self._forward = forward
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._can_capture = True
        self._rows = 0  # that the graph was captured for
        self._inputs = torch.empty(0, dtype=torch.int64)  # the columns, and then the slots

    def invalidate(self) -> None:
        """Capture anew at the next call. This is needed whenever the weights or the cache move in memory."""
        self._rows = 0

    def __call__(self, ids: Ints, positions: Ints, states: Ints, paths: Sequence[Ints]) -> Tensor:
        """The logits after each path's last token. Spare rows follow those."""
        slots = np.concatenate(paths)
        lengths = np.array([len(path) for path in paths])
        stops = lengths.cumsum()

        rows = max(LEAST_ROWS, 1 << (len(paths) - 1).bit_length())
        still_fits = rows <= self._rows <= 2 * rows and COLUMNS * self._rows + len(slots) <= len(self._inputs)
        if not still_fits:
            self._rows = rows
            size = COLUMNS * rows + max(LEAST_SLOTS, 4 * len(slots))
            self._inputs = torch.empty(size, dtype=torch.int64, device=self._device)

        # Spare rows repeat a real one, so they write to the cache only what that writes too.
        order = np.concatenate([np.arange(len(paths)), np.full(self._rows - len(paths), lengths.argmin())])
        columns = np.stack([ids, positions, states, slots[stops - 1], stops - lengths, stops])[:, order]

        with torch.cuda.device(self._device):
            if not still_fits and self._can_capture:
                # Capturing runs the forward several times, and each would move a recurrent state on.
                trial = columns.copy()
                trial[STATE_COLUMN] = SCRATCH
                self._set_inputs(trial, slots)
                self._capture()
            self._set_inputs(columns, slots)
            if self._graph is None:
                return self._run()
            self._graph.replay()
        return self._logits

    def _set_inputs(self, columns: Ints, slots: Ints) -> None:
        self._inputs[: columns.size + len(slots)].copy_(torch.from_numpy(np.concatenate([*columns, slots])))

    def _run(self) -> Tensor:
        columns = self._inputs[: COLUMNS * self._rows].view(COLUMNS, -1)
        slots = self._inputs[COLUMNS * self._rows :]
        return self._forward(*columns, slots)

    def _capture(self) -> None:
        # What is compiled, fused or allocated only once must be there already, and belong to the usual stream.
        self._run()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if self._graph is None:
                self._can_capture = _never_waits(self._run)
            if self._can_capture:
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
