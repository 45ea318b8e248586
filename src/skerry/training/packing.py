"""Packs episodes into micro-batches for each rank. A micro-batch is a prefix tree, with no padding."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from skerry.algorithms.batch import Batch
from skerry.attention import shared_prefix
from skerry.attention.prefix_tree import PrefixTree, tree_order
from skerry.attention.shared_prefix import SharedPrefix
from skerry.kernels.common import Ints
from skerry.models.activations import Room
from skerry.models.policy import Packed
from skerry.records import Episode
from skerry.tokens import TokenSequence
from skerry.training.micro_batches import PackingRules

DEFAULT_ROOM = {"cpu": 704, "cuda": 8192}  # tokens of a micro-batch, beyond its longest sequence
CPU_LORA_BUDGET = 768  # with the longest sequence inside it, since activations are most of such a run's memory
PREFIX_SAVING = {"cpu": 128, "cuda": 4096}  # the tokens that a shared prefix must save, to pay for its own forward


@dataclass(frozen=True)
class TrainSequence:
    """One sequence for the trainer, and the tokens in it that are trained."""

    inputs: TokenSequence  # without the last trained token, which is only a target
    positions: Ints  # [trained]
    targets: Ints  # [trained], the tokens at those positions
    batch_tokens: Ints  # [trained], their numbers in the batch
    episode: Episode


class Pack(NamedTuple):
    """A micro-batch's sequences, and where its targets belong in the batch."""

    packed: Packed
    batch_tokens: Ints  # [targets]. A filler has none


Packing = list[list[Pack]]  # each rank's micro-batches. All have equally many, since they go through a layer together


def pack(batch: Batch, episodes: Iterable[int], rules: PackingRules, budget: int | None) -> Packing:
    """Pack the episodes with these indices, in micro-batches of at most `budget` distinct tokens. Empty if none."""
    sequences = [
        sequence
        for index in episodes
        for sequence in _train_sequences(batch.episodes[index], batch.spans[index].start, rules.rope_switch)
    ]
    if not sequences:
        return []
    sequences = [sequences[index] for index in tree_order([sequence.inputs for sequence in sequences])]
    tree = PrefixTree([sequence.inputs for sequence in sequences])
    longest = max(len(sequence.inputs) for sequence in sequences)
    budget, recomputes = micro_batch_size(longest, budget, rules.device, rules.has_adapter, rules.room)
    if recomputes:  # a layer that is computed again could not tell which of a prefix's keys are its own
        rules = replace(rules, can_reuse_prefix=False)

    packs = []
    for prefix, indices in _by_shared_prefix(sequences, tree, budget, rules).items():
        for members in _split(tree, indices, budget, rules):
            packs.append(_pack_one([sequences[index] for index in members], tree.select(members), prefix, recomputes))
    packs += [_filler(recomputes)] * (-len(packs) % rules.ranks)
    return [packs[rank :: rules.ranks] for rank in range(rules.ranks)]


