"""A row of metrics, and arithmetic whose result may be unknown. An unknown metric is absent from its row, never 0."""

import math
from collections.abc import Sequence

Row = dict[str, float]  # by the metric's name
DraftRow = dict[str, float | None]  # None is unknown


def without_unknown(draft: DraftRow) -> Row:
    """The metrics that have a value."""
    return {name: value for name, value in draft.items() if value is not None}


def mean(values: Sequence[float]) -> float | None:
    """The mean, or None if there are no values."""
    return math.fsum(values) / len(values) if values else None


def ratio(numerator: float, denominator: float) -> float | None:
    """The quotient, or None if the denominator is 0."""
    return numerator / denominator if denominator else None
