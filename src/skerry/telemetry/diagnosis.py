"""Why a run may not be learning, in plain words and with the setting to change."""

import statistics
from collections import deque
from collections.abc import Iterator

from skerry.telemetry.metrics import Row

WINDOW, FEWEST = 5, 3  # steps
FAILED = ("reward_error", "unscored")
SAME_REWARDS = "In nearly every group all episodes get the same reward, so nothing is learnt. "
DISAGREEMENT = "The sampler's and the trainer's log-probs differ by {0:.2f} a token, so the gradient is off. "
WORDS = {
    "too_easy": SAME_REWARDS + "The model solves them all already, so give data.train harder tasks.",
    "too_hard": SAME_REWARDS + "Give easier tasks or partial credit in agent.reward, or raise rollout.group_size.",
    "truncated": "{0:.0%} of episodes are cut off by a limit, so they are scored before they have finished. "
    "Raise rollout.max_new_tokens, or for agents agent.max_turns or rollout.max_context_tokens.",
    "rewards_fail": "The reward failed or gave None for {0:.0%} of episodes, which are not trained. Fix agent.reward: "
    "`skerry episodes` shows each error, and --debug lets a breakpoint work.",
    "rounding": DISAGREEMENT + 'Try precision = "fp32".',
    "staleness": DISAGREEMENT + "Lower rollout.max_staleness or optimizer.lr.",
    "entropy": "Entropy has collapsed from {1:.2f} to {0:.3f}: the model has stopped trying anything new. "
    "If its reward is still low, lower optimizer.lr or set algorithm.entropy_coef.",
    "waiting": "The trainer waits for rollouts {0:.0%} of the time. If agents wait for tools or rewards, raise "
    "rollout.max_staleness. If sampling is what is slow, give it more hardware: see engine.backend.",
}


class Diagnosis:
    """Takes each step's metrics, and judges the latest few."""

    def __init__(self) -> None:
        self._rows: deque[Row] = deque(maxlen=WINDOW)
        self._first_entropy = 0.0

    def add(self, row: Row) -> None:
        self._rows.append(row)
        self._first_entropy = self._first_entropy or row.get("train/entropy", 0.0)

    def findings(self) -> dict[str, str]:
        found = self._find() if len(self._rows) >= FEWEST else ()
        return {name: WORDS[name].format(figure, self._first_entropy) for name, figure in found}

    def _find(self) -> Iterator[tuple[str, float]]:
        learns_otherwise = self._mean("train/teacher_kl") or self._mean("train/critic/computed_tokens")
        compares = any("passrate/pass@2" in row for row in self._rows) and not learns_otherwise
        if compares and (share := self._mean("rollout/zero_std_ratio")) >= 0.9:
            yield "too_easy" if self._mean("passrate/pass@1") > 0.9 else "too_hard", share
        if (share := self._mean("rollout/truncated_ratio")) > 0.5:
            yield "truncated", share
        failed = sum(row.get(f"rollout/dropped/{reason}", 0) for row in self._rows for reason in FAILED)
        trained = sum(row.get("rollout/num_episodes", 0) for row in self._rows)
        if failed and (share := failed / (failed + trained)) > 0.1:
            yield "rewards_fail", share
        if (gap := self._mean("train/train_rollout_logprob_abs_diff")) > 0.1:
            yield "staleness" if self._mean("rollout/staleness/mean") else "rounding", gap
        if 0 < (entropy := self._mean("train/entropy")) < min(0.05, self._first_entropy / 10):
            yield "entropy", entropy
        if (share := self._mean("perf/wait_time_ratio")) > 0.85 and self._mean("perf/step_time") > 1:
            yield "waiting", share

    def _mean(self, name: str) -> float:
        return statistics.fmean([row[name] for row in self._rows if name in row] or [0])
