"""Log-probs and entropy from hidden states, without ever holding all the logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from skerry.models.attention import compute_dtype

CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**26}  # a CPU's chunk stays in its cache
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
    """The log-prob of `targets[i]` after `hidden[rows[i]]`, and the entropy there (which has no gradient)."""
    hidden = hidden.to(compute_dtype(hidden))
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedHead.apply(hidden, layer.weight, layer.bias, transform, temperature, rows, targets)


def _chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
    """Cut along the vocabulary, so that each slice of the weights' gradient is written once."""
    width = max(256, CHUNK_LOGITS[hidden.device.type] // len(hidden) // 256 * 256)
    for start in range(0, len(weight), width):
        ids = slice(start, start + width)
        part = weight[ids].to(hidden.dtype)
        raw = torch.nn.functional.linear(hidden, part, None if bias is None else bias[ids].to(hidden.dtype))
        columns = (targets - start).clamp(0, len(part) - 1)
        yield ids, part, raw.float(), columns, columns == targets - start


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
        logsumexps, means = [], []
        for _, _, raw, columns, inside in _chunks(hidden, weight, bias, targets):
            logits = transform.apply_(raw, temperature)
            chosen = torch.where(inside, logits[rows, columns], chosen)
            peak = logits.amax(-1)
            weights = logits.sub_(peak[:, None]).clamp_(min=LOG_PROB_FLOOR).exp()
            total = weights.sum(-1)
            logsumexps.append(peak + total.log())
            means.append(peak + weights.mul_(logits).sum(-1) / total)
        by_chunk = torch.stack(logsumexps)
        logsumexp = by_chunk.logsumexp(0)
        entropy = (by_chunk.softmax(0) * (logsumexp - torch.stack(means))).sum(0)[rows]
        ctx.save_for_backward(hidden, weight, bias, rows, targets, logsumexp)
        ctx.transform, ctx.temperature = transform, temperature
        ctx.mark_non_differentiable(entropy)
        return chosen - logsumexp[rows], entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, rows, targets, logsumexp = ctx.saved_tensors
        grad = grad * (ctx.transform.scale / ctx.temperature)
        grad_logsumexp = torch.zeros_like(logsumexp).index_add_(0, rows, -grad)[:, None]
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for ids, part, raw, columns, inside in _chunks(hidden, weight, bias, targets):
            logits = ctx.transform.apply_(raw, ctx.temperature)
            slope = ctx.transform.slope(logits, ctx.temperature)
            grad_raw = logits.sub_(logsumexp[:, None]).clamp_(min=LOG_PROB_FLOOR).exp_().mul_(grad_logsumexp)
            grad_raw.index_put_((rows, columns), grad * inside, accumulate=True)
            if slope is not None:
                grad_raw *= slope
            if grad_bias is not None:
                grad_bias[ids] = grad_raw.sum(0)
            grad_raw = grad_raw.to(hidden.dtype)
            grad_hidden += grad_raw @ part
            if grad_weight is not None:
                grad_weight[ids] = grad_raw.T @ hidden
        return grad_hidden, grad_weight, grad_bias, None, None, None, None
