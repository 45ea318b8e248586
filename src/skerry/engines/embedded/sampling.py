"""Draws the next tokens from the logits."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from skerry.engines.embedded.sequence import Sequence
from skerry.engines.protocol import Sampling
from skerry.errors import RunError

BLOCK = 128  # tokens; most vocabularies are a multiple of it


class SampledToken(NamedTuple):
    """A token, with its log-prob under the distribution that it was drawn from."""

    token: int
    logprob: float


def sample(logits: Tensor, sequences: list[Sequence]) -> list[SampledToken]:
    """One token for each sequence, from `logits` [sequences, vocabulary], which this may overwrite."""
    rows_by_settings: dict[tuple[float, int | None, float, float], list[int]] = defaultdict(list)
    for row, sequence in enumerate(sequences):
        sampling = sequence.request.sampling
        settings = (sampling.temperature, sampling.top_k, sampling.top_p, sampling.repetition_penalty)
        rows_by_settings[settings].append(row)
    if len(rows_by_settings) == 1:  # the usual case needs no copy of the logits
        return _sample_alike(logits, sequences)

    by_row: dict[int, SampledToken] = {}
    for rows in rows_by_settings.values():
        sampled = _sample_alike(logits[rows], [sequences[row] for row in rows])
        by_row.update(zip(rows, sampled, strict=True))
    return [by_row[row] for row in range(len(sequences))]


def _sample_alike(logits: Tensor, sequences: list[Sequence]) -> list[SampledToken]:
    """`sample`, for sequences that have the same settings."""
    sampling = sequences[0].request.sampling
    if sampling.repetition_penalty != 1:
        _penalize_repeats_(logits, sequences, sampling.repetition_penalty)
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    probs = _truncate(logits, sampling).softmax(-1)  # [sequences, vocabulary]

    is_greedy = sampling.temperature == 0
    tokens = logits.argmax(-1, keepdim=True) if is_greedy else _draw(probs, sequences)  # [sequences, 1]

    logprobs = probs.gather(-1, tokens).log()
    if not logprobs.isfinite().all():
        raise RunError("The model's logits are not finite. If training has diverged, lower optimizer.lr.")
    return list(map(SampledToken, tokens.flatten().tolist(), logprobs.flatten().tolist(), strict=True))


def _penalize_repeats_(logits: Tensor, sequences: list[Sequence], penalty: float) -> None:
    for row, sequence in zip(logits, sequences, strict=True):
        seen = [token for token in sequence.tokens if token >= 0]  # an image's tokens are negative
        row[seen] = torch.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)


def _truncate(logits: Tensor, sampling: Sampling) -> Tensor:
    """The logits, with minus infinity for the tokens that `top_k` and `top_p` rule out."""
    if sampling.top_k is not None and sampling.top_k < logits.shape[-1]:
        least_kept = logits.topk(sampling.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < least_kept, -torch.inf)

    if sampling.top_p < 1:
        probs, order = logits.softmax(-1).sort(descending=True)
        is_beyond = probs.cumsum(-1) - probs >= sampling.top_p
        logits = logits.masked_fill(is_beyond.scatter(-1, order, is_beyond), -torch.inf)
    return logits


def _draw(probs: Tensor, sequences: list[Sequence]) -> Tensor:
    """A token [sequences, 1] from each row of `probs`, by one number of its sequence's random stream.

    It finds first a block and then a token in that, since running sums over the whole vocabulary are slow.
    """
    rows, vocabulary = probs.shape
    if vocabulary % BLOCK:
        probs = torch.nn.functional.pad(probs, (0, -vocabulary % BLOCK))
    blocks = probs.view(rows, -1, BLOCK)  # [sequences, blocks, BLOCK]
    draws = probs.new_tensor([[sequence.random.random()] for sequence in sequences], dtype=torch.float64)

    block, draws = _locate(blocks.sum(-1), draws)
    block_probs = blocks.take_along_dim(block[..., None], 1)[:, 0]  # [sequences, BLOCK]
    offset, _ = _locate(block_probs, draws)
    return (block * BLOCK + offset).clamp_(max=vocabulary - 1)


def _locate(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The entry of `weights` [rows, entries] that holds each of `draws` [rows, 1], and the draw's place in it.

    The draws and their places lie in [0, 1).
    """
    # In fp64, or rare entries late in the row would be lost to rounding.
    ends = weights.cumsum(-1, dtype=torch.float64)
    draws = draws * ends[:, -1:]
    index = torch.searchsorted(ends, draws, right=True).clamp_(max=weights.shape[1] - 1)

    place = 1 - (ends.gather(1, index) - draws) / weights.gather(1, index)
    return index, place.clamp_(0, 1 - 2**-52)
