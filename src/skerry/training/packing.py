"""Episodes packed into micro-batches, each a prefix forest with no padding."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from torch import Tensor

from skerry.algorithms.batch import Batch
from skerry.attention import shared_prefix
from skerry.attention.prefix_tree import Ints, PrefixTree, shared_lengths, tree_order
from skerry.attention.shared_prefix import SharedPrefix
from skerry.models.policy import Packed, Policy
from skerry.records import Episode
from skerry.training.distributed.ranks import ALONE, Ranks

DEFAULT_ROOM = {"cpu": 704, "cuda": 8192}
CPU_LORA_BUDGET = 768  # with the longest sample inside it, since activations are most of its memory
STEM_SAVING = {"cpu": 128, "cuda": 4096}  # the tokens that a stem must save, to pay for a forward of its own


@dataclass(frozen=True)
class TrainSequence:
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
    budget = budget or default_budget(
        max(len(strand.inputs) for strand in strands), policy.device.type, bool(policy.adapter)
    )
    by_stem = _by_stem(strands, budget, policy.device.type) if can_reuse_prefix(policy, ranks) else {None: strands}
    runs = [(run, stem) for stem, own in by_stem.items() for run in _runs(own, budget if policy.shares else 0, ranks)]
    own = [_micro_batch(run, stem, policy) for run, stem in runs[ranks.index :: ranks.count]]
    if len(own) * ranks.count < len(runs):
        zero = np.zeros(1, np.int64)
        own.append(MicroBatch(Packed(PrefixTree([zero]), zero, zero, {}), policy.tensor(zero[:0])))
    return own


def can_reuse_prefix(policy: Policy, ranks: Ranks) -> bool:
    """Ranks would need equal stems, and a layer that is computed again could not tell which keys are its own."""
    return policy.shares and not ranks.mesh and not policy.recomputes


def in_turn(update: Iterable[MicroBatch]) -> Iterator[MicroBatch]:
    """The micro-batches, for one pass. Each stem is closed after the last one that hangs from it."""
    for micro, following in pairwise([*update, None]):
        assert micro
        yield micro
        needed = {*shared_prefix.lineage(following.packed.stem if following else None)}
        for stem in itertools.filterfalse(needed.__contains__, shared_prefix.lineage(micro.packed.stem)):
            stem.close()


def token_counts(micro_batches: Iterable[MicroBatch]) -> dict[str, int]:
    """The tokens that are computed, and those that would be if nothing were shared."""
    packs = [micro.packed for micro in micro_batches if len(micro.tokens)]
    in_stems = sum(
        len(s.ids) - shared_prefix.length(s.parent) for s in {s for p in packs for s in shared_prefix.lineage(p.stem)}
    )
    return {
        "packed_tokens": in_stems + sum(int(p.forest.offsets[-1]) - shared_prefix.length(p.stem) for p in packs),
        "unpacked_tokens": sum(len(ids) for p in packs for ids in p.forest.sequences),
    }


def default_budget(longest: int, device: str, is_lora: bool) -> int:
    """Above the longest sample, or a long prompt's episodes would run one by one."""
    room = CPU_LORA_BUDGET - longest if is_lora and device == "cpu" else DEFAULT_ROOM[device]
    return longest + max(room, longest // 2)


def _strands(episode: Episode, first_token: int, rope_switch: int | None) -> Iterator[TrainSequence]:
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
                yield TrainSequence(ids, trained[part], tokens[part], episode)


def _by_stem(
    strands: Sequence[TrainSequence], budget: int, device: str
) -> dict[SharedPrefix | None, list[TrainSequence]]:
    """The strands under the longest stem that each has. Stems with a common parent are next to each other."""
    forest, unscored = PrefixTree([strand.inputs for strand in strands]), [strand.trained[0] - 1 for strand in strands]
    stem_of: list[SharedPrefix | None] = [None] * len(strands)
    for first, end, _, stop in forest.segments():
        stop = min(stop, *unscored[first:end])
        below = forest.offsets[end] - forest.offsets[first] + forest.shared[first] - stop
        cuts = min(end - first - 1, (below - 1) // max(1, budget - stop))
        # Whether or not it was prefilled, so that the gradient's bits do not depend on that.
        may_be_prefilled = device == "cpu" and end - first == len(strands) and stop >= shared_prefix.LEAST_PREFILL
        if may_be_prefilled or cuts * (stop - shared_prefix.length(stem_of[first])) >= STEM_SAVING[device]:
            stem_of[first:end] = [SharedPrefix(strands[first].ids[:stop], stem_of[first])] * (end - first)
    by_stem = defaultdict(list)
    for stem, strand in zip(stem_of, strands, strict=True):
        by_stem[stem].append(strand)
    return by_stem


def _runs(strands: list[TrainSequence], budget: int, ranks: Ranks) -> list[list[TrainSequence]]:
    """With a budget of 0, each strand is alone."""
    sequences = [strand.inputs for strand in strands]
    cuts = _cuts(sequences, budget, ranks.count) if budget else range(len(strands) + 1)
    # Largest first: the others then fit in the blocks that it frees, and running out of memory shows at once.
    # It also sets micro-batches of like size side by side.
    runs = sorted(pairwise(cuts), key=lambda run: -PrefixTree(sequences[run[0] : run[1]]).offsets[-1])
    return [strands[start:stop] for start, stop in runs]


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


def _micro_batch(strands: Sequence[TrainSequence], stem: SharedPrefix | None, policy: Policy) -> MicroBatch:
    forest = PrefixTree([strand.inputs for strand in strands])
    parents = np.concatenate([path[s.trained - 1] for path, s in zip(forest.paths(), strands, strict=True)])
    targets = np.concatenate([strand.ids[strand.trained] for strand in strands])
    images = {digest: content for strand in strands for digest, content in strand.episode.images.items()}
    tokens = policy.tensor(np.concatenate([strand.tokens for strand in strands]))
    return MicroBatch(Packed(forest, parents, targets, images, stem), tokens)
