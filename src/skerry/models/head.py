"""Log-probs and entropy from hidden states, without ever holding all the logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from skerry.attention.interface import compute_dtype
from skerry.kernels import torch_rows
from skerry.kernels.choice import RowKernels
from skerry.models.projections import add_product_

CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**26}  # a CPU's chunk stays in its cache
CHUNK_MULTIPLE = 256  # ids
KEPT_LOGITS = 2**26  # this many are kept for the backward pass, and the rest are computed again
# Smaller probabilities change no fp32 sum, and as denormal numbers they slow matrix products down.
LOG_PROB_FLOOR = -50.0


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its output layer's result: scale it, then soft-cap it."""

    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, config: PretrainedConfig) -> LogitTransform:
        """The transform that a config seems to describe. The start-up check finds out whether it is the model's."""

        def setting(*names: str) -> float | None:
            return next(filter(None, (getattr(config, name, None) for name in names)), None)

        scale = (setting("logit_scale", "lm_head_multiplier") or 1.0) / (setting("logits_scaling") or 1.0)
        return cls(scale, setting("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap"))

    def apply_(self, raw: Tensor, temperature: float = 1.0) -> Tensor:
        """The logits at this temperature, in the place of the output layer's result."""
        if self.cap is not None:
            return raw.mul_(self.scale / self.cap).tanh_().mul_(self.cap / temperature)
        return raw if self.scale == temperature else raw.mul_(self.scale / temperature)

    def slope(self, logits: Tensor, temperature: float) -> Tensor | None:
        """The soft cap's derivative at the point where `apply_` gave `logits`."""
        return None if self.cap is None else 1 - (logits * (temperature / self.cap)).square_()


def chunked_logprobs(
    hidden: Tensor,  # [states, hidden]
    head: nn.Linear,
    transform: LogitTransform,
    temperature: float,
    rows: Tensor,  # [targets]
    targets: Tensor,  # [targets]
    kernels: RowKernels = torch_rows,
) -> tuple[Tensor, Tensor]:
    """The log-prob of each `targets[i]` after `hidden[rows[i]]`, and the entropy there."""
    hidden = hidden.to(compute_dtype(hidden))
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedHead.apply(hidden, head.weight, head.bias, transform, temperature, rows, targets, kernels)


class _Chunk:
    """One slice of the vocabulary. Cut this way, each slice of the weights' gradient is written once."""

    def __init__(self, ids: slice, targets: Tensor) -> None:
        self.ids = ids
        self.columns = (targets - ids.start).clamp(0, ids.stop - ids.start - 1)  # [targets]
        self.has_target = self.columns == targets - ids.start  # [targets]

    def raw_logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The output layer's result [states, ids], in fp32."""
        bias = None if bias is None else bias[self.ids].to(hidden.dtype)
        return nn.functional.linear(hidden, weight[self.ids].to(hidden.dtype), bias).float()


def _chunks(hidden: Tensor, vocabulary: int, targets: Tensor) -> Iterator[_Chunk]:
    width = max(1, CHUNK_LOGITS[hidden.device.type] // len(hidden) // CHUNK_MULTIPLE) * CHUNK_MULTIPLE
    for start in range(0, vocabulary, width):
        yield _Chunk(slice(start, min(start + width, vocabulary)), targets)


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
        kernels: RowKernels,
    ) -> tuple[Tensor, Tensor]:
        # A frozen head means LoRA, which is chosen to save memory.
        may_keep = ctx.needs_input_grad[1] and transform.cap is None
        ctx.kept = {}  # by a chunk's first id
        target_logits = hidden.new_zeros(len(rows), dtype=torch.float32)
        chunk_logsumexps = []
        chunk_mean_logits = []  # under each chunk's own softmax
        for chunk in _chunks(hidden, len(weight), targets):
            logits = transform.apply_(chunk.raw_logits(hidden, weight, bias), temperature)
            target_logits = torch.where(chunk.has_target, logits[rows, chunk.columns], target_logits)
            peak = logits.amax(-1)
            exp_logits, total, moment = kernels.exp_logits_(logits, peak, LOG_PROB_FLOOR)
            chunk_logsumexps.append(peak + total.log())
            chunk_mean_logits.append(peak + moment / total)
            if may_keep and chunk.ids.stop * len(hidden) <= KEPT_LOGITS:
                ctx.kept[chunk.ids.start] = exp_logits.to(hidden.dtype), peak

        by_chunk = torch.stack(chunk_logsumexps)  # [chunks, states]
        logsumexp = by_chunk.logsumexp(0)
        entropy = (by_chunk.softmax(0) * (logsumexp - torch.stack(chunk_mean_logits))).sum(0)
        ctx.save_for_backward(hidden, weight, bias, rows, targets, logsumexp, entropy)
        ctx.transform = transform
        ctx.temperature = temperature
        ctx.set_materialize_grads(False)
        return target_logits - logsumexp[rows], entropy[rows]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, rows, targets, logsumexp, entropy = ctx.saved_tensors
        _, weight_trains, bias_trains, *_ = ctx.needs_input_grad
        scale = ctx.transform.scale / ctx.temperature
        grad = entropy.new_zeros(len(rows)) if grad is None else grad * scale  # [targets]
        grad_logsumexp = torch.zeros_like(logsumexp).index_add_(0, rows, -grad)  # [states]
        if grad_entropy is not None:
            # A logit moves the entropy by -p * (log p + entropy), which takes the logits themselves.
            grad_entropy = torch.zeros_like(logsumexp).index_add_(0, rows, grad_entropy * scale)
            grad_logsumexp -= grad_entropy * entropy
            ctx.kept.clear()

        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_bias = torch.empty_like(bias) if bias_trains else None
        # This is the model's largest matrix, so its gradient goes straight into the accumulated one, if there is one.
        adds_in_place = weight_trains and weight.is_leaf and weight.grad is not None
        grad_weight = None
        if weight_trains:
            grad_weight = weight.grad if adds_in_place else torch.zeros_like(weight)

        for chunk in _chunks(hidden, len(weight), targets):
            if chunk.ids.start in ctx.kept:
                exp_logits, peak = ctx.kept.pop(chunk.ids.start)
                slope = None
            else:
                logits = ctx.transform.apply_(chunk.raw_logits(hidden, weight, bias), ctx.temperature)
                slope = ctx.transform.slope(logits, ctx.temperature)
                peak = logsumexp
                exp_logits = logits.sub_(peak[:, None]).clamp_(min=LOG_PROB_FLOOR).exp()

            factor = (grad_logsumexp * (peak - logsumexp).exp())[:, None]
            if grad_entropy is not None:
                factor = factor - grad_entropy[:, None] * logits
            grad_raw = exp_logits.float().mul_(factor)  # [states, ids]
            grad_raw.index_put_((rows, chunk.columns), grad * chunk.has_target, accumulate=True)
            if slope is not None:
                grad_raw *= slope

            if grad_bias is not None:
                grad_bias[chunk.ids] = grad_raw.sum(0)
            grad_raw = grad_raw.to(hidden.dtype)
            add_product_(grad_hidden, grad_raw, weight[chunk.ids].to(hidden.dtype))
            if grad_weight is not None:
                add_product_(grad_weight[chunk.ids], grad_raw.T, hidden)
        return grad_hidden, None if adds_in_place else grad_weight, grad_bias, None, None, None, None, None