def micro_batch_size(longest: int, budget: int | None, device: str, is_lora: bool, room: Room) -> tuple[int, bool]:
    """The most tokens of a micro-batch, and whether it runs with activation checkpointing.

    `budget` is `trainer.micro_batch_tokens`. Its default is above the longest sequence, or they would run singly.
    """
    recomputes = max(longest, budget or 0) > room.keeping and room.recomputing is not None
    if budget:
        return budget, recomputes
    beyond = CPU_LORA_BUDGET - longest if is_lora and device == "cpu" else DEFAULT_ROOM[device]
    fitting = (room.recomputing or 0) if recomputes else room.keeping
    return max(longest, min(longest + max(beyond, longest // 2), fitting)), recomputes


def token_counts(packings: Iterable[Packing]) -> tuple[int, int]:
    """The tokens that are computed, and those that would be if no prefix were shared."""
    packs = [pack.packed for packing in packings for own in packing for pack in own if len(pack.batch_tokens)]
    prefixes = {prefix for packed in packs for prefix in shared_prefix.lineage(packed.prefix)}
    in_prefixes = sum(len(prefix.ids) - shared_prefix.length(prefix.parent) for prefix in prefixes)
    after_prefixes = sum(packed.tree.size - shared_prefix.length(packed.prefix) for packed in packs)
    unpacked = sum(len(sequence) for packed in packs for sequence in packed.tree.sequences)
    return in_prefixes + after_prefixes, unpacked


def _train_sequences(episode: Episode, first_batch_token: int, rope_switch: int | None) -> Iterator[TrainSequence]:
    starts = itertools.accumulate((len(turn.ids) for turn in episode.turns), initial=first_batch_token)
    start_of = {id(turn): start for turn, start in zip(episode.turns, starts, strict=False)}
    for sample in episode.samples():
        positions = np.concatenate([len(turn.context) + np.arange(len(turn.ids)) for turn in sample.turns])
        batch_tokens = np.concatenate([start_of[id(turn)] + np.arange(len(turn.ids)) for turn in sample.turns])
        targets = np.array([token for turn in sample.turns for token in turn.ids], np.int64)
        # Under LongRoPE, a token that was sampled before the switch must not see the encoding after it.
        is_early = positions <= (rope_switch or 0)
        for part in (is_early, ~is_early):
            if part.any():
                inputs = sample.ids[: positions[part][-1]]
                yield TrainSequence(inputs, positions[part], targets[part], batch_tokens[part], episode)


def _by_shared_prefix(
    sequences: Sequence[TrainSequence], tree: PrefixTree, budget: int, rules: PackingRules
) -> dict[SharedPrefix | None, list[int]]:
    """The sequences' indices, by the longest prefix of each that is worth a forward pass of its own.

    Prefixes with a common parent are next to each other.
    """
    prefix_of: list[SharedPrefix | None] = [None] * len(sequences)
    first_scored = [sequence.positions[0] - 1 for sequence in sequences]
    for first, end, _, stop in tree.segments() if rules.can_reuse_prefix else ():
        stop = min(stop, *first_scored[first:end])
        tokens_below = tree.offsets[end] - tree.offsets[first] + tree.shared[first] - stop
        repeats = min(end - first - 1, (tokens_below - 1) // max(1, budget - stop))  # by later micro-batches
        saving = repeats * (stop - shared_prefix.length(prefix_of[first]))
        # Whether or not the engine had it prefilled, so that the gradient's bits do not depend on that.
        is_common_to_all = end - first == len(sequences)
        may_be_prefilled = rules.device == "cpu" and is_common_to_all and stop >= shared_prefix.LEAST_PREFILL
        if may_be_prefilled or saving >= PREFIX_SAVING[rules.device]:
            prefix = SharedPrefix(sequences[first].inputs[:stop], parent=prefix_of[first])
            prefix_of[first:end] = [prefix] * (end - first)

    indices = defaultdict(list)
    for index, own_prefix in enumerate(prefix_of):
        indices[own_prefix].append(index)
    return indices


def _split(tree: PrefixTree, indices: list[int], budget: int, rules: PackingRules) -> list[list[int]]:
    """Divide some of the tree's sequences into micro-batches."""
    cuts = _cuts(tree.select(indices), budget, rules.ranks) if rules.shares_prefixes else range(len(indices) + 1)
    parts = [indices[start:stop] for start, stop in pairwise(cuts)]
    # Largest first: the others then fit in the blocks that it frees, and running out of memory shows at once.
    # It also gives the ranks micro-batches of like size at the same time.
    return sorted(parts, key=lambda part: -tree.select(part).size)


def _cuts(tree: PrefixTree, budget: int, ranks: int) -> list[int]:
    """Where to cut the tree's sequences: for as few rounds as the budget allows, and then as evenly as possible."""
    lengths = [len(sequence) for sequence in tree.sequences]

    def greedy_cuts(limit: int) -> list[int]:
        cuts = [0]
        used = lengths[0]
        for index in range(1, len(lengths)):
            used += lengths[index] - tree.shared[index]
            if used > limit:
                cuts.append(index)
                used = lengths[index]
        return [*cuts, len(lengths)]

    def rounds(limit: int) -> int:
        micro_batches = len(greedy_cuts(limit)) - 1
        return -(-micro_batches // ranks)

    fewest_rounds = rounds(budget)
    lowest_limit = bisect.bisect_left(range(budget), True, key=lambda limit: rounds(limit) <= fewest_rounds)
    return greedy_cuts(lowest_limit)


def _pack_one(
    sequences: Sequence[TrainSequence], tree: PrefixTree, prefix: SharedPrefix | None, recomputes: bool
) -> Pack:
    paths = zip(tree.paths(), sequences, strict=True)
    parents = np.concatenate([path[sequence.positions - 1] for path, sequence in paths])
    targets = np.concatenate([sequence.targets for sequence in sequences])
    images = {digest: content for sequence in sequences for digest, content in sequence.episode.images.items()}
    batch_tokens = np.concatenate([sequence.batch_tokens for sequence in sequences])
    return Pack(Packed(tree, parents, targets, images, prefix, recomputes=recomputes), batch_tokens)


def _filler(recomputes: bool) -> Pack:
    zero = np.zeros(1, np.int64)
    return Pack(
        Packed(PrefixTree([zero]), parents=zero, targets=zero, images={}, recomputes=recomputes), batch_tokens=zero[:0]
    )
