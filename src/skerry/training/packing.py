"""Weighted episodes packed into micro-batches, each a prefix forest with no padding."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from skerry.algorithms.advantages import Weighted
from skerry.algorithms.losses import Terms
from skerry.models.forest import Forest, Ints, shared_lengths, tree_order
from skerry.models.policy import Packed, Policy

DEFAULT_ROOM = {"cpu": 896, "cuda": 8192}


@dataclass(frozen=True)
class Strand:
    """One sample's loss terms: the tokens at `trained` in `ids`."""

    ids: Ints
    trained: Ints
    sampler_logprobs: NDArray[np.float64]
    owner: Weighted

    @property
    def inputs(self) -> Ints:
        """The last trained token is only a target: nothing needs its hidden state."""
        return self.ids[: self.trained[-1]]


@dataclass(frozen=True)
class MicroBatch:
    packed: Packed
    terms: Terms


def pack(episodes: Sequence[Weighted], policy: Policy, budget: int | None) -> list[MicroBatch]:
    strands = [strand for episode in episodes for strand in _strands(episode, policy.rope_switch)]
    if not strands:
        return []
    strands = [strands[index] for index in tree_order([strand.inputs for strand in strands])]
    sequences = [strand.inputs for strand in strands]
    if budget is None:
        # Above the longest sample, or a long prompt's episodes could not share it.
        longest = max(map(len, sequences))
        budget = longest + max(DEFAULT_ROOM[policy.device.type], longest // 2)
    cuts = _cuts(sequences, budget) if policy.shares else range(len(strands) + 1)
    micro_batches = [_micro_batch(strands[start:stop], policy) for start, stop in pairwise(cuts)]
    # Largest first: the others then fit in the blocks that it frees, and running out of memory shows at once.
    return sorted(micro_batches, key=lambda micro: -micro.packed.forest.offsets[-1])


def _strands(weighted: Weighted, rope_switch: int | None) -> Iterator[Strand]:
    for sample in weighted.episode.samples():
        ids = np.array(sample.ids, np.int64)
        trained = np.concatenate([len(turn.context) + np.arange(len(turn.ids)) for turn in sample.turns])
        logprobs = np.concatenate([turn.logprobs for turn in sample.turns])
        # Under LongRoPE, a token that was sampled before the switch must not see the encoding after it.
        early = trained <= (rope_switch or 0)
        for part in (early, ~early):
            if part.any():
                yield Strand(ids, trained[part], logprobs[part], weighted)


def _cuts(sequences: Sequence[Ints], budget: int) -> list[int]:
    """As few runs of neighbours as the budget allows, and as even as can be, which lowers the peak of memory."""
    shared = shared_lengths(sequences)

    def greedy(limit: int) -> list[int]:
        cuts, used = [0], len(sequences[0])
        for index in range(1, len(sequences)):
            used += len(sequences[index]) - shared[index]
            if used > limit:
                cuts.append(index)
                used = len(sequences[index])
        return [*cuts, len(sequences)]

    fewest = len(greedy(budget))
    return greedy(bisect.bisect_left(range(budget), True, key=lambda limit: len(greedy(limit)) <= fewest))


def _micro_batch(strands: Sequence[Strand], policy: Policy) -> MicroBatch:
    forest = Forest([strand.inputs for strand in strands])
    parents = np.concatenate([path[s.trained - 1] for path, s in zip(forest.paths(), strands, strict=True)])
    targets = np.concatenate([strand.ids[strand.trained] for strand in strands])
    counts = [len(strand.trained) for strand in strands]
    columns = (
        np.repeat([strand.owner.advantage for strand in strands], counts),
        np.repeat([strand.owner.weight for strand in strands], counts),
        np.concatenate([strand.sampler_logprobs for strand in strands]),
    )
    terms = Terms(*(policy.tensor(column).to(torch.float32) for column in columns))
    images = {digest: content for strand in strands for digest, content in strand.owner.episode.images.items()}
    return MicroBatch(Packed(forest, parents, targets, images), terms)
