"""From a step's groups to the weighted episodes of each update, before anything is split by size."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from skerry.config import AlgorithmConfig
from skerry.records import Episode, Group


@dataclass(frozen=True)
class Weighted:
    """Each of the episode's action tokens enters the loss with this advantage, times this weight."""

    episode: Episode
    advantage: float
    weight: float


Batch = list[list[Weighted]]  # by update


def grpo(rewards: Sequence[float]) -> list[float]:
    # `statistics` works in exact fractions, so equal rewards give exactly 0.
    mean, deviation = statistics.mean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (deviation + 1e-6) for reward in rewards]


def weigh(groups: Sequence[Group], config: AlgorithmConfig) -> Batch:
    """Episodes that cannot move the gradient are left out, but their tokens stay in the denominator."""
    updates = min(config.updates_per_step, len(groups))
    batch = []
    for update in range(updates):
        share = groups[update * len(groups) // updates : (update + 1) * len(groups) // updates]
        weight = 1 / sum(episode.action_tokens for group in share for episode in group.usable)
        weighted = [
            Weighted(episode, advantage, weight)
            for group in share
            for episode, advantage in zip(group.usable, grpo(_rewards(group)), strict=True)
        ]
        batch.append([item for item in weighted if item.advantage or config.kl_loss_coef])
    return batch


def _rewards(group: Group) -> list[float]:
    return [episode.reward for episode in group.usable if episode.reward is not None]
