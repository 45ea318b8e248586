"""The pool's weights, and how a round's pushes change them. One tensor of one push is in memory at a time."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from skerry.config import IslandsConfig
from skerry.errors import RunError
from skerry.islands import checked_file, codec
from skerry.islands.base_weights import check_same_parameters
from skerry.storage.atomic import SameFolder, atomic_file, if_disk_fails, remove
from skerry.storage.events import Event, RoundMerged, Start

SNAPSHOT_EVERY = 8  # rounds, whose changes together are about as large as a snapshot
OUTER_SETTINGS = ("merge", "outer_lr", "momentum")

Shares = Mapping[str, float]  # each push's weight in a round, by its id
Tensors = dict[str, Tensor]  # by parameter


class MergedRound(NamedTuple):
    """What a round was computed from."""

    shares: Shares
    config: IslandsConfig  # with the outer optimizer's settings of that time


def merged_rounds(history: Iterable[Event], config: IslandsConfig) -> list[MergedRound]:
    """The rounds in a syncer's event log. `config` stands in for settings that the log does not have."""
    rounds = []
    config_then = config
    for event in history:
        if isinstance(event, Start) and event.settings:
            stored = {name: event.settings.get(f"islands.{name}") for name in OUTER_SETTINGS}
            config_then = config.model_copy(update={name: value for name, value in stored.items() if value is not None})
        elif isinstance(event, RoundMerged):
            rounds.append(MergedRound(event.shares, config_then))
    return rounds


