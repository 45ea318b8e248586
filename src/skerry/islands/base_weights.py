"""An island's copy of the pool's weights as it last received them. What it pushes is its change since then."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from skerry.errors import UsageError
from skerry.islands import checked_file, codec
from skerry.models.policy import Policy
from skerry.training.distributed.ranks import Ranks, full_tensor, local, placed_like


def check_same_parameters(weights: Mapping[str, Tensor], snapshot: Path) -> None:
    """Raise unless the pool whose `snapshot` this is trains just these parameters."""
    ours = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    theirs = {key.removeprefix("weights/"): shape for key, shape in checked_file.shapes(snapshot).items()}
    if ours != theirs:
        name, _ = min(ours.items() ^ theirs.items())
        raise UsageError(
            f"The pool trains other parameters: {name:.200} is {theirs.get(name, 'not trained')} there, and "
            f"{ours.get(name, 'not trained')} here. Use the pool's model, vision, [lora] and trainer.freeze_router."
        )


class BaseWeights:
    """The base weights on one rank, beside the policy. They lie in main memory, and are sharded as the policy is."""

    def __init__(self, policy: Policy, ranks: Ranks) -> None:
        self._policy = policy
        self._ranks = ranks
        self._weights = dict(sorted(policy.weights()))
        self._base = {name: local(tensor).to("cpu", copy=True) for name, tensor in self._weights.items()}

    def reset(self, snapshot: Path | None) -> str:
        """Set the policy to the base weights, after reading those from `snapshot` if given. Returns their digest."""
        self._policy.prefilled = None
        if snapshot:
            check_same_parameters(self._weights, snapshot)
        for name, tensor in self._weights.items():
            if snapshot:
                self._base[name].copy_(self._own_rows(checked_file.read(snapshot, f"weights/{name}")))
            local(tensor).copy_(self._base[name])
        return codec.digest(map(full_tensor, self._weights.values()))

    def write_change(self, path: Path) -> None:
        """Write the policy's difference from the base weights, compressed."""
        changes = {}
        for name, tensor in self._weights.items():
            shard = local(tensor)
            change = full_tensor(placed_like(shard - self._base[name].to(shard.device), tensor))
            if self._ranks.is_first:
                changes[name] = codec.encode(change)
        if self._ranks.is_first:
            codec.write(path, changes)

    def advance(self, merged: Path, own_push: Path | None) -> None:
        """Add a round's change to the base weights and to the policy.

        If the round holds `own_push`, that is taken off the policy. The policy then differs from the base by its
        change since the push, and by what compression left out of the push.
        """
        self._policy.prefilled = None
        for name, tensor in self._weights.items():
            change = codec.read(merged, name)
            self._add(self._base[name], change, 1.0, tensor.shape)
            self._add(local(tensor), change, 1.0, tensor.shape)
            if own_push:
                self._add(local(tensor), codec.read(own_push, name), -1.0, tensor.shape)

    def _add(self, shard: Tensor, change: codec.Encoded, factor: float, whole_shape: torch.Size) -> None:
        if self._ranks.count == 1 and shard.is_contiguous():
            codec.add_(shard, change, factor)
        else:
            decoded = codec.add_(torch.zeros(whole_shape, device=shard.device), change, factor)
            shard += self._own_rows(decoded)

    def _own_rows(self, tensor: Tensor) -> Tensor:
        return tensor[self._ranks.rows(len(tensor))]
