"""From logits to tokens."""

import random
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from skerry.engines.protocol import Request, Sampling
from skerry.errors import RunError

BLOCK = 128  # most vocabularies are a multiple of it


class Generation:
    """A request under way. It has its own random stream, so its tokens do not depend on what runs beside it."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = list(request.context)
        self.logprobs: list[float] = []
        self.versions: list[int] = []
        self.random = random.Random(request.seed)

    @property
    def most_tokens(self) -> int:
        return len(self.request.context) + self.request.sampling.max_new_tokens


def sample(logits: Tensor, generations: Sequence[Generation]) -> list[tuple[int, float]]:
    """One token for each row of `logits`, with its log-prob under the distribution that it was drawn from."""
    alike: dict[tuple[float, int | None, float, float], list[int]] = defaultdict(list)
    for row, generation in enumerate(generations):
        sampling = generation.request.sampling
        alike[sampling.temperature, sampling.top_k, sampling.top_p, sampling.repetition_penalty].append(row)
    drawn: dict[int, tuple[int, float]] = {}
    for rows in alike.values():
        chosen = _draw(logits if len(alike) == 1 else logits[rows], [generations[row] for row in rows])
        drawn.update(zip(rows, chosen, strict=True))
    return [drawn[row] for row in range(len(generations))]


def _draw(logits: Tensor, generations: Sequence[Generation]) -> list[tuple[int, float]]:
    sampling = generations[0].request.sampling
    if sampling.repetition_penalty != 1:
        for row, generation in zip(logits, generations, strict=True):
            ids, penalty = [token for token in generation.tokens if token >= 0], sampling.repetition_penalty
            row[ids] = torch.where(row[ids] > 0, row[ids] / penalty, row[ids] * penalty)
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    probs = _truncate(logits, sampling).softmax(-1)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        # First a block and then a token in it, since running sums over the whole vocabulary are slow.
        padded = torch.nn.functional.pad(probs, (0, -probs.shape[1] % BLOCK)) if probs.shape[1] % BLOCK else probs
        blocks = padded.view(len(probs), -1, BLOCK)
        draws = probs.new_tensor([[generation.random.random()] for generation in generations], dtype=torch.float64)
        block, draws = _locate(blocks.sum(-1), draws)
        within, _ = _locate(blocks.take_along_dim(block[..., None], 1)[:, 0], draws)
        tokens = (block * BLOCK + within).clamp_(max=probs.shape[1] - 1)
    logprobs = probs.gather(-1, tokens).log()
    if not logprobs.isfinite().all():
        raise RunError("The model's logits are not finite. If training has diverged, lower optimizer.lr.")
    return list(zip(tokens.flatten().tolist(), logprobs.flatten().tolist(), strict=True))


def _locate(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The entry that holds each draw from [0, 1), and the draw's place in that, from [0, 1) again."""
    # In fp64, or rare entries late in the row would be lost to rounding.
    ends = weights.cumsum(-1, dtype=torch.float64)
    draws = draws * ends[:, -1:]
    index = torch.searchsorted(ends, draws, right=True).clamp_(max=weights.shape[1] - 1)
    return index, (1 - (ends.gather(1, index) - draws) / weights.gather(1, index)).clamp_(0, 1 - 2**-52)


def _truncate(logits: Tensor, sampling: Sampling) -> Tensor:
    if sampling.top_k is not None and sampling.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        probs, order = logits.softmax(-1).sort(descending=True)
        beyond = probs.cumsum(-1) - probs >= sampling.top_p
        logits = logits.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf)
    return logits
