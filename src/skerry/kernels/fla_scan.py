"""The recurrence of torch_scan.py by flash-linear-attention, for a GPU in bf16."""

from collections.abc import Sequence

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.simple_gla import chunk_simple_gla
from torch import Tensor

from skerry.kernels.torch_scan import Level, Scan


def in_runs(
    inputs: Scan,
    rows: Sequence[Tensor],  # each level's tokens, run after run
    bounds: Sequence[Tensor],  # [runs + 1] for each level: where its runs begin among those
    levels: Sequence[Level],
    starts: Tensor,  # [states, heads, key_dim, value_dim]
) -> tuple[Tensor, list[Tensor]]:
    """The outputs [tokens, heads, value_dim] in the order of `rows`, and the kept states, as in `in_chunks`."""
    heads_per_key = inputs.value.shape[1] // inputs.key.shape[1]
    query, key = (tensor.bfloat16().repeat_interleave(heads_per_key, 1) for tensor in (inputs.query, inputs.key))
    tensors = [query, key, inputs.value.bfloat16(), inputs.log_decay]
    if inputs.beta is not None:
        tensors.append(inputs.beta)
    rule = chunk_simple_gla if inputs.beta is None else chunk_gated_delta_rule

    states = starts
    outputs, kept = [], []
    for level, level_rows, level_bounds in zip(levels, rows, bounds, strict=True):
        output, states = rule(
            *(tensor.index_select(0, level_rows)[None] for tensor in tensors),
            scale=1.0,
            initial_state=level.states_before(states),
            output_final_state=True,
            cu_seqlens=level_bounds,
        )
        outputs.append(output[0])
        if level.kept is not None:
            kept.append(states.index_select(0, level.kept))
    return torch.cat(outputs).float(), kept
