"""Skerry trains language-model agents by reinforcement learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skerry import rewards
    from skerry.agents.own_loop import AgentSession
    from skerry.api import check, evaluate, plan, sft, syncer, train
    from skerry.config import Config
    from skerry.errors import ContextOverflow, RunError, SkerryError, UsageError
    from skerry.records import Feedback
    from skerry.telemetry.reports import audit, episodes, metrics

__version__ = "0.2.0"
__all__ = [
    "AgentSession",
    "Config",
    "ContextOverflow",
    "Feedback",
    "RunError",
    "SkerryError",
    "UsageError",
    "audit",
    "check",
    "episodes",
    "evaluate",
    "metrics",
    "plan",
    "rewards",
    "sft",
    "syncer",
    "train",
]

_HOMES = {
    "agents.own_loop": ("AgentSession",),
    "api": ("check", "evaluate", "plan", "sft", "syncer", "train"),
    "config": ("Config",),
    "errors": ("ContextOverflow", "RunError", "SkerryError", "UsageError"),
    "records": ("Feedback",),
    "telemetry.reports": ("audit", "episodes", "metrics"),
}


def __getattr__(name: str) -> Any:
    # On demand, so that `skerry --help` and worker processes start quickly.
    if name == "rewards":
        return import_module("skerry.rewards")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"skerry.{module}"), name)
    raise AttributeError(f"module 'skerry' has no attribute {name!r}")
