"""Skerry's forward for the recurrent layers of hybrid models: Gated DeltaNet, Mamba2 and short convolutions.

Each uses its module's own parameters, and leaves the order of tokens to a `Recurrence`. So one forward serves a prefix
tree in training, and the engine's prefill and decoding. The start-up check compares it with the model's own.
"""

import abc
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from skerry.attention.interface import Attention, Recurrence
from skerry.kernels import torch_rows
from skerry.kernels.choice import RowKernels
from skerry.kernels.torch_scan import Scan

L2_NORM_EPSILON = 1e-6
STATE_BYTES = 4  # an element: states are fp32 in any precision

MixerModule = Any  # transformers' classes for these layers have no common base


class Mixer(abc.ABC):
    """A recurrent module's `forward`. Without `skerry_attention`, it is the module's own."""

    def __init__(self, module: MixerModule, rows: RowKernels) -> None:
        self.module = module
        self._rows = rows

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        attention: Attention | None = kwargs.get("skerry_attention")
        if attention is None:
            return type(self.module).forward(self.module, hidden_states, *args, **kwargs)
        x = hidden_states.squeeze(0)
        projected = [linear(x) for linear in self.input_linears]
        return self.module.out_proj(self.mix(attention.recurrence, *projected))[None]

    def mix(self, recurrence: Recurrence, *projected: Tensor) -> Tensor:
        """The input of `out_proj` [tokens, features], from the outputs of `input_linears`. It is computed in fp32."""
        with torch.autocast(projected[0].device.type, enabled=False):
            return self._mix(recurrence, *(tensor.float() for tensor in projected))

    @property
    def input_linears(self) -> list[nn.Linear]:
        return [self.module.in_proj]

    @property
    def state_size(self) -> int:
        """The elements of one sequence's state."""
        channels, _, width = self._conv.weight.shape
        return channels * (width - 1) + self._scan_state_size

    @property
    def activation_size(self) -> int:
        """About the elements that it keeps for each token: copies of its channels, and a state for each chunk."""
        copies = 5 if self._scan_state_size else 3
        return copies * self._conv.out_channels + self._scan_state_size // 32

    @property
    def _conv(self) -> nn.Conv1d:
        return self.module.conv1d

    @property
    def _scan_state_size(self) -> int:
        return 0

    @abc.abstractmethod
    def _mix(self, recurrence: Recurrence, *projected: Tensor) -> Tensor: ...

    def _convolve(self, recurrence: Recurrence, x: Tensor) -> Tensor:
        conv = self._conv
        output = recurrence.convolve(x, conv.weight[:, 0].T.contiguous())
        return output if conv.bias is None else output + conv.bias


class ShortConvolution(Mixer):
    """LFM2's gated convolution."""

    @property
    def _conv(self) -> nn.Conv1d:
        return self.module.conv

    def _mix(self, recurrence: Recurrence, *projected: Tensor) -> Tensor:
        input_gate, output_gate, x = projected[0].chunk(3, -1)
        return output_gate * self._convolve(recurrence, input_gate * x)


class Mamba2(Mixer):
    """As in Nemotron-H and Granite. In the words of linear attention, C is the query and B the key."""

    @property
    def _scan_state_size(self) -> int:
        return self.module.intermediate_size * self.module.ssm_state_size

    def _mix(self, recurrence: Recurrence, *projected: Tensor) -> Tensor:
        module = self.module
        gate, mixed, time_step = projected[0].split([module.intermediate_size, module.conv_dim, module.num_heads], -1)
        key_width = module.n_groups * module.ssm_state_size
        mixed = module.act(self._convolve(recurrence, mixed))
        x, key, query = mixed.split([module.intermediate_size, key_width, key_width], -1)
        x = x.unflatten(-1, (module.num_heads, -1))
        query, key = (tensor.unflatten(-1, (module.n_groups, -1)) for tensor in (query, key))

        time_step = softplus(time_step + module.dt_bias).clamp(*module.time_step_limit)  # [tokens, heads]
        inputs = Scan(query, key, x * time_step[..., None], -module.A_log.exp() * time_step, beta=None)
        output = torch.addcmul(recurrence.scan(inputs), x, module.D[:, None])
        return module.norm(output.flatten(1), gate)


