"""What the trainer's three calls take and return."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from skerry.kernels.report import KernelReport
from skerry.models.activations import UNLIMITED, Room
from skerry.models.policy import Packed

TrainedModel = Literal["policy", "critic"]
ModelName = Literal["policy", "critic", "reference", "teacher"]

Scores = NDArray[np.float32]  # [targets]: log-probs, or the critic's values
Columns = Mapping[str, NDArray[Any]]  # each is [targets]. objectives.py says which a loss takes


@dataclass(frozen=True)
class MicroBatch:
    """Packed sequences, and what the loss needs to know of each target token.

    One without columns is a filler. It only keeps its rank in step with the others, and counts for nothing.
    """

    packed: Packed
    columns: Columns | None


@dataclass(frozen=True)
class BackwardResult:
    """What one rank's `forward_backward` found."""

    scores: list[Scores]  # of each micro-batch
    sums: dict[str, float]  # over its tokens: "loss", "tokens", and each diagnostic


@dataclass(frozen=True)
class PackingRules:
    """What a model needs of its micro-batches."""

    device: str  # "cpu" or "cuda"
    shares_prefixes: bool  # if not, a micro-batch is one sequence
    can_reuse_prefix: bool  # whether micro-batches may have a `SharedPrefix`
    has_adapter: bool
    rope_switch: int | None
    ranks: int
    room: Room = UNLIMITED


@dataclass(frozen=True)
class TrainerInfo:
    """What the trainer says of itself once its models are loaded."""

    packing: dict[ModelName, PackingRules]  # for each model that it has
    kernels: dict[ModelName, KernelReport]
