"""Log-probs and entropy from hidden states, without ever holding all the logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from skerry.attention.interface import compute_dtype
from skerry.kernels import availability
from skerry.models.projections import add_product_

CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**26}  # a CPU's chunk stays in its cache
KEPT_LOGITS = 2**26  # this many are kept for the backward pass, and the rest are computed again
# Smaller probabilities change no fp32 sum, and as denormal numbers they slow matrix products down.
LOG_PROB_FLOOR = -50.0


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its output layer's result: scale it, then soft-cap it."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        def setting(*names: str) -> Any:
            return next(filter(None, (getattr(config, name, None) for name in names)), None)

        scale = (setting("logit_scale", "lm_head_multiplier") or 1.0) / (setting("logits_scaling") or 1.0)
        return cls(scale, setting("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap"))

    def apply_(self, raw: Tensor, temperature: float = 1.0) -> Tensor:
        if self.cap is not None:
            return raw.mul_(self.scale / self.cap).tanh_().mul_(self.cap / temperature)
        return raw if self.scale == temperature else raw.mul_(self.scale / temperature)

    def slope(self, logits: Tensor, temperature: float) -> Tensor | None:
        """The soft cap's derivative at the point where `apply_` gave `logits`."""
        return None if self.cap is None else 1 - (logits * (temperature / self.cap)).square_()


def chunked_logprobs(
    hidden: Tensor, layer: torch.nn.Linear, transform: LogitTransform, temperature: float, rows: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """The log-prob of `targets[i]` after `hidden[rows[i]]`, and the entropy there."""
    hidden = hidden.to(compute_dtype(hidden))
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedHead.apply(hidden, layer.weight, layer.bias, transform, temperature, rows, targets)


class _Chunk:
    """One slice of the vocabulary. Cut this way, each slice of the weights' gradient is written once."""

    def __init__(self, ids: slice, targets: Tensor) -> None:
        self.ids = ids
        self.columns = (targets - ids.start).clamp(0, ids.stop - ids.start - 1)
        self.inside = self.columns == targets - ids.start

    def raw(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else bias[self.ids].to(hidden.dtype)
        return torch.nn.functional.linear(hidden, weight[self.ids].to(hidden.dtype), bias).float()


def _chunks(hidden: Tensor, weight: Tensor, targets: Tensor) -> Iterator[_Chunk]:
    width = max(256, CHUNK_LOGITS[hidden.device.type] // len(hidden) // 256 * 256)
    return (_Chunk(slice(start, min(start + width, len(weight))), targets) for start in range(0, len(weight), width))


def _odds_(logits: Tensor, peak: Tensor, floor: float) -> tuple[Tensor, Tensor, Tensor]:
    odds = logits.sub_(peak[:, None]).clamp_(min=floor).exp()
    return odds, odds.sum(-1), logits.mul_(odds).sum(-1)


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transform: LogitTransform,
        temperature: float,
        rows: Tensor,
        targets: Tensor,
    ) -> tuple[Tensor, Tensor]:
        chosen = hidden.new_zeros(len(rows), dtype=torch.float32)
        logsumexps, means, ctx.kept, loops = [], [], {}, availability.loops("row", hidden)
        for chunk in _chunks(hidden, weight, targets):
            logits = transform.apply_(chunk.raw(hidden, weight, bias), temperature)
            chosen = torch.where(chunk.inside, logits[rows, chunk.columns], chosen)
            peak = logits.amax(-1)
            odds, total, moment = (loops.odds_ if loops else _odds_)(logits, peak, LOG_PROB_FLOOR)
            logsumexps.append(peak + total.log())
            means.append(peak + moment / total)
            # A frozen head means LoRA, which is chosen to save memory.
            if ctx.needs_input_grad[1] and transform.cap is None and chunk.ids.stop * len(hidden) <= KEPT_LOGITS:
                ctx.kept[chunk.ids.start] = odds.to(hidden.dtype), peak
        by_chunk = torch.stack(logsumexps)
        logsumexp = by_chunk.logsumexp(0)
        entropy = (by_chunk.softmax(0) * (logsumexp - torch.stack(means))).sum(0)
        ctx.save_for_backward(hidden, weight, bias, rows, targets, logsumexp, entropy)
        ctx.transform, ctx.temperature = transform, temperature
        ctx.set_materialize_grads(False)
        return chosen - logsumexp[rows], entropy[rows]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, rows, targets, logsumexp, entropy = ctx.saved_tensors
        scale = ctx.transform.scale / ctx.temperature
        grad = entropy.new_zeros(len(rows)) if grad is None else grad * scale
        grad_logsumexp = torch.zeros_like(logsumexp).index_add_(0, rows, -grad)
        if grad_entropy is not None:
            # A logit moves the entropy by -p * (log p + entropy), which takes the logits themselves.
            grad_entropy = torch.zeros_like(logsumexp).index_add_(0, rows, grad_entropy * scale)
            grad_logsumexp -= grad_entropy * entropy
            ctx.kept.clear()
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        # Straight into the accumulated gradient if there is one: this is the model's largest matrix.
        in_place = ctx.needs_input_grad[1] and weight.is_leaf and weight.grad is not None
        grad_weight = weight.grad if in_place else torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for chunk in _chunks(hidden, weight, targets):
            if chunk.ids.start in ctx.kept:
                (odds, peak), slope = ctx.kept.pop(chunk.ids.start), None
            else:
                logits = ctx.transform.apply_(chunk.raw(hidden, weight, bias), ctx.temperature)
                peak, slope = logsumexp, ctx.transform.slope(logits, ctx.temperature)
                odds = logits.sub_(peak[:, None]).clamp_(min=LOG_PROB_FLOOR).exp()
            factor = (grad_logsumexp * (peak - logsumexp).exp())[:, None]
            grad_raw = odds.float().mul_(factor if grad_entropy is None else factor - grad_entropy[:, None] * logits)
            grad_raw.index_put_((rows, chunk.columns), grad * chunk.inside, accumulate=True)
            if slope is not None:
                grad_raw *= slope
            if grad_bias is not None:
                grad_bias[chunk.ids] = grad_raw.sum(0)
            grad_raw = grad_raw.to(hidden.dtype)
            add_product_(grad_hidden, grad_raw, weight[chunk.ids].to(hidden.dtype))
            if grad_weight is not None:
                add_product_(grad_weight[chunk.ids], grad_raw.T, hidden)
        return grad_hidden, None if in_place else grad_weight, grad_bias, None, None, None, None
