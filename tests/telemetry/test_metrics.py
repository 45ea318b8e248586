"""Metrics and reports, from event logs that are written here."""

import pytest
from logged_runs import EMPTY_REPORT, write_one_step
from reference import build_batch

import skerry
from skerry.records import Episode, Turn
from skerry.storage import episode_store
from skerry.storage.event_reader import LOG_FILE
from skerry.storage.reports import StepReport
from skerry.telemetry.pass_at_k import pass_at_k


def episode(reward, *lengths, logprob=-0.5, finish="stop"):
    """Each turn has a context of its own, and so is a sample."""
    turns = [Turn([index], [9] * n, [logprob] * n, [0] * n, finish) for index, n in enumerate(lengths)]
    return Episode(turns, reward=reward, success=reward, parts={"judge": reward})


def one_step(folder, *groups, report=EMPTY_REPORT):
    write_one_step(folder, *groups, report=report)
    return skerry.metrics(folder)[0]


def test_an_episode_counts_once_however_many_samples_it_has(tmp_path):
    row = one_step(tmp_path, [episode(1.0, 1), episode(0.0, *[1] * 9)])
    assert (row["rollout/episode_raw_reward"], row["rollout/raw_reward"]) == (0.5, 0.1)
    assert (row["rollout/num_episodes"], row["rollout/num_training_samples"]) == (2, 10)
    batch = build_batch(list(episode_store.read(tmp_path, "train", [0])), estimator="dr_grpo")
    assert batch.signal.tolist() == [0.5] + [-0.5] * 9


def test_every_metric_has_its_defined_value(tmp_path):
    mixed = [
        episode(1.0, 2, logprob=-1.0),
        episode(1.0, 4, logprob=-2.0),
        episode(0.0, 3, 3),
        episode(0.0, 8, finish="length"),
    ]
    flat = [episode(0.5, 1) for _ in range(4)]
    sums = {"tokens": 20, "entropy": 30, "kl": 2, "pg_clipfrac": 5, "tis_clipfrac": 1}
    report = StepReport(
        lr=0.1,
        losses=[1, 2],
        grad_norms=[3, 5],
        skipped_updates=0,
        token_sums=sums,
        packed_tokens=30,
        unpacked_tokens=40,
    )
    row = one_step(tmp_path, mixed, flat, report=report)
    assert row.pop("perf/rollout_time") >= 0
    assert row == pytest.approx(
        {
            "step": 1,
            "rollout/episode_raw_reward": 0.5,
            "rollout/raw_reward": 4 / 9,
            "rollout/reward/judge": 0.5,
            "rollout/zero_std_ratio": 0.5,
            "passrate/pass@1": 0.25,
            "passrate/pass@2": 5 / 12,
            "passrate/pass@4": 0.5,
            "rollout/num_episodes": 8,
            "rollout/num_training_samples": 9,
            "rollout/response_len/mean": 3,
            "rollout/response_len/median": 1.5,
            "rollout/response_len/max": 8,
            "rollout/response_len/min": 1,
            "rollout/truncated_ratio": 1 / 8,
            "rollout/turns": 9 / 8,
            "rollout/correct/count": 2,
            "rollout/correct/response_len": 3,
            "rollout/correct/neg_log_prob": 1.5,
            "rollout/staleness/mean": 0,
            "rollout/staleness/max": 0,
            "train/loss": 1.5,
            "train/grad_norm": 4,
            "train/lr": 0.1,
            "train/entropy": 1.5,
            "train/kl": 0.1,
            "train/pg_clipfrac": 0.25,
            "train/tis_clipfrac": 0.05,
            "train/computed_tokens": 20,
            "train/skipped_updates": 0,
            "perf/step_time": 4,
            "perf/train_time": 2.5,
            "perf/wait_time_ratio": 0.25,
            "perf/tokens_per_sec": 6,
            "perf/shared_token_ratio": 0.25,
        }
    )


def test_what_is_unknown_is_absent(tmp_path):
    row = one_step(tmp_path, [episode(0.0, 1), episode(0.0, 2)])
    assert row["rollout/correct/count"] == 0
    assert not row.keys() & {"rollout/correct/response_len", "train/loss", "train/entropy", "perf/shared_token_ratio"}


def test_pass_at_k_counts_each_group_that_has_k_episodes():
    assert pass_at_k([[1, 0, 0], [0, 0]], 1) == pytest.approx({1: 1 / 6, 2: 1 / 3, 3: 1})


@pytest.mark.parametrize(
    ("kind", "problem"),
    [("group_started", "started twice"), ("step_trained", "trained 2 times")],
)
def test_the_audit_finds_groups_that_do_not_add_up(tmp_path, kind, problem):
    one_step(tmp_path, [episode(1.0, 1), episode(0.0, 1)])
    path = tmp_path / LOG_FILE
    path.write_text(path.read_text() + next(line for line in path.read_text().splitlines(True) if kind in line))
    report = skerry.audit(tmp_path)
    assert not report["balanced"]
    assert problem in " ".join(report["problems"])


def test_stored_groups_come_back_whole(tmp_path):
    first, second = Turn([1, 2], [3], [-0.1], [0], "stop"), Turn([1, 2, 3, 4], [5], [-0.2], [1], "length")
    rewritten = Turn([1, 7], [8], [-0.3], [1], "stop")
    episodes = [Episode([first, second, rewritten], reward=1.0), Episode(drop_reason="timeout"), episode(0.0, 2)]
    one_step(tmp_path, episodes)
    assert next(episode_store.read(tmp_path, "train", [0])).episodes == episodes