class GatedDeltaNet(Mixer):
    """As in Qwen3.5."""

    @property
    def input_linears(self) -> list[nn.Linear]:
        return [self.module.in_proj_qkv, self.module.in_proj_z, self.module.in_proj_b, self.module.in_proj_a]

    @property
    def _scan_state_size(self) -> int:
        return self.module.value_dim * self.module.head_k_dim

    def _mix(self, recurrence: Recurrence, *projected: Tensor) -> Tensor:
        module = self.module
        mixed, gate, beta, time_step = projected
        mixed = silu(self._convolve(recurrence, mixed))
        query, key, value = mixed.split([module.key_dim, module.key_dim, module.value_dim], -1)
        inputs = Scan(
            query=self._with_length(query, module.head_k_dim**-0.5),
            key=self._with_length(key, 1.0),
            value=value.unflatten(-1, (module.num_v_heads, -1)),
            log_decay=-module.A_log.exp() * softplus(time_step + module.dt_bias),
            beta=beta.sigmoid(),
        )
        normed = self._rows.rms_norm(recurrence.scan(inputs), module.norm.weight, module.norm.variance_epsilon)
        return self._rows.swiglu(gate, normed.flatten(1))

    def _with_length(self, heads: Tensor, length: float) -> Tensor:
        """[tokens, key_heads, key_dim], each head scaled to this length."""
        width = self.module.head_k_dim
        weight = heads.new_full([width], length / math.sqrt(width))
        return self._rows.rms_norm(heads.unflatten(-1, (-1, width)), weight, L2_NORM_EPSILON / width)


class InterleavedGatedDeltaNet(GatedDeltaNet):
    """As in Qwen3-Next, whose two projections put all the outputs for a key head side by side."""

    @property
    def input_linears(self) -> list[nn.Linear]:
        return [self.module.in_proj_qkvz, self.module.in_proj_ba]

    def _mix(self, recurrence: Recurrence, *projected: Tensor) -> Tensor:
        parts = self.module.fix_query_key_value_ordering(*(tensor[None] for tensor in projected))
        query, key, value, *others = (part[0].flatten(1) for part in parts)
        return super()._mix(recurrence, torch.cat([query, key, value], -1), *others)


# Each kind is known by the attributes of its module, so that a new family with the same layer needs no entry.
KINDS: dict[type[Mixer], tuple[str, ...]] = {
    GatedDeltaNet: ("conv1d", "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "head_k_dim"),
    InterleavedGatedDeltaNet: ("conv1d", "in_proj_qkvz", "in_proj_ba", "head_k_dim"),
    Mamba2: ("conv1d", "in_proj", "A_log", "n_groups", "time_step_limit"),
    ShortConvolution: ("conv", "in_proj", "out_proj"),
}


def mixers(decoder: nn.Module, rows: RowKernels) -> Iterator[Mixer]:
    """A mixer for each recurrent module that Skerry knows."""
    for module in decoder.modules():
        for kind, attributes in KINDS.items():
            if all(hasattr(module, name) for name in attributes):
                yield kind(module, rows)
                break


def state_bytes(decoder: nn.Module) -> int:
    """The size of one sequence's state, in all recurrent layers."""
    return STATE_BYTES * sum(mixer.state_size for mixer in mixers(decoder, torch_rows))


def activation_bytes(decoder: nn.Module) -> int:
    """About what the recurrent layers keep for the backward pass, for each token."""
    return STATE_BYTES * sum(mixer.activation_size for mixer in mixers(decoder, torch_rows))
