"""Recurrent layers on the tokens of one forward pass, where each goes on from its parent or from a given state."""

import functools
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from skerry.kernels import torch_scan
from skerry.kernels.choice import Kernels
from skerry.kernels.common import Ints
from skerry.kernels.torch_scan import Level, Scan

CHUNK_SIZES = (16, 32, 64)
CHUNK_COST = 16  # a chunk's state costs about as much as this many of its tokens
LEVEL_COST = {"cpu": 64, "cuda": 2048}  # the calls of one level, likewise


class Piece(NamedTuple):
    """The rows `start:stop`, of which each but the first goes on from the row before it."""

    level: int
    start: int
    stop: int


class Window(NamedTuple):
    """How a convolution reads its input. That is the rows, and behind them the tails of the starting states."""

    padded: Tensor  # the input at each place of one sequence, in which each row follows its true predecessors
    places: Tensor  # [rows]: where each row's window begins in that sequence
    tails: Tensor  # [ends, width - 1]: the last inputs at each end


class Forest:
    """Rows in depth-first order. `parents[i]` is an earlier row, or `~index` for the starting state with that index.

    Both operations take the starting states [states, ...], and also return the states after the rows `ends`, which are
    distinct and in rising order. A plan is made once, for all layers.
    """

    def __init__(self, parents: Ints, ends: Ints, kernels: Kernels, device: torch.device) -> None:
        self._parents = parents
        self._ends = ends
        self._uses_fla = kernels.scan == "fla"
        self._device = device
        self._windows: dict[int, Window] = {}  # by width
        self._is_jump = (parents != np.arange(len(parents)) - 1) | (parents < 0)

    def convolve(self, x: Tensor, weight: Tensor, tails: Tensor) -> tuple[Tensor, Tensor]:
        """A causal convolution of each channel of `x` [rows, channels], by `weight` [width, channels].

        Its state is the last inputs, [width - 1, channels].
        """
        width = len(weight)
        if width not in self._windows:
            self._windows[width] = self._plan_window(width)
        window = self._windows[width]

        inputs = torch.cat([x, tails.flatten(0, 1)])
        convolved = _Convolve.apply(inputs.index_select(0, window.padded), weight)
        return convolved.index_select(0, window.places), inputs[window.tails]

    def scan(self, inputs: Scan, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Linear attention's outputs [rows, heads, value_dim]. Its state is [heads, key_dim, value_dim]."""
        if self._uses_fla:
            from skerry.kernels import fla_scan  # only now, since it is an extra

            output, kept = fla_scan.in_runs(inputs, *self._runs_by_level, self._levels, starts)
        else:
            output, kept = torch_scan.in_chunks(inputs, self._chunk_rows, self._levels, starts)
        at_ends = torch.cat(kept).index_select(0, self._end_places) if kept else starts[:0]
        return output.index_select(0, self._row_places), at_ends

    def _plan_window(self, width: int) -> Window:
        count = len(self._parents)
        tail = width - 1

        def before(inputs: Ints) -> Ints:
            parents = self._parents[inputs.clip(max=count - 1)]
            of_a_row = np.where(parents < 0, count + ~parents * tail + tail - 1, parents)
            return np.where(inputs < count, of_a_row, inputs - 1)

        def last_inputs(rows: Ints, length: int) -> Ints:
            """[rows, length], up to each row itself."""
            columns = [rows]
            while len(columns) < length:
                columns.insert(0, before(columns[0]))
            return np.stack(columns, 1)

        places = np.arange(count) + tail * (self._is_jump.cumsum() - 1)
        jumps = np.flatnonzero(self._is_jump)
        padded = np.empty(count + tail * len(jumps), np.int64)
        padded[places + tail] = np.arange(count)
        padded[places[jumps, None] + np.arange(width)] = last_inputs(jumps, width)
        return Window(*map(self._tensor, (padded, places, last_inputs(self._ends, tail))))

    @functools.cached_property
    def _chunk_size(self) -> int:
        """The size that costs least. Each run is padded to whole chunks, and each chunk of a path is a level."""
        if self._uses_fla:
            return len(self._parents)

        def cost(size: int) -> int:
            pieces = self._cut(size)
            return len(pieces) * (size + CHUNK_COST) + pieces[-1].level * LEVEL_COST[self._device.type]

        return min(CHUNK_SIZES, key=cost)

    @functools.cached_property
    def _pieces(self) -> list[Piece]:
        return self._cut(self._chunk_size)

    def _cut(self, size: int) -> list[Piece]:
        """Pieces of at most `size` rows, by level. One ends wherever a state is needed."""
        jumps = np.flatnonzero(self._is_jump)
        branchings = self._parents[jumps]
        cuts = {*jumps.tolist(), *(branchings[branchings >= 0] + 1).tolist(), *(self._ends + 1).tolist()}

        pieces = []
        level_after: dict[int, int] = {}  # by a piece's last row
        for first, end in pairwise(sorted(cuts | {len(self._parents)})):
            level = level_after.get(self._parents[first], 0)
            for start in range(first, end, size):
                pieces.append(Piece(level, start, min(start + size, end)))
                level += 1
            level_after[end - 1] = level
        return sorted(pieces)

    @functools.cached_property
    def _pieces_by_level(self) -> list[list[Piece]]:
        return [list(pieces) for _, pieces in groupby(self._pieces, lambda piece: piece.level)]

    @functools.cached_property
    def _levels(self) -> list[Level]:
        ends = set(self._ends.tolist())
        levels = []
        place_of: dict[int, int] = {}  # of each piece of the level before, by its last row
        for pieces in self._pieces_by_level:
            parents = [int(self._parents[piece.start]) for piece in pieces]
            places = [~parent if parent < 0 else place_of[parent] for parent in parents]
            is_in_order = places == list(range(len(place_of)))
            place_of = {piece.stop - 1: place for place, piece in enumerate(pieces)}
            kept = [place for row, place in place_of.items() if row in ends]
            levels.append(
                Level(len(pieces), None if is_in_order else self._tensor(places), self._tensor(kept) if kept else None)
            )
        return levels

    @functools.cached_property
    def _padded_rows(self) -> Ints:
        """The row at each place of the outputs. Padding is one past the last row."""
        if self._uses_fla:
            return np.concatenate([np.arange(start, stop) for _, start, stop in self._pieces])
        _, starts, stops = np.array(self._pieces).T[..., None]
        rows = starts + np.arange(self._chunk_size)
        return np.where(rows < stops, rows, len(self._parents)).flatten()

    @functools.cached_property
    def _chunk_rows(self) -> Tensor:
        return self._tensor(self._padded_rows.reshape(-1, self._chunk_size))

    @functools.cached_property
    def _runs_by_level(self) -> tuple[Sequence[Tensor], list[Tensor]]:
        bounds = [np.cumsum([0, *(stop - start for _, start, stop in pieces)]) for pieces in self._pieces_by_level]
        rows = self._tensor(self._padded_rows).split([int(level[-1]) for level in bounds])
        return rows, list(map(self._tensor, bounds))

    @functools.cached_property
    def _row_places(self) -> Tensor:
        return self._tensor(self._padded_rows.argsort()[: len(self._parents)])

    @functools.cached_property
    def _end_places(self) -> Tensor:
        """Where each end's state is among the kept ones."""
        last_rows = np.array([piece.stop - 1 for piece in self._pieces])
        return self._tensor(last_rows[np.isin(last_rows, self._ends)].argsort())

    def _tensor(self, values: Ints | list[int]) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self._device)


class _Convolve(torch.autograd.Function):
    """`sum(x[place : place + count] * weight[place])`, without the zero-filled gradient that each slice would get."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        count = len(x) - len(weight) + 1
        output = x[:count] * weight[0]
        for place in range(1, len(weight)):
            output.addcmul_(x[place : place + count], weight[place])
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        windows = [slice(place, place + len(grad)) for place in range(len(weight))]
        grad_x = grad.new_zeros(windows[-1].stop, grad.shape[1])
        for window, factors in zip(windows, weight, strict=True):
            grad_x[window].addcmul_(grad, factors)
        if not ctx.needs_input_grad[1]:
            return grad_x, None
        return grad_x, torch.stack([(grad * x[window]).sum(0) for window in windows])
