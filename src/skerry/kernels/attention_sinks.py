"""Attention sinks, as in gpt-oss: each head has a learnt score that takes a share of the softmax, and has no value.

So a sink is one more term in the log-sum-exp. With that sum and the scaled output, a kernel's own backward pass is
right as it is. Outputs are [queries, heads, head_dim], log-sum-exps are [queries, heads], and sinks are [heads].
"""

import torch
from torch import Tensor


def add(output: Tensor, logsumexp: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """An attention's output and log-sum-exp, with the sinks in its softmax."""
    if sinks is None:
        return output, logsumexp
    total = torch.logaddexp(logsumexp, sinks)
    return (output * (logsumexp - total).exp()[..., None]).to(output.dtype), total


def softmax(logsumexps: Tensor, sinks: Tensor | None) -> Tensor:
    """The weights by which to merge results on parts of the keys, given theirs [queries, heads, parts]."""
    if sinks is None:
        return logsumexps.softmax(-1)
    return (logsumexps - torch.logaddexp(logsumexps.logsumexp(-1), sinks)[..., None]).exp()


def gradient(grad: Tensor, output: Tensor, logsumexp: Tensor, sinks: Tensor | None) -> Tensor | None:
    """The sinks' gradient, given the results of `add` and the output's gradient."""
    if sinks is None:
        return None
    return -((sinks - logsumexp).exp() * (grad.float() * output).sum(-1)).sum(0)
