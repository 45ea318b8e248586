"""What length takes off a training episode's reward."""

from skerry.config import RolloutConfig
from skerry.config_algorithm import AlgorithmConfig
from skerry.records import Group


def penalise_length(group: Group, config: AlgorithmConfig, limits: RolloutConfig) -> None:
    """The penalty becomes a part of the reward. `success` stays what it was."""
    if not (config.length_penalty or config.overlong_tokens):
        return
    for episode in group.usable:
        penalty = config.length_penalty * episode.action_tokens
        room = limits.max_new_tokens - max(len(turn.ids) for turn in episode.turns)
        if limits.max_episode_tokens:
            room = min(room, limits.max_episode_tokens - episode.action_tokens)
        if room < config.overlong_tokens:
            penalty += config.overlong_penalty * (1 - room / config.overlong_tokens)
        episode.parts["length_penalty"] = -penalty
        episode.reward = (episode.reward or 0.0) - penalty
