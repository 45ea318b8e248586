"""The [checkpoint] section: when checkpoints are written, and which are kept."""

from pydantic import NonNegativeInt, PositiveInt

from skerry.config.types import Section


class CheckpointConfig(Section):
    """When checkpoints are written, and which are kept."""

    every: NonNegativeInt = 10
    """The number of steps between checkpoints. One is always written when the run ends or is stopped, also with 0."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints are kept."""
    keep_best: bool = True
    """Also write and keep the checkpoint with the best evaluation score."""
