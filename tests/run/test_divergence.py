"""Runs whose gradients are not finite."""

import pytest
from logged_runs import EMPTY_REPORT, STEP_SECONDS
from msgspec.structs import replace
from whole_runs import changed, column, low_share, train

import skerry
from skerry.run.divergence import Divergence
from skerry.storage.events import StepTrained


def broken_loss(logprobs):
    return logprobs * float("nan")


def sound_loss(logprobs, advantages):
    return -logprobs * advantages


@pytest.fixture
def project(project):
    return changed(project, agent={"reward": low_share}, debug=True)


def stop_of(policy, critic="", history=0):
    """The step at which a run stops, and why. A step is "+" if finite, "x" if not and "." if it had no update."""

    def report(mark, critic=None):
        return replace(EMPTY_REPORT, grad_norms=[1.0] * (mark == "+"), skipped_updates=int(mark == "x"), critic=critic)

    divergence = Divergence()
    for step in range(len(policy) + 1):
        if step:
            of_critic = report(critic[step - 1]) if critic[step - 1 : step].strip() else None
            both = report(policy[step - 1], of_critic)
            divergence.feed(StepTrained(step=step, groups=[], report=both, seconds=STEP_SECONDS))
        try:
            if step >= history:
                divergence.check(is_last=step == len(policy))
        except skerry.RunError as error:
            return step, str(error)
    return None, ""


@pytest.mark.parametrize(
    ("policy", "critic", "history", "step", "cause"),
    [
        ("+xx+xx+", "", 0, None, ""),
        ("...", "", 0, None, ""),
        ("+x", "", 0, None, ""),
        ("+x.x.x+", "", 0, 6, "Lower optimizer.lr"),
        ("x.", "", 0, 2, "policy's gradient was never finite"),
        ("x.", "", 2, 2, "policy's gradient was never finite"),
        ("xxx+", "", 2, 3, "policy's gradient was never finite"),
        ("xxx.+", "", 3, None, ""),
        ("xxxx+", "", 3, 4, "policy's gradient was never finite"),
        ("+++++", "+xxx+", 0, 4, "Lower critic.lr"),
        ("xx", "xx", 0, 2, "critic's gradient was never finite"),
        ("++++", "xxx ", 3, None, ""),
    ],
)
def test_three_failed_steps_in_a_row_stop_a_run_and_so_does_ending_with_no_other(policy, critic, history, step, cause):
    stopped_at, message = stop_of(policy, critic, history)
    assert (stopped_at, cause in message) == (step, True)


@pytest.mark.parametrize("steps", [1, 6])
def test_a_run_with_no_finite_update_fails_and_resumes_once_the_cause_is_fixed(project, steps, capsys):
    with pytest.raises(skerry.RunError, match=r"never finite.*algorithm\.loss"):
        train(project, steps=steps, algorithm={"loss": broken_loss})
    assert column(project["output"], "step") == [1, 2, 3][:steps]
    assert "Finished" not in capsys.readouterr().err
    run = train(project, steps=4, algorithm={"loss": sound_loss})
    assert column(run, "train/skipped_updates")[-1] == 0
