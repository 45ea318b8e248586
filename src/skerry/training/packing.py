"""Episodes packed into micro-batches, each a prefix forest with no padding."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from torch import Tensor

from skerry.algorithms.batch import Batch
from skerry.models.forest import Forest, Ints, shared_lengths, tree_order
from skerry.models.policy import Packed, Policy
from skerry.records import Episode
from skerry.training.ranks import ALONE, Ranks

DEFAULT_ROOM = {"cpu": 896, "cuda": 8192}


@dataclass(frozen=True)
class Strand:
    """One sample's loss terms: those at `trained` in `ids`, which are the batch's `tokens`."""

    ids: Ints
    trained: Ints
    tokens: Ints
    episode: Episode

    @property
    def inputs(self) -> Ints:
        """The last trained token is only a target: nothing needs its hidden state."""
        return self.ids[: self.trained[-1]]


@dataclass(frozen=True)
class MicroBatch:
    packed: Packed
    tokens: Tensor  # each term's number in the batch. A filler has none, and its one term counts for nothing


def pack(
    batch: Batch, episodes: Iterable[int], policy: Policy, budget: int | None, ranks: Ranks = ALONE
) -> list[MicroBatch]:
    """This rank's micro-batches. Every rank gets equally many, since the ranks go through each layer together."""
    strands = [
        strand
        for index in episodes
        for strand in _strands(batch.episodes[index], batch.spans[index].start, policy.rope_switch)
    ]
    if not strands:
        return []
    strands = [strands[index] for index in tree_order([strand.inputs for strand in strands])]
    sequences = [strand.inputs for strand in strands]
    budget = budget or default_budget(max(map(len, sequences)), policy.device.type, bool(policy.adapter))
    cuts = _cuts(sequences, budget, ranks.count) if policy.shares else range(len(strands) + 1)
    # Largest first: the others then fit in the blocks that it frees, and running out of memory shows at once.
    # It also sets micro-batches of like size side by side.
    runs = sorted(pairwise(cuts), key=lambda run: -Forest(sequences[run[0] : run[1]]).offsets[-1])
    own = [_micro_batch(strands[start:stop], policy) for start, stop in runs[ranks.index :: ranks.count]]
    if len(own) * ranks.count < len(runs):
        zero = np.zeros(1, np.int64)
        own.append(MicroBatch(Packed(Forest([zero]), zero, zero, {}), policy.tensor(zero[:0])))
    return own


def default_budget(longest: int, device: str, is_lora: bool) -> int:
    """Above the longest sample, or a long prompt's episodes could not share it."""
    room = DEFAULT_ROOM[device]
    if is_lora and device == "cpu":
        # Activations are most of LoRA's memory, and a cut costs it only the prefix that is computed again.
        room = min(room, max(room // 2, longest))
    return longest + max(room, longest // 2)


def _strands(episode: Episode, first_token: int, rope_switch: int | None) -> Iterator[Strand]:
    starts = itertools.accumulate((len(turn.ids) for turn in episode.turns), initial=first_token)
    start_of = {id(turn): start for turn, start in zip(episode.turns, starts, strict=False)}
    for sample in episode.samples():
        ids = np.array(sample.ids, np.int64)
        trained = np.concatenate([len(turn.context) + np.arange(len(turn.ids)) for turn in sample.turns])
        tokens = np.concatenate([start_of[id(turn)] + np.arange(len(turn.ids)) for turn in sample.turns])
        # Under LongRoPE, a token that was sampled before the switch must not see the encoding after it.
        early = trained <= (rope_switch or 0)
        for part in (early, ~early):
            if part.any():
                yield Strand(ids, trained[part], tokens[part], episode)


def _cuts(sequences: Sequence[Ints], budget: int, ranks: int) -> list[int]:
    """Runs of neighbours for as few rounds as the budget allows. They are even, for memory's sake and the ranks'."""
    shared = shared_lengths(sequences)

    def greedy(limit: int) -> list[int]:
        cuts, used = [0], len(sequences[0])
        for index in range(1, len(sequences)):
            used += len(sequences[index]) - shared[index]
            if used > limit:
                cuts.append(index)
                used = len(sequences[index])
        return [*cuts, len(sequences)]

    rounds = -(-(len(greedy(budget)) - 1) // ranks)
    return greedy(bisect.bisect_left(range(budget), True, key=lambda limit: len(greedy(limit)) - 1 <= rounds * ranks))


def _micro_batch(strands: Sequence[Strand], policy: Policy) -> MicroBatch:
    forest = Forest([strand.inputs for strand in strands])
    parents = np.concatenate([path[s.trained - 1] for path, s in zip(forest.paths(), strands, strict=True)])
    targets = np.concatenate([strand.ids[strand.trained] for strand in strands])
    images = {digest: content for strand in strands for digest, content in strand.episode.images.items()}
    tokens = policy.tensor(np.concatenate([strand.tokens for strand in strands]))
    return MicroBatch(Packed(forest, parents, targets, images), tokens)
