"""What tells a user how a run stands: the diagnosis, `skerry check`, `skerry init` and the trackers."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from whole_runs import as_file, changed, column, low_share, train, write_tasks

import skerry
from skerry import cli
from skerry.config import loading
from skerry.telemetry.diagnosis import Diagnosis

HEALTHY = {
    **{"rollout/zero_std_ratio": 0.5, "rollout/num_episodes": 32, "rollout/truncated_ratio": 0.1},
    **{"passrate/pass@1": 0.5, "passrate/pass@2": 0.7, "train/train_rollout_logprob_abs_diff": 0.03},
    **{"train/entropy": 1.2, "perf/wait_time_ratio": 0.5, "perf/step_time": 10, "rollout/staleness/mean": 0},
}
GAP = "train/train_rollout_logprob_abs_diff"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, None),
        ({"rollout/zero_std_ratio": 1, "passrate/pass@1": 0}, "raise rollout.group_size"),
        ({"rollout/zero_std_ratio": 1, "passrate/pass@1": 1}, "give data.train harder tasks"),
        ({"rollout/zero_std_ratio": 1, "train/teacher_kl": 0.3}, None),
        ({"rollout/truncated_ratio": 0.8}, "80% of episodes are cut off"),
        ({"rollout/dropped/reward_error": 8}, "Fix agent.reward"),
        ({GAP: 0.3}, 'precision = "fp32"'),
        ({GAP: 0.3, "rollout/staleness/mean": 2}, "Lower rollout.max_staleness"),
        ({"train/entropy": 0.01}, "collapsed from 1.20 to 0.010"),
        ({"perf/wait_time_ratio": 0.95}, "raise rollout.max_staleness"),
    ],
)
def test_each_trouble_is_named_with_a_setting_that_exists_and_is_forgotten_when_it_ends(changes, words):
    diagnosis, settings = Diagnosis(), dict(loading.fields())
    for row in [HEALTHY, *[HEALTHY | changes] * 5]:
        diagnosis.add(row)
    assert [words in text for text in diagnosis.findings().values()] == [True] * bool(words)
    assert {*re.findall(r"\b[a-z]+\.[a-z_]+", " ".join(diagnosis.findings().values()))} <= settings.keys()
    for _ in range(5):
        diagnosis.add(HEALTHY)
    assert not diagnosis.findings()


def test_the_console_says_each_finding_once(project, capsys):
    train(project, steps=6, debug=True, agent={"reward": lambda: 0.0})
    errors = capsys.readouterr().err
    assert (errors.count("so nothing is learnt"), errors.count("Raise rollout.max_new_tokens")) == (1, 1)


@pytest.mark.parametrize(
    ("target", "setting"),
    [
        ("skerry.training.objectives.PolicyObjective.evaluate", "trainer.micro_batch_tokens"),
        ("skerry.engines.embedded.scheduler.sample", "engine.cache_tokens"),
    ],
)
def test_running_out_of_memory_names_the_setting_to_lower(project, monkeypatch, target, setting):
    monkeypatch.setattr(target, lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(skerry.RunError, match=f"ran out of memory. Lower {setting}"):
        train(project, debug=True)


def test_check_shows_a_prompt_a_group_lengths_and_memory_as_plain_text_and_writes_nothing(project, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    write_tasks(project["data"]["train"], ["[red]\x1b[2J", "x" * 20, "y" * 99])
    config = as_file(project, data={"shuffle": False}, rollout={"max_context_tokens": 46}, debug=True)
    assert cli.main(["check", config]) == 0
    output = capsys.readouterr().out
    assert "<|start|>user\n  [red]\\x1b[2J<|end|>" in output
    assert "\x1b[2J" not in output
    assert output.count("  reward ") == 4
    assert "median 40 tokens, longest 119; the limit with the reply is 46" in output
    assert "1 would be dropped, and 1 leave less" in output
    assert "Memory: about 0.7 GB" in output
    assert not Path(project["output"]).exists()


def test_check_fails_with_the_rewards_traceback(project, capsys):
    (Path(project["output"]).parent / "broken.py").write_text("def score(): return 1 / 0")
    assert cli.main(["check", as_file(project, agent={"reward": "broken.py:score"}, debug=True)]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_init_writes_a_project_that_trains_and_never_overwrites(tmp_path, model_of, capsys):
    folder = tmp_path / "my project"
    assert cli.main(["init", str(folder)]) == 0
    flags = ["--model", model_of("llama"), "--steps", "1", "--eval.max_tasks", "2", "--debug"]
    assert cli.main(["train", str(folder / "config.toml"), *flags]) == 0
    assert skerry.audit(folder / "runs/first")["episodes"]["trained"] == 64
    (folder / "reward.py").write_text("mine")
    assert (cli.main(["init", str(folder)]), (folder / "reward.py").read_text()) == (2, "mine")


def tensorboard_curve(run, name):
    events = (event for path in (run / "tensorboard").iterdir() for event in LegacyEventFileLoader(str(path)).Load())
    return [(event.step, value.simple_value) for event in events for value in event.summary.value if value.tag == name]


def wandb_curve(run, name):
    from wandb.proto.wandb_internal_pb2 import Record

    def records(content, at=7):
        """W&B's log is LevelDB's: blocks of 32 KiB, and pieces with a header of seven bytes."""
        whole = b""
        while at + 7 <= len(content):
            size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
            whole, at = whole + content[at + 7 : at + 7 + size], at + 7 + size
            at += -at % 2**15 if -at % 2**15 < 7 else 0
            if kind in (1, 4):
                yield Record.FromString(whole)
                whole = b""

    found = (
        record.history for path in run.glob("wandb/offline-run-*/*.wandb") for record in records(path.read_bytes())
    )
    rows = ({item.key or item.nested_key[0]: json.loads(item.value_json) for item in history.item} for history in found)
    return [(row["_step"], row[name]) for row in rows if name in row]


def test_trackers_hold_each_surviving_step_once_and_can_be_filled_in_afterwards(project, monkeypatch, tmp_path):
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    project = changed(project, debug=True, agent={"reward": low_share}, data={"holdout": 0.2}, checkpoint={"every": 1})
    run = train(project, steps=3, trackers={"tensorboard": True, "wandb": "tests"})
    voided = column(run, "train/lr")
    os.truncate(run / "checkpoints/step-000003/state.json", 1)
    train(project, steps=4, optimizer={"lr": 0.5}, trackers={"tensorboard": True, "wandb": "tests"})
    assert column(run, "train/lr") == [*voided[:2], 0.5, 0.5]

    def assert_curves():
        for name in ("train/lr", "eval/test"):
            expected = [(row["step"], pytest.approx(row[name])) for row in skerry.metrics(run) if name in row]
            assert tensorboard_curve(run, name) == expected == wandb_curve(run, name)

    assert_curves()
    train(project, steps=5)
    assert cli.main(["track", str(run), "--tensorboard", "--wandb", "tests"]) == 0
    assert_curves()


def test_a_tracker_that_fails_does_not_stop_training(project, capsys):
    run = train(project, steps=1, debug=True)
    (run / "tensorboard").write_text("a file is in the way")
    train(project, steps=3, debug=True, trackers={"tensorboard": True})
    assert column(run, "step") == [1, 2, 3]
    assert "TensorBoard is no longer fed" in capsys.readouterr().err
