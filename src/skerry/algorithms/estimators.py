"""Advantages from rewards, in fp64."""

import itertools
import statistics
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from skerry.records import Episode

Floats = NDArray[np.float64]


def centred(rewards: Sequence[float]) -> list[float]:
    # `statistics` works in exact fractions, so equal rewards give exactly 0.
    mean = statistics.mean(rewards)
    return [reward - mean for reward in rewards]


def grpo(rewards: Sequence[float]) -> list[float]:
    deviation = statistics.stdev(rewards)
    return [gap / (deviation + 1e-6) for gap in centred(rewards)]


def rloo(rewards: Sequence[float]) -> list[float]:
    return [gap * len(rewards) / (len(rewards) - 1) for gap in centred(rewards)]


def token_rewards(episodes: Sequence[Episode]) -> list[Floats]:
    """An environment's rewards lie on the last token of their turns, and the rest on the episode's last token."""
    spread = []
    for episode in episodes:
        rewards = np.zeros(episode.action_tokens)
        ends = itertools.accumulate(len(turn.ids) for turn in episode.turns)
        for end, reward in zip(ends, episode.turn_rewards, strict=False):
            rewards[max(0, end - 1)] += reward
        rewards[-1] += (episode.reward or 0.0) - rewards.sum()
        spread.append(rewards)
    return spread


def unrewarded(episodes: Sequence[Episode]) -> list[float]:
    return [0.0] * len(episodes)


def imitation(episodes: Sequence[Episode]) -> list[float]:
    """Supervised training: every episode is one to follow."""
    return [1.0] * len(episodes)


def gae(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """For one episode's sampled tokens. With values of 0 and a `lam` of 1, this is the discounted return."""
    deltas = rewards + gamma * np.append(values[1:], 0.0) - values
    backwards = itertools.accumulate(deltas[::-1].tolist(), lambda later, delta: delta + gamma * lam * later)
    return np.fromiter(backwards, np.float64, len(deltas))[::-1]


def whitened(advantages: Floats) -> Floats:
    if not len(advantages) or advantages.min() == advantages.max():
        return np.zeros_like(advantages)  # exactly, or Adam would blow the mean's rounding up to a full step
    return (advantages - advantages.mean()) / np.sqrt(advantages.var(ddof=1) + 1e-8)


BY_NAME = {
    "grpo": grpo,
    "dr_grpo": centred,
    "rloo": rloo,
    "reinforce_baseline": centred,
    "reinforce": token_rewards,
    "gae": token_rewards,
    "distill": unrewarded,
}
