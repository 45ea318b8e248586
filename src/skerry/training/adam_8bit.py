"""AdamW whose two moments are held in 8 bits, by bitsandbytes (Dettmers et al., 2022)."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from skerry.config import OptimizerConfig
from skerry.kernels.quantized import bitsandbytes

BLOCK = 256  # elements that share a scale
LEAST_ELEMENTS = 4096  # a smaller tensor, such as a norm's, keeps fp32 moments
PIECE = {"cpu": 2**18, "cuda": 2**26}  # elements that are worked on at a time


@functools.cache
def _levels(is_signed: bool, device: torch.device) -> Tensor:
    """The 256 values that a code can stand for, in rising order."""
    levels = bitsandbytes().create_dynamic_map(signed=is_signed).to(device)
    if is_signed:
        levels[
            0
        ] = -1  # so that a block's largest value is exact whatever its sign, and storing it again changes nothing
    return levels


class Moment:
    """One moment of one tensor: a code for each element, and a scale for each block."""

    def __init__(self, like: Tensor, is_signed: bool) -> None:
        self._shape = like.shape
        self.levels = _levels(is_signed, like.device)
        self.codes = like.new_zeros(like.numel(), dtype=torch.uint8)
        self.scales = like.new_zeros(-(-like.numel() // BLOCK))

    def pieces(self) -> Iterator[tuple[slice, slice]]:
        """Some elements, and their blocks."""
        size = PIECE[self.codes.device.type]
        for start in range(0, len(self.codes), size):
            yield slice(start, start + size), slice(start // BLOCK, (start + size) // BLOCK)

    def read(self) -> Tensor:
        """Its values in fp32, on the CPU."""
        values = torch.empty(len(self.codes))
        for elements, blocks in self.pieces():
            levels = self.levels[self.codes[elements].int()]
            values[elements] = levels * self.scales[blocks].repeat_interleave(BLOCK)[: len(levels)]
        return values.view(self._shape)

    def write(self, values: Tensor) -> None:
        """The exact inverse of `read`. The library's own rounds only nearly to the nearest level."""
        borders = (self.levels[1:] + self.levels[:-1]) / 2
        for elements, blocks in self.pieces():
            piece = values.flatten()[elements].to(self.codes.device)
            by_block = torch.nn.functional.pad(piece, (0, -len(piece) % BLOCK)).view(-1, BLOCK)
            self.scales[blocks] = by_block.abs().amax(1)
            relative = (by_block / self.scales[blocks, None]).nan_to_num_()
            self.codes[elements] = torch.bucketize(relative, borders).flatten()[: len(piece)]


class Adam8bit:
    """The state of one contiguous tensor, whose `grad` is set."""

    def __init__(self, tensor: Tensor, config: OptimizerConfig, weight_decay: float) -> None:
        self._tensor = tensor
        self._config = config
        self._weight_decay = weight_decay
        self.steps = torch.zeros(())
        self.moments = {"exp_avg": Moment(tensor, is_signed=True), "exp_avg_sq": Moment(tensor, is_signed=False)}

    def step(self, lr: float) -> None:
        assert self._tensor.grad is not None
        self.steps += 1
        first, second = self.moments.values()
        for elements, blocks in first.pieces():
            bitsandbytes().optimizer_update_8bit_blockwise(
                "adam",
                g=self._tensor.grad.view(-1)[elements],
                p=self._tensor.view(-1)[elements],
                state1=first.codes[elements],
                state2=second.codes[elements],
                beta1=self._config.betas[0],
                beta2=self._config.betas[1],
                beta3=0.0,
                alpha=0.0,
                eps=self._config.eps,
                step=int(self.steps),
                lr=lr,
                qmap1=first.levels,
                qmap2=second.levels,
                absmax1=first.scales[blocks],
                absmax2=second.scales[blocks],
                weight_decay=self._weight_decay,
            )
