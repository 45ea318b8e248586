"""The global weights, and how a round's pushes change them. One tensor of one push is in memory at a time."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from skerry.config_islands import IslandsConfig
from skerry.training import codec
from skerry.training.atomic import atomic_file

SNAPSHOT_EVERY = 8  # rounds, whose changes together are about as large as a snapshot


class Globals:
    """They are by definition the sum of the published changes. What compression left out waits for the next round.

    On disk are a snapshot, each later round's change, and the pushes that went into those.
    """

    def __init__(self, weights: Mapping[str, Tensor], config: IslandsConfig, folder: Path) -> None:
        self._weights, self._config, self._folder = dict(sorted(weights.items())), config, folder
        self._state = {"residual": self._zeros()} | ({"momentum": self._zeros()} if config.merge == "nesterov" else {})
        self.sizes = {name: tensor.numel() for name, tensor in self._weights.items()}
        self.start_digest = self.digest()
        self.snapshot_round = 0
        for name in ("pushes", "rounds"):
            (folder / name).mkdir(exist_ok=True)

    def push_path(self, push: str) -> Path:
        return self._folder / "pushes" / f"{push}.safetensors"

    def path(self, kind: str, round: int) -> Path:
        """`kind` is "change", "snapshot" or "state"."""
        return self._folder / "rounds" / f"{kind}-{round:06d}.safetensors"

    def digest(self) -> str:
        return codec.digest(self._weights.values())

    def restore(self, rounds: list[Mapping[str, float]]) -> None:
        """To the end of the rounds on the tape, given the pushes' shares in each."""
        stored = [round for round in range(len(rounds) + 1) if self.path("snapshot", round).exists()]
        if not stored:
            self.snapshot(0)
        self.snapshot_round = max(stored, default=0)
        for kind, groups in self._stored(self.snapshot_round).items():
            with safe_open(self.path(kind, self.snapshot_round), "pt") as file:
                tensors = _flat(groups)
                for key in tensors.keys() & {*file.keys()}:
                    tensors[key].copy_(file.get_tensor(key))
        for round, shares in enumerate(rounds[self.snapshot_round :], self.snapshot_round + 1):
            self.merge(round, shares, is_published=True)

    def merge(self, round: int, shares: Mapping[str, float], is_published: bool = False) -> int:
        """Returns the size of the round's change, which is then on disk."""
        changes = {}
        for name, weights in self._weights.items():
            owed = self._state["residual"][name]
            self._add_update(owed, name, shares)
            changes[name] = codec.read(self.path("change", round), name) if is_published else codec.encode(owed)
            codec.add_(weights, changes[name])
            codec.add_(owed, changes[name], -1.0)
        if not is_published:
            with atomic_file(self.path("change", round)) as path:
                codec.write(path, changes)
        return self.path("change", round).stat().st_size

    def snapshot(self, round: int) -> None:
        for kind, groups in self._stored(round).items():
            with atomic_file(self.path(kind, round)) as path:
                save_file(_flat(groups), path)

    def prune(self, keep_pushes: set[str], oldest_round: int) -> None:
        """Islands that are a little behind still need older changes, and one that is joining the snapshot before."""
        for path in (self._folder / "pushes").glob("*.safetensors"):
            if path.stem not in keep_pushes:
                path.unlink()
        for path in (self._folder / "rounds").glob("*.safetensors"):
            kind, _, round = path.stem.partition("-")
            if int(round) < (self.snapshot_round if kind == "state" else oldest_round):
                path.unlink()

    def _add_update(self, target: Tensor, name: str, shares: Mapping[str, float]) -> None:
        config = self._config
        changes = ((codec.read(self.push_path(push), name), share) for push, share in shares.items())
        if config.merge == "average":
            for change, share in changes:
                codec.add_(target, change, config.outer_lr * share)
            return
        update, radius = torch.zeros_like(target), 0.0
        for change, share in changes:
            if config.merge == "nesterov":
                codec.add_(update, change, share)
            elif norm := _norm(decoded := codec.add_(torch.zeros_like(target), change)):
                update.add_(decoded, alpha=share / norm)
                radius += share * norm
        if config.merge == "nesterov":
            update.add_(self._state["momentum"][name].mul_(config.momentum).add_(update), alpha=config.momentum)
        elif norm := _norm(update):
            update *= radius / norm
        target.add_(update, alpha=config.outer_lr)

    def _stored(self, round: int) -> dict[str, dict[str, dict[str, Tensor]]]:
        """The state comes first, since a snapshot that exists is taken to have one. At the start it is all zeros."""
        return ({"state": self._state} if round else {}) | {"snapshot": {"weights": self._weights}}

    def _zeros(self) -> dict[str, Tensor]:
        return {name: torch.zeros_like(tensor) for name, tensor in self._weights.items()}


def _flat(groups: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{group}/{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()}


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()
