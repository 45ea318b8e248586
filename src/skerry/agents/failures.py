"""Episodes that the model left with no score. They are trained as failures, or it would learn to fail that way."""

from collections.abc import Sequence

from skerry.config import AgentConfig
from skerry.records import Episode


def mark_timeout(episode: Episode, config: AgentConfig, cause: str) -> None:
    """Note that an episode or its reward ran out of time. Before the first turn, that cannot be the model's doing."""
    episode.error = cause
    if config.on_timeout == "drop" or not episode.turns:
        episode.drop_reason = "timeout"
    else:
        episode.failure = "timeout"


def score_failures(group: Sequence[Episode], config: AgentConfig) -> None:
    """Give each failure its reward and its success, once the rest of its group is scored."""
    lowest_reward = min([0.0, *(episode.reward for episode in group if episode.reward is not None)])
    lowest_success = min([0.0, *(episode.success for episode in group if episode.success is not None)])
    for episode in group:
        if episode.drop_reason:
            continue
        if episode.failure:
            chosen = config.on_timeout if episode.failure == "timeout" else config.on_limit
            episode.spoiled = chosen == "lowest"
            episode.reward = lowest_reward if episode.spoiled else float(chosen)
            episode.success = _failing(lowest_success if config.success else episode.reward, config)
        elif episode.success is None and episode.truncated:  # another part scored it, but not the one that judges
            episode.success = _failing(lowest_success, config)


def _failing(success: float, config: AgentConfig) -> float:
    """`success`, or a number below the threshold if it would count as correct."""
    return success if success < config.success_threshold else config.success_threshold - 1