class GlobalWeights:
    """The pool's weights, with the outer optimizer's state.

    The weights are by definition the sum of the published changes. What compression left out of a change is the
    residual, and waits for the next round. On disk are a snapshot, each later round's change, and those rounds' pushes.
    """

    def __init__(self, weights: Mapping[str, Tensor], config: IslandsConfig, folder: Path) -> None:
        self._weights = dict(sorted(weights.items()))
        self._config = config
        self._state = {"residual": self._zeros()}
        if config.merge == "nesterov":
            self._state["momentum"] = self._zeros()

        self.folder = SameFolder(folder)
        self.sizes = {name: tensor.numel() for name, tensor in self._weights.items()}
        self.start_digest = self.digest()
        self.snapshot_round = 0
        for name in ("pushes", "rounds"):
            with if_disk_fails(folder / name):
                (folder / name).mkdir(exist_ok=True)

    def push_path(self, push: str) -> Path:
        return self._subfolder("pushes") / f"{push}.safetensors"

    def path(self, kind: str, round: int) -> Path:
        """The file of a round's "change", "snapshot" or "state"."""
        return self._subfolder("rounds") / f"{kind}-{round:06d}.safetensors"

    def digest(self) -> str:
        return codec.digest(self._weights.values())

    def damaged_pushes(self, pushes: Iterable[str]) -> list[str]:
        return [push for push in pushes if not checked_file.is_sound(self.push_path(push))]

    def merge(self, round: int, shares: Shares) -> int:
        """Compute a round, and write its change. Returns that file's size."""
        self._apply_round(round, MergedRound(shares, self._config), is_published=False)
        return self.path("change", round).stat().st_size

    def snapshot(self, round: int) -> None:
        """Write the whole weights and state. The state comes first, since a snapshot is taken to have one."""
        if round:  # before the first, it is all zeros
            with atomic_file(self.path("state", round)) as path:
                checked_file.save(_flatten(self._state), path)
        with atomic_file(self.path("snapshot", round)) as path:
            checked_file.save(_flatten({"weights": self._weights}), path)

    def prune(self, keep_pushes: set[str], oldest_round: int) -> None:
        """Delete the files that are no longer needed. Islands that are behind may still ask for `oldest_round`."""
        for path in self._subfolder("pushes").glob("*.safetensors"):
            if path.stem not in keep_pushes:
                path.unlink()
        for path in self._subfolder("rounds").glob("*.safetensors"):
            kind, _, round = path.stem.partition("-")
            if int(round) < (self.snapshot_round if kind == "state" else oldest_round):
                path.unlink()

    def restore(self, rounds: Sequence[MergedRound]) -> list[str]:
        """Go to the end of these rounds, from the files. Returns a notice for each damaged file.

        The weights come back exactly, or this raises: islands hold them. The outer optimizer's state may be lost.
        """
        for leftover in list(self._subfolder("rounds").glob("*.partial")):
            remove(leftover)
        snapshots = [round for round in range(len(rounds) + 1) if self.path("snapshot", round).exists()]
        if not snapshots:
            self.snapshot(0)
        self.snapshot_round = max(snapshots, default=0)
        later_rounds = rounds[self.snapshot_round :]
        if "momentum" not in self._state and any(merged.config.merge == "nesterov" for merged in later_rounds):
            self._state["momentum"] = self._zeros()

        rebuilt = self._restore_weights(snapshots)
        lost = self._restore_state()  # files that the state depended on
        for round, (shares, config) in enumerate(later_rounds, self.snapshot_round + 1):
            unusable = self.damaged_pushes(push for push, share in shares.items() if share)
            lost += map(self.push_path, unusable)
            is_published = checked_file.is_sound(self.path("change", round))
            if not is_published:
                if lost:
                    raise _beyond_repair(self.path("change", round))
                rebuilt.append(self.path("change", round))
            usable_shares = {**shares, **dict.fromkeys(unusable, 0.0)}
            self._apply_round(round, MergedRound(usable_shares, config), is_published)

        if self._config.merge != "nesterov":
            self._state.pop("momentum", None)
        if lost:  # or the next round would take back what the state can no longer account for
            for tensor in self._state["residual"].values():
                tensor.zero_()
        if rebuilt or lost:
            self.snapshot(len(rounds))
            self.snapshot_round = len(rounds)

        notices = [f"{path.name} is damaged. The weights were rebuilt exactly from other files." for path in rebuilt]
        consequence = "The weights are whole, but the outer optimizer has lost its part of the state."
        return notices + [f"{path.name} is damaged. {consequence}" for path in lost]

    def _apply_round(self, round: int, merged: MergedRound, is_published: bool) -> None:
        """Move the weights by a round's change: the one on disk if it `is_published`, or else a new one."""
        changes = {}
        for name, weights in self._weights.items():
            owed = self._state["residual"][name]
            self._add_outer_update(owed, name, merged)
            changes[name] = codec.read(self.path("change", round), name) if is_published else codec.encode(owed)
            codec.add_(weights, changes[name])
            codec.add_(owed, changes[name], -1.0)
        if not is_published:
            with atomic_file(self.path("change", round)) as path:
                codec.write(path, changes)

    def _add_outer_update(self, target: Tensor, name: str, merged: MergedRound) -> None:
        """Add to `target` what the outer optimizer makes of the pushes' changes to one parameter."""
        config = merged.config
        changes = ((codec.read(self.push_path(push), name), share) for push, share in merged.shares.items() if share)
        if config.merge == "average":
            for change, share in changes:
                codec.add_(target, change, config.outer_lr * share)
            return

        update = torch.zeros_like(target)
        if config.merge == "nesterov":
            for change, share in changes:
                codec.add_(update, change, share)
            momentum = self._state["momentum"][name].mul_(config.momentum).add_(update)
            update.add_(momentum, alpha=config.momentum)
        else:  # the mean of the changes' directions, with the mean of their lengths
            mean_length = 0.0
            for change, share in changes:
                decoded = codec.add_(torch.zeros_like(target), change)
                if length := _norm(decoded):
                    update.add_(decoded, alpha=share / length)
                    mean_length += share * length
            if length := _norm(update):
                update *= mean_length / length
        target.add_(update, alpha=config.outer_lr)

    def _restore_weights(self, snapshots: list[int]) -> list[Path]:
        """Go to the weights of `snapshot_round`, from the newest sound snapshot or the model. Returns the damaged."""
        damaged = []
        start = 0
        for round in reversed(snapshots):
            path = self.path("snapshot", round)
            if checked_file.is_sound(path):
                check_same_parameters(self._weights, path)
                _fill(_flatten({"weights": self._weights}), path)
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
        """Go to the state of `snapshot_round`. Returns its file if that is damaged."""
        if not self.snapshot_round:
            return []
        path = self.path("state", self.snapshot_round)
        if not checked_file.is_sound(path):
            return [path]
        _fill(_flatten(self._state), path)
        return []

    def _subfolder(self, name: str) -> Path:
        """Every path comes from here, so that a syncer whose folder was replaced writes nothing into the new one."""
        self.folder.check()
        return self.folder.path / name

    def _zeros(self) -> Tensors:
        return {name: torch.zeros_like(tensor) for name, tensor in self._weights.items()}


def _flatten(groups: Mapping[str, Tensors]) -> Tensors:
    return {f"{group}/{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()}


def _fill(tensors: Tensors, path: Path) -> None:
    """Read the tensors that the file has. It has no momentum if `islands.merge` was another then."""
    for key in tensors.keys() & checked_file.shapes(path).keys():
        tensors[key].copy_(checked_file.read(path, key))


def _beyond_repair(path: Path) -> RunError:
    return RunError(
        f"{path} is damaged, and so is what could rebuild it. "
        "Restore it from a copy, or start a new pool from an island's checkpoint."
    )


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()
