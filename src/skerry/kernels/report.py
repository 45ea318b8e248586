"""The choice of kernels as plain text, which can pass between processes and needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class KernelReport:
    """What one model runs on."""

    lines: tuple[str, ...]  # for the run's log, one for each part, such as "training attention: compiled CPU loops"
    fallback: str | None = None  # a notice for the user, if the first choice failed the start-up check
