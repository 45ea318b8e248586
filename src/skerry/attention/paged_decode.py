"""Decoding attention for a GPU: one Triton kernel reads each row's keys where they lie in the cache."""

from torch import Tensor

from skerry.attention.interface import KVCache, Scoring


class PagedDecodeAttention:
    """The `DecodeAttention` in which row i reads the cache at `slots[starts[i]:stops[i]]`.

    No shape in it depends on a sequence's length, so a CUDA graph can replay it.
    """

    def __init__(self, slots: Tensor, starts: Tensor, stops: Tensor) -> None:
        self._slots = slots
        self._starts = starts
        self._stops = stops

    def __call__(self, query: Tensor, cache: KVCache, scoring: Scoring) -> Tensor:
        from skerry.kernels import triton_decode  # only now, since a CPU's torch comes without Triton

        return triton_decode.attend(
            query,
            cache.keys,
            cache.values,
            self._slots,
            self._starts,
            self._stops,
            scale=scoring.scale,
            softcap=scoring.softcap,
            window=scoring.window,
            sinks=scoring.sinks,
        )
