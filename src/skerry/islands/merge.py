"""The global weights, and how a round's pushes change them. One tensor of one push is in memory at a time."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from skerry.config import IslandsConfig
from skerry.errors import RunError
from skerry.islands import checked_file, codec
from skerry.islands.base_weights import check_same_parameters
from skerry.storage.atomic import SameFolder, atomic_file, if_disk_fails, remove

SNAPSHOT_EVERY = 8  # rounds, whose changes together are about as large as a snapshot


class Globals:
    """They are by definition the sum of the published changes. What compression left out waits for the next round.

    On disk are a snapshot, each later round's change, and the pushes that went into those.
    """

    def __init__(self, weights: Mapping[str, Tensor], config: IslandsConfig, folder: Path) -> None:
        self._weights, self._config = dict(sorted(weights.items())), config
        self.folder = SameFolder(folder)
        self._state = {"residual": self._zeros()} | ({"momentum": self._zeros()} if config.merge == "nesterov" else {})
        self.sizes = {name: tensor.numel() for name, tensor in self._weights.items()}
        self.start_digest = self.digest()
        self.snapshot_round = 0
        for name in ("pushes", "rounds"):
            with if_disk_fails(folder / name):
                (folder / name).mkdir(exist_ok=True)

    def push_path(self, push: str) -> Path:
        return self._subfolder("pushes") / f"{push}.safetensors"

    def path(self, kind: str, round: int) -> Path:
        """`kind` is "change", "snapshot" or "state"."""
        return self._subfolder("rounds") / f"{kind}-{round:06d}.safetensors"

    def digest(self) -> str:
        return codec.digest(self._weights.values())

    def restore(self, rounds: list[Mapping[str, float]]) -> list[str]:
        """To the end of the rounds on the tape, given the pushes' shares in each. Returns notices of damaged files.

        The weights come back exactly, or this raises: islands hold them. The outer optimizer's state may be lost.
        """
        for leftover in list(self._subfolder("rounds").glob("*.partial")):
            remove(leftover)
        stored = [round for round in range(len(rounds) + 1) if self.path("snapshot", round).exists()]
        if not stored:
            self.snapshot(0)
        self.snapshot_round = max(stored, default=0)
        damaged = self._restore_weights(stored)
        lost = self._restore_state()  # what the state depended on
        for round, shares in enumerate(rounds[self.snapshot_round :], self.snapshot_round + 1):
            unusable = self.damaged_pushes(push for push, share in shares.items() if share)
            lost += map(self.push_path, unusable)
            is_published = checked_file.is_sound(self.path("change", round))
            if not is_published:
                if lost:
                    raise _beyond_repair(self.path("change", round))
                damaged.append(self.path("change", round))
            self.merge(round, {**shares, **dict.fromkeys(unusable, 0.0)}, is_published)
        if lost:  # or the next round would take back what the state can no longer account for
            for tensor in self._state["residual"].values():
                tensor.zero_()
        if damaged or lost:
            self.snapshot(len(rounds))
            self.snapshot_round = len(rounds)
        return [f"{path.name} is damaged. The weights were rebuilt exactly from other files." for path in damaged] + [
            f"{path.name} is damaged. The weights are whole, but the outer optimizer has lost its part of the state."
            for path in lost
        ]

    def damaged_pushes(self, pushes: Iterable[str]) -> list[str]:
        return [push for push in pushes if not checked_file.is_sound(self.push_path(push))]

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
                checked_file.save(_flat(groups), path)

    def prune(self, keep_pushes: set[str], oldest_round: int) -> None:
        """Islands that are a little behind still need older changes, and one that is joining the snapshot before."""
        for path in self._subfolder("pushes").glob("*.safetensors"):
            if path.stem not in keep_pushes:
                path.unlink()
        for path in self._subfolder("rounds").glob("*.safetensors"):
            kind, _, round = path.stem.partition("-")
            if int(round) < (self.snapshot_round if kind == "state" else oldest_round):
                path.unlink()

    def _subfolder(self, name: str) -> Path:
        """Every path comes from here, so that a syncer whose folder was replaced writes nothing into the new one."""
        self.folder.check()
        return self.folder.path / name

    def _restore_weights(self, snapshots: list[int]) -> list[Path]:
        """To those of `snapshot_round`, from the newest sound snapshot or the model. Returns the damaged snapshots."""
        damaged, start = [], 0
        for round in reversed(snapshots):
            path = self.path("snapshot", round)
            if checked_file.is_sound(path):
                check_same_parameters(self._weights, path)
                _fill(_flat({"weights": self._weights}), path)
                start = round
                break
            damaged.append(path)
        for round in range(start + 1, self.snapshot_round + 1):
            if not checked_file.is_sound(self.path("change", round)):
                raise _beyond_repair(damaged[0])
            for name, weights in self._weights.items():
                codec.add_(weights, codec.read(self.path("change", round), name))
        return damaged

    def _restore_state(self) -> list[Path]:
        """To that of `snapshot_round`. Returns its file if that is damaged."""
        if not self.snapshot_round:
            return []
        path = self.path("state", self.snapshot_round)
        if not checked_file.is_sound(path):
            return [path]
        _fill(_flat(self._state), path)
        return []

    def _add_update(self, target: Tensor, name: str, shares: Mapping[str, float]) -> None:
        config = self._config
        changes = ((codec.read(self.push_path(push), name), share) for push, share in shares.items() if share)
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


def _fill(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Those that the file has. It has no momentum if `islands.merge` was another then."""
    for key in tensors.keys() & checked_file.shapes(path).keys():
        tensors[key].copy_(checked_file.read(path, key))


def _beyond_repair(path: Path) -> RunError:
    return RunError(
        f"{path} is damaged, and so is what could rebuild it. "
        "Restore it from a copy, or start a new pool from an island's checkpoint."
    )


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()
