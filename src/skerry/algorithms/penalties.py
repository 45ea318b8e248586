"""What length takes off a training episode's reward."""

from skerry.config import AlgorithmConfig, RolloutConfig
from skerry.records import Episode, Group


def penalise_length(
    group: Group, config: AlgorithmConfig, limits: RolloutConfig, context_limit: int | None = None
) -> None:
    """Make the penalty a part of each reward. `success` stays what it was.

    `context_limit` is the one that sessions have, which may be the model's or the engine's.
    """
    if not (config.length_penalty or config.overlong_tokens):
        return
    rewards = []
    for episode in group.usable:
        penalty = config.length_penalty * episode.action_tokens
        room = _tokens_left(episode, limits, context_limit or limits.max_context_tokens)
        if room < config.overlong_tokens:
            penalty += config.overlong_penalty * (1 - room / config.overlong_tokens)
        episode.parts["length_penalty"] = -penalty
        episode.reward = (episode.reward or 0.0) - penalty
        if not episode.spoiled:
            rewards.append(episode.reward)
    # A short spoiled episode must not come out ahead of a long wrong one.
    for episode in group.usable:
        if episode.spoiled:
            episode.reward = min([episode.reward or 0.0, *rewards])


def _tokens_left(episode: Episode, limits: RolloutConfig, context_limit: int | None) -> int:
    """How far the episode stayed from the nearest limit on its tokens."""
    rooms = [limits.max_new_tokens - len(turn.ids) for turn in episode.turns]
    if context_limit:
        rooms += [context_limit - len(turn.context) - len(turn.ids) for turn in episode.turns]
    if limits.max_episode_tokens:
        rooms.append(limits.max_episode_tokens - episode.action_tokens)
    return min(rooms)
