"""An island's copy of the global weights that it last received, and its own weights' change since then."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from skerry.errors import UsageError
from skerry.islands import checked_file, codec
from skerry.models.policy import Policy
from skerry.training.distributed.ranks import Ranks, full_tensor, local, placed_like


def check_same_parameters(weights: Mapping[str, Tensor], snapshot: Path) -> None:
    """Raises unless the pool whose `snapshot` this is trains just these parameters."""
    ours = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    theirs = {key.removeprefix("weights/"): shape for key, shape in checked_file.shapes(snapshot).items()}
    if ours != theirs:
        name = min(ours.items() ^ theirs.items())[0]
        raise UsageError(
            f"The pool trains other parameters: {name:.200} is {theirs.get(name, 'not trained')} there, and "
            f"{ours.get(name, 'not trained')} here. Use the pool's model, vision, [lora] and trainer.freeze_router."
        )


class BaseWeights:
    """It lies in main memory, and is sharded as the weights are."""

    def __init__(self, policy: Policy, ranks: Ranks) -> None:
        self._policy = policy
        self._weights, self._ranks = dict(sorted(policy.weights())), ranks
        self._anchor = {name: local(tensor).to("cpu", copy=True) for name, tensor in self._weights.items()}

    def reset(self, snapshot: Path | None) -> str:
        """Give up the island's own change, after taking `snapshot` as the anchor. Returns the weights' digest."""
        self._policy.prefilled = None
        if snapshot:
            check_same_parameters(self._weights, snapshot)
        for name, tensor in self._weights.items():
            if snapshot:
                self._anchor[name].copy_(self._own(checked_file.read(snapshot, f"weights/{name}")))
            local(tensor).copy_(self._anchor[name])
        return codec.digest(map(full_tensor, self._weights.values()))

    def write_change(self, path: Path) -> None:
        changes = {}
        for name, tensor in self._weights.items():
            change = full_tensor(placed_like(local(tensor) - self._anchor[name].to(local(tensor).device), tensor))
            if not self._ranks.index:
                changes[name] = codec.encode(change)
        if not self._ranks.index:
            codec.write(path, changes)

    def advance(self, merged: Path, own_push: Path | None) -> None:
        """Move to the next global weights. If they hold `own_push`, what was sent is no longer the island's to keep.

        What is left is its change since that push, plus what compression left out of it.
        """
        self._policy.prefilled = None
        for name, tensor in self._weights.items():
            change = codec.read(merged, name)
            self._add(self._anchor[name], change, 1.0, tensor)
            self._add(local(tensor), change, 1.0, tensor)
            if own_push:
                self._add(local(tensor), codec.read(own_push, name), -1.0, tensor)

    def _add(self, part: Tensor, change: codec.Encoded, factor: float, tensor: Tensor) -> None:
        if self._ranks.count == 1 and part.is_contiguous():
            codec.add_(part, change, factor)
        else:
            part += self._own(codec.add_(torch.zeros(tensor.shape, device=part.device), change, factor))

    def _own(self, tensor: Tensor) -> Tensor:
        return tensor[self._ranks.rows(len(tensor))]
