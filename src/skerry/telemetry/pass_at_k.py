"""pass@k: the chance that at least one of k attempts at a task is correct."""

import functools
import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence


def pass_at_k(groups: Iterable[Sequence[float]], threshold: float) -> dict[int, float]:
    """The mean pass@k for k = 1, 2, 4 ... and the largest group's size, each over the groups that have k episodes.

    A group is its episodes' success values, and an episode is correct at or above `threshold`.
    """
    outcomes = []
    for successes in groups:
        wrong = bisect_left(sorted(successes), threshold)
        outcomes.append((len(successes), wrong))

    largest = max((size for size, _ in outcomes), default=0)
    rates = {}
    for k in _reported_ks(largest):
        chances = [_chance(size, wrong, k) for size, wrong in outcomes if size >= k]
        rates[k] = math.fsum(chances) / len(chances)
    return rates


def _reported_ks(size: int) -> list[int]:
    """The powers of two below `size`, and `size` itself."""
    if not size:
        return []
    powers = {2**exponent for exponent in range(size.bit_length())}
    return sorted(powers | {size})


@functools.lru_cache(4096)
def _chance(size: int, wrong: int, k: int) -> float:
    """The chance that k episodes, drawn without replacement from a group of `size`, are not all wrong."""
    return 1 - math.comb(wrong, k) / math.comb(size, k)
