"""The metrics of episodes: their rewards and lengths, in a training step and in an evaluation."""

import math
import operator
import statistics
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import TypeGuard

from skerry.storage.reports import GroupSummary
from skerry.telemetry.eval_scores import Tally
from skerry.telemetry.metric_rows import DraftRow, Row, mean, ratio, without_unknown
from skerry.telemetry.pass_at_k import pass_at_k


class UsableEpisodes:
    """The episodes of some groups, less those that were dropped singly."""

    def __init__(self, groups: Sequence[GroupSummary]) -> None:
        self.groups = groups
        reasons = _concatenated([group.drop_reason for group in groups])
        self.drop_reasons = list(filter(None, reasons))  # of the episodes that are left out
        self._is_usable = [not reason for reason in reasons] if self.drop_reasons else None

    def select[T](self, values_by_group: Iterable[Sequence[T]]) -> list[T]:
        """The usable episodes' values, from a list for each group that has a value for each of its episodes."""
        values = _concatenated(values_by_group)
        if self._is_usable is None:
            return values
        return list(compress(values, self._is_usable))

    def token_counts(self) -> list[int]:
        """How many tokens each episode sampled."""
        return self.select([group.tokens for group in self.groups])


def reward_metrics(episodes: UsableEpisodes, threshold: float) -> DraftRow:
    """The mean rewards and the pass rates. An episode is correct if its success is at least `threshold`."""
    groups = episodes.groups
    if not groups:
        return {}

    rewards = episodes.select([group.reward for group in groups])
    if not are_all_known(rewards):  # supervised training and distillation need no rewards
        scored = [group for group in groups if _has_rewards(group)]
        return reward_metrics(UsableEpisodes(scored), threshold)

    sample_counts = episodes.select([group.samples for group in groups])
    reward_over_samples = math.fsum(map(operator.mul, rewards, sample_counts, strict=True))
    row: DraftRow = {
        "rollout/episode_raw_reward": mean(rewards),
        "rollout/raw_reward": ratio(reward_over_samples, sum(sample_counts)),
    }

    part_names = dict.fromkeys([name for group in groups for name in group.parts])
    for name in part_names:
        values = episodes.select([group.parts.get(name) or [None] * len(group.reward) for group in groups])
        row[f"rollout/reward/{name}"] = mean(_known(values))

    row["rollout/zero_std_ratio"] = mean([len(set(group.reward) - {None}) == 1 for group in groups])

    successes = [_known(group.success) for group in groups]
    for k, rate in pass_at_k(successes, threshold).items():
        row[f"passrate/pass@{k}"] = rate
    return row


def length_metrics(episodes: UsableEpisodes, threshold: float) -> DraftRow:
    """How many episodes there are and how long they are, with the same of the correct ones."""
    lengths = episodes.token_counts()
    if not lengths:
        return {}

    sample_counts = episodes.select([group.samples for group in episodes.groups])
    turn_counts = episodes.select([group.turns for group in episodes.groups])
    is_truncated = episodes.select([group.truncated for group in episodes.groups])
    sorted_lengths = sorted(lengths)
    return {
        "rollout/num_episodes": len(lengths),
        "rollout/num_training_samples": sum(sample_counts),
        "rollout/response_len/mean": sum(lengths) / len(lengths),
        "rollout/response_len/median": statistics.median(sorted_lengths),
        "rollout/response_len/max": sorted_lengths[-1],
        "rollout/response_len/min": sorted_lengths[0],
        "rollout/truncated_ratio": sum(is_truncated) / len(lengths),
        "rollout/turns": sum(turn_counts) / len(lengths),
        **_correct_episode_metrics(episodes, lengths, threshold),
    }


def eval_metrics(name: str, groups: Sequence[GroupSummary], threshold: float, lowest: float = 0.0) -> Row:
    """The metrics of one evaluation of the set `name`.

    An episode that failed is shown as an error. It and a spoiled one count as the lowest score of this evaluation, or
    as `lowest` if that is lower.
    """
    prefix = f"eval/{name}"
    tally = Tally.of(groups)
    row: DraftRow = {prefix: tally.mean(min(lowest, tally.lowest))}

    successes = [[-math.inf if success is None else success for success in group.success] for group in groups]
    for k, rate in pass_at_k(successes, threshold).items():
        row[f"{prefix}-pass@{k}"] = rate

    rewards = _concatenated([group.reward for group in groups])
    row[f"{prefix}-error_ratio"] = rewards.count(None) / len(rewards)

    episodes = UsableEpisodes(groups)
    row[f"{prefix}-truncated_ratio"] = mean(episodes.select([group.truncated for group in groups]))
    row[f"{prefix}-response_len"] = mean(episodes.token_counts())
    return without_unknown(row)


def are_all_known(values: Sequence[float | None]) -> TypeGuard[Sequence[float]]:
    """Whether no value is None."""
    return None not in values


def _correct_episode_metrics(episodes: UsableEpisodes, lengths: list[int], threshold: float) -> DraftRow:
    """The metrics of the episodes whose success reaches `threshold`. There are none if no episode was judged."""
    successes = episodes.select([group.success for group in episodes.groups])
    if all(success is None for success in successes):
        return {}

    is_correct = [success is not None and success >= threshold for success in successes]
    logprobs = episodes.select([group.logprob for group in episodes.groups])
    correct_lengths = list(compress(lengths, is_correct))
    correct_logprobs = list(compress(logprobs, is_correct))
    row: DraftRow = {
        "rollout/correct/count": len(correct_lengths),
        "rollout/correct/response_len": ratio(sum(correct_lengths), len(correct_lengths)),
    }

    if are_all_known(correct_logprobs) and 0 not in correct_lengths:
        logprobs_per_token = map(operator.truediv, correct_logprobs, correct_lengths, strict=True)
        row["rollout/correct/neg_log_prob"] = ratio(-math.fsum(logprobs_per_token), len(correct_lengths))
    return row


def _has_rewards(group: GroupSummary) -> bool:
    """Whether each usable episode of the group has a reward."""
    return are_all_known(UsableEpisodes([group]).select([group.reward]))


def _known(values: Sequence[float | None]) -> Sequence[float]:
    if are_all_known(values):  # the usual case, which needs no copy
        return values
    return [value for value in values if value is not None]


def _concatenated[T](lists: Iterable[Sequence[T]]) -> list[T]:
    joined: list[T] = []
    for values in lists:
        joined += values
    return joined
