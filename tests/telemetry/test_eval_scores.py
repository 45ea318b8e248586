"""How an evaluation counts episodes that have no score of their own."""

import pytest
from logged_runs import START_FIELDS

import skerry
from skerry.records import Episode, Group, Task
from skerry.storage import episode_store, event_log
from skerry.storage.events import Evaluated, LossMeasured, RunStarted
from skerry.telemetry.dashboard.queries import Queries


def evaluation(step, rewards, **fields):
    """A reward of None is a failure, and an episode stands for itself."""
    episodes = [
        r if isinstance(r, Episode) else Episode(reward=r, drop_reason="reward_error" if r is None else None)
        for r in rewards
    ]
    groups = [episode_store.summarize(Group("", Task(0, {}, ""), 0, step, [e])) for e in episodes]
    return Evaluated(version=step, set="test", groups=groups, **fields)


def write(folder, *evaluations):
    with event_log.EventLog(folder) as events:
        events.write(RunStarted(**START_FIELDS))
        for event in evaluations:
            events.write(event)
    return skerry.metrics(folder)


@pytest.mark.parametrize(
    ("rewards", "scores"),
    [
        ([[-5.0, -4.0, -3.0, -2.0], [None] * 7 + [-3.0]], [-3.5, -4.75]),
        ([[None, -1.0], [-5.0, -1.0]], [-3.0, -3.0]),
        ([[3.0, 5.0], [None, 4.0]], [4.0, 2.0]),
    ],
    ids=["seen before", "seen later", "all above 0"],
)
def test_a_failure_counts_as_the_lowest_score_of_the_run_or_as_0(tmp_path, rewards, scores):
    rows = write(tmp_path, *(evaluation(step, values) for step, values in enumerate(rewards)))
    assert [row["eval/test"] for row in rows] == scores
    assert [score for _, score in Queries([tmp_path]).answer("runs")[0]["curves"]["eval/test"]] == scores


def test_a_spoiled_episode_counts_as_the_lowest_score_and_is_no_error(tmp_path):
    _, row = write(tmp_path, evaluation(0, [-5.0]), evaluation(1, [Episode(reward=0.0, spoiled=True), -1.0]))
    assert (row["eval/test"], row["eval/test-error_ratio"]) == (-3.0, 0.0)


def test_a_score_is_that_of_the_latest_evaluation_under_the_same_digest():
    from skerry.telemetry.eval_scores import EvalScores

    scores = EvalScores()
    scores.feed(evaluation(1, [1.0], scoring="old"))
    assert [scores.score(1, "test", "old"), scores.score(1, "test", "new")] == [1.0, None]
    scores.feed(evaluation(1, [0.5], scoring="new"))
    assert [scores.score(1, "test", "old"), scores.score(1, "test", "new")] == [None, 0.5]
    scores.feed(LossMeasured(version=2, set="test", loss=3.0, rows=1, errors=0))
    assert [scores.score(2, "test", None), scores.score(3, "test", None)] == [-3.0, None]
