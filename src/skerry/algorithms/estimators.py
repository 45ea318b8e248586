"""Advantage estimators, in fp64.

An estimator takes one group's `rewards` or `episodes`, by name. It returns a result for each episode: one number, or
one for each sampled token. To add one, list it in `BY_NAME` and in config/algorithm.py.
"""

import itertools
import statistics
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from skerry.records import Episode

Floats = NDArray[np.float64]


def centred(rewards: Sequence[float]) -> list[float]:
    """Each reward less the group's mean."""
    mean = statistics.mean(rewards)  # in exact fractions, so equal rewards give exactly 0
    return [reward - mean for reward in rewards]


def grpo(rewards: Sequence[float]) -> list[float]:
    """Each reward less the group's mean, in standard deviations."""
    deviation = statistics.stdev(rewards)
    return [gap / (deviation + 1e-6) for gap in centred(rewards)]


def rloo(rewards: Sequence[float]) -> list[float]:
    """Each reward less the mean of the others."""
    return [gap * len(rewards) / (len(rewards) - 1) for gap in centred(rewards)]


def token_rewards(episodes: Sequence[Episode]) -> list[Floats]:
    """A reward for each token: an environment's on the last token of their turns, and the rest on the very last."""
    results = []
    for episode in episodes:
        rewards = np.zeros(episode.action_tokens)
        turn_ends = itertools.accumulate(len(turn.ids) for turn in episode.turns)
        for end, reward in zip(turn_ends, episode.turn_rewards, strict=False):
            rewards[max(0, end - 1)] += reward
        rewards[-1] += (episode.reward or 0.0) - rewards.sum()
        results.append(rewards)
    return results


def unrewarded(episodes: Sequence[Episode]) -> list[float]:
    """No advantage, for distillation: the teacher's term is added in the loss."""
    return [0.0] * len(episodes)


def imitation(episodes: Sequence[Episode]) -> list[float]:
    """An advantage of 1, for supervised training: every episode is one to follow."""
    return [1.0] * len(episodes)


def gae(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """The generalized advantage of each token of one episode. With values of 0 and a `lam` of 1, it is the return."""
    deltas = rewards + gamma * np.append(values[1:], 0.0) - values
    backwards = itertools.accumulate(deltas[::-1].tolist(), lambda later, delta: delta + gamma * lam * later)
    return np.fromiter(backwards, np.float64, len(deltas))[::-1]


def whitened(advantages: Floats) -> Floats:
    """The advantages with a mean of 0 and a variance of 1."""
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
