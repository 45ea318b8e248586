"""The recurrence of linear attention in plain torch. step_loops.py has the decoding steps compiled.

Each head has a state S [key_dim, value_dim]. At a token, S decays and takes in the key and the value, and the output is
the query times S:

    Mamba2           S = decay * S + key' value
    Gated DeltaNet   S = decay * S + key' beta (value - key (decay * S))
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Scan(NamedTuple):
    """A layer's inputs to the recurrence, in fp32. Consecutive heads share a key head."""

    query: Tensor  # [tokens, key_heads, key_dim]
    key: Tensor  # [tokens, key_heads, key_dim]
    value: Tensor  # [tokens, heads, value_dim]
    log_decay: Tensor  # [tokens, heads]
    beta: Tensor | None  # [tokens, heads], or None for Mamba2

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """[heads, key_dim, value_dim]"""
        return self.value.shape[1], self.key.shape[2], self.value.shape[2]

    def rows(self, rows: slice) -> Scan:
        """The inputs of some tokens."""
        query, key, value, log_decay = (tensor[rows] for tensor in self[:4])
        return Scan(query, key, value, log_decay, None if self.beta is None else self.beta[rows])


class Level(NamedTuple):
    """Pieces of sequences that can be computed at once, since all that they go on from is in the level before."""

    pieces: int
    parents: Tensor | None  # [pieces], into the level before or the starting states. None if they are in that order
    kept: Tensor | None  # the pieces whose final states the caller wants, if any

    def states_before(self, earlier: Tensor) -> Tensor:
        return earlier if self.parents is None else earlier.index_select(0, self.parents)


def in_chunks(
    inputs: Scan,
    rows: Tensor,  # [chunks, chunk_size]: the token at each place. Padding is one past the last token
    levels: Sequence[Level],
    starts: Tensor,  # [states, heads, key_dim, value_dim]
) -> tuple[Tensor, list[Tensor]]:
    """The outputs [chunks * chunk_size, heads, value_dim], and the kept states of each level that has some.

    Within a chunk the recurrence unrolls into matrix products, for all chunks at once. Only the states go level by
    level. The form for the delta rule is that of Yang et al. (2024), "Gated Delta Networks".
    """
    heads = inputs.value.shape[1]

    def by_chunk(tensor: Tensor) -> Tensor:
        """[chunks, heads, chunk_size, ...]. Padding is zero, which leaves a state as it is."""
        padded = torch.cat([tensor, torch.zeros_like(tensor[:1])])
        return padded.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2).contiguous()

    def for_all_heads(tensor: Tensor) -> Tensor:
        return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], 1)

    query, key, value, log_decay = map(by_chunk, inputs[:4])
    since_start = log_decay.cumsum(-1)  # [chunks, heads, chunk_size]
    between = _decay(since_start[..., :, None] - since_start[..., None, :]).tril()  # from a token to a later one
    from_start = _decay(since_start)[..., None]
    to_end = _decay(since_start[..., -1:] - since_start)[..., None]
    scores = for_all_heads(query @ key.mT) * between

    # What a token adds to the state is `value - reads @ state`, where the state is that at the chunk's start.
    reads = None
    if inputs.beta is not None:
        beta = by_chunk(inputs.beta)
        overlaps = for_all_heads(key @ key.mT) * between * beta[..., None]
        identity = torch.eye(rows.shape[1], device=rows.device).expand_as(overlaps)
        mixing = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True) * beta[..., None, :]
        value = mixing @ value
        reads = (mixing * from_start.mT) @ for_all_heads(key)

    sizes = [level.pieces for level in levels]
    level_reads = [None] * len(levels) if reads is None else reads.split(sizes)
    level_queries = (for_all_heads(query) * from_start).split(sizes)
    level_keys = (for_all_heads(key) * to_end).split(sizes)
    level_decays = from_start[:, :, -1:].split(sizes)

    states = starts
    added, from_states, kept = [], [], []
    for index, (level, new) in enumerate(zip(levels, value.split(sizes), strict=True)):
        states = level.states_before(states)
        if (read := level_reads[index]) is not None:
            new = new - read @ states
        added.append(new)
        from_states.append(level_queries[index] @ states)
        if index + 1 < len(levels) or level.kept is not None:
            states = torch.addcmul(level_keys[index].mT @ new, states, level_decays[index])
        if level.kept is not None:
            kept.append(states.index_select(0, level.kept))

    output = torch.cat(from_states) + scores @ torch.cat(added)
    return output.transpose(1, 2).flatten(0, 1), kept


def _decay(log_decay: Tensor) -> Tensor:
    # Smaller factors change no fp32 sum, and products of them are denormal numbers, which are slow.
    return log_decay.clamp(-25.0, 0.0).exp()


def scan_step(inputs: Scan, states: Tensor, indices: Tensor) -> Tensor:
    """The outputs [rows, heads, value_dim] of one token a row. Row i goes on from `states[indices[i]]`, in place."""
    heads_per_key = inputs.value.shape[1] // inputs.key.shape[1]
    query, key = (tensor.repeat_interleave(heads_per_key, 1)[:, :, None] for tensor in (inputs.query, inputs.key))
    state = states.index_select(0, indices).mul_(inputs.log_decay.exp()[..., None, None])
    new = inputs.value[:, :, None]
    if inputs.beta is not None:
        new = (new - key @ state) * inputs.beta[..., None, None]
    states.index_copy_(0, indices, state.addcmul_(key.mT, new))
    return (query @ state)[:, :, 0]


def convolve_step(x: Tensor, weight: Tensor, tails: Tensor, indices: Tensor) -> Tensor:
    """A causal convolution of one token a row. `x` is [rows, channels], and `weight` is [width, channels].

    `tails[indices[i]]` [width - 1, channels] has the inputs before row i's, and moves on in place.
    """
    window = torch.cat([tails.index_select(0, indices), x[:, None]], 1)
    tails.index_copy_(0, indices, window[:, 1:])
    return (window * weight).sum(1)
