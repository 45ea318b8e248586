"""The diagnosis of a run: why it may not be learning, in plain words and with the setting to change."""

import statistics
from collections import deque

from skerry.telemetry.metric_rows import Row

WINDOW_STEPS = 5  # how many of the latest steps are judged
FEWEST_STEPS = 3  # before that many, nothing is said
REWARD_FAILURES = ("reward_error", "unscored")  # drop reasons

Finding = tuple[str, str]  # a name that stays the same while the trouble lasts, and the advice for the user


class Diagnosis:
    """Finds common troubles in the metrics of a run's latest steps."""

    def __init__(self) -> None:
        self._rows: deque[Row] = deque(maxlen=WINDOW_STEPS)
        self._first_entropy = 0.0

    def add(self, row: Row) -> None:
        """Take the metrics of the next training step."""
        self._rows.append(row)
        if not self._first_entropy:
            self._first_entropy = row.get("train/entropy", 0.0)

    def findings(self) -> dict[str, str]:
        """The advice for each present trouble, by the trouble's name."""
        if len(self._rows) < FEWEST_STEPS:
            return {}

        findings = [
            self._equal_rewards(),
            self._truncation(),
            self._failing_reward(),
            self._logprob_gap(),
            self._entropy_collapse(),
            self._idle_trainer(),
        ]
        return dict(finding for finding in findings if finding is not None)

    def _equal_rewards(self) -> Finding | None:
        """Equal rewards within a group give no advantage, unless a teacher or a critic supplies the signal."""
        has_other_signal = self._mean("train/teacher_kl") or self._mean("train/critic/computed_tokens")
        has_groups_to_compare = any("passrate/pass@2" in row for row in self._rows)
        if has_groups_to_compare and not has_other_signal and self._mean("rollout/zero_std_ratio") >= 0.9:
            trouble = "In nearly every group all episodes get the same reward, so nothing is learnt."
            if self._mean("passrate/pass@1") > 0.9:
                return "too_easy", f"{trouble} The model solves them all already, so give data.train harder tasks."
            advice = "Give easier tasks or partial credit in agent.reward, or raise rollout.group_size."
            return "too_hard", f"{trouble} {advice}"
        return None

    def _truncation(self) -> Finding | None:
        share = self._mean("rollout/truncated_ratio")
        if share > 0.5:
            return "truncated", (
                f"{share:.0%} of episodes are cut off by a limit, so they are scored before they have finished. "
                "Raise rollout.max_new_tokens, or for agents agent.max_turns or rollout.max_context_tokens."
            )
        return None

    def _failing_reward(self) -> Finding | None:
        failed = sum(self._total(f"rollout/dropped/{reason}") for reason in REWARD_FAILURES)
        trained = self._total("rollout/num_episodes")
        share = failed / (failed + trained) if failed else 0.0
        if share > 0.1:
            return "rewards_fail", (
                f"The reward failed or gave None for {share:.0%} of episodes, which are not trained. "
                "Fix agent.reward: `skerry episodes` shows each error, and --debug lets a breakpoint work."
            )
        return None

    def _logprob_gap(self) -> Finding | None:
        """Without stale episodes, only rounding can make the sampler and the trainer disagree."""
        gap = self._mean("train/train_rollout_logprob_abs_diff")
        if gap > 0.1:
            trouble = f"The sampler's and the trainer's log-probs differ by {gap:.2f} a token, so the gradient is off."
            if self._mean("rollout/staleness/mean"):
                return "staleness", f"{trouble} Lower rollout.max_staleness or optimizer.lr."
            return "rounding", f'{trouble} Try precision = "fp32".'
        return None

    def _entropy_collapse(self) -> Finding | None:
        entropy = self._mean("train/entropy")
        if 0 < entropy < min(0.05, self._first_entropy / 10):
            return "entropy", (
                f"Entropy has collapsed from {self._first_entropy:.2f} to {entropy:.3f}: the model has stopped trying "
                "anything new. If its reward is still low, lower optimizer.lr or set algorithm.entropy_coef."
            )
        return None

    def _idle_trainer(self) -> Finding | None:
        share = self._mean("perf/wait_time_ratio")
        if share > 0.85 and self._mean("perf/step_time") > 1:
            return "waiting", (
                f"The trainer waits for rollouts {share:.0%} of the time. If agents wait for tools or rewards, raise "
                "rollout.max_staleness. If sampling is what is slow, give it more hardware: see engine.backend."
            )
        return None

    def _mean(self, metric: str) -> float:
        """The metric's mean over the latest steps that have it, or 0 if none has."""
        values = [row[metric] for row in self._rows if metric in row]
        return statistics.fmean(values) if values else 0.0

    def _total(self, metric: str) -> float:
        return sum(row.get(metric, 0) for row in self._rows)
