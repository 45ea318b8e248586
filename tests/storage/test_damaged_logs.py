"""One damaged or missing line in an event log or a store costs only what that line held."""

import errno
import json
import random
import re
import resource
import shutil
from pathlib import Path

import pytest
from logged_runs import EMPTY_REPORT, START_FIELDS, STEP_SECONDS
from scripted import task_at
from whole_runs import changed, column, logged, low_share, train, trained_answers, write_tasks

import skerry
from skerry import cli
from skerry.config import Source
from skerry.islands.pool_state import PoolState
from skerry.records import Episode, Turn
from skerry.rollout.best_episodes import BestEpisodes
from skerry.rollout.ledger import Ledger
from skerry.rollout.replay import Recording
from skerry.storage import episode_store, event_lines, event_log
from skerry.storage.events import (
    CheckpointSaved,
    Notice,
    RoundMerged,
    RunFinished,
    RunStarted,
    RunStopped,
)
from skerry.telemetry.console import Console
from skerry.telemetry.dashboard.queries import Queries

RELEASED = Path(__file__).parents[1] / "released/format-1/project"
LOG, TRAIN, EVAL = "events.jsonl", "episodes/train.jsonl", "episodes/eval.jsonl"


def changed_key(line, rng):
    key = rng.choice([*re.finditer(rb'"\w+":', line)])
    return line[: key.start() + 1] + b"Q" + line[key.start() + 2 :]


def edited(change):
    def damage(line, rng):
        record = json.loads(line)
        change(record, rng.choice(list(record)), rng)
        return json.dumps(record, separators=(",", ":")).encode() + b"\n"

    return damage


def changed_digit(line, rng):
    """Not that of the format, which would then be a later one."""
    digit = rng.choice([*re.finditer(rb'(?<!"format":)[1-8]', line)])
    return line[: digit.start()] + b"9" + line[digit.end() :]


UNREADABLE = {
    "garbage": lambda line, rng: b"garbage\n",
    "zeros": lambda line, rng: bytes(len(line) - 1) + b"\n",
    "invalid UTF-8": lambda line, rng: line[:12] + b"\xff\xfe" + line[12:],
    "cut short": lambda line, rng: line[: len(line) // 2] + b"\n",
    "not an object": lambda line, rng: b"[1]\n",
}
DAMAGES = UNREADABLE | {
    "missing": lambda line, rng: b"",
    "changed key": changed_key,
    "changed digit": changed_digit,
    "missing key": edited(lambda record, key, rng: record.pop(key)),
    "wrong type": edited(lambda record, key, rng: record.update({key: rng.choice([[[0]], {"a": []}, "?"])})),
}


def lines_of(path):
    return path.read_bytes().splitlines(keepends=True)


def number_of(path, kind, which=0):
    return [number for number, line in enumerate(lines_of(path)) if json.loads(line)["event"] == kind][which]


def damage(path, number, how, seed=0):
    lines = lines_of(path)
    lines[number] = DAMAGES[how](lines[number], random.Random(seed))
    path.write_bytes(b"".join(lines))


def each_damage(path, per_line):
    """Damages each line in turn in some of the ways, and yields the line and the way. The last is never missing."""
    lines, rng = lines_of(path), random.Random(0)
    for number, line in enumerate(lines):
        for how in rng.sample([how for how in DAMAGES if how != "missing" or line is not lines[-1]], per_line):
            damage(path, number, how, rng.random())
            yield json.loads(line), how
            path.write_bytes(b"".join(lines))


def reports_only(run, target):
    return shutil.copytree(run, target, ignore=shutil.ignore_patterns("checkpoints", "model", "tokenizer.json"))


def fates(run, **options):
    return [(e["step"], e["group"], e["index"], e["reward"]) for e in skerry.episodes(run, **options)]


def replayed(run):
    try:
        recording = Recording(run, 1.0)
    except skerry.UsageError:
        return []
    return [[group.id for group in recording.groups(step + 1)] for step in range(recording.steps)]


def open_everything(run):
    """Returns the dashboard's notices."""
    Console(live=False).catch_up(history := event_log.read_events(run))
    assert event_log.latest_start(history).format
    assert event_log.read_first_start(run).time
    best = BestEpisodes(Source(path=str(run)), -1.0, 0)
    assert best.episode(best.task(len(best) - 1, 0)).turns
    page = Queries([run])
    for step in range(page.answer("runs")[0]["step"] + 1):
        for group in page.answer(f"groups/0/{step}")[-1:]:
            page.answer(f"group/0/{group['kind']}/{group['at']}")
    return " ".join(page.answer("runs")[0]["notices"])


@pytest.fixture(scope="module")
def resumed(tmp_path_factory, model_of):
    """The settings of an asynchronous run that has evaluations, and whose resume voided a step."""
    folder = tmp_path_factory.mktemp("resumed")
    settings = {
        "model": model_of("llama"),
        "output": str(folder / "run"),
        "debug": True,
        "data": {
            "train": write_tasks(folder / "train.jsonl", "abcdefghijkl"),
            "eval": write_tasks(folder / "test.jsonl", "yz"),
            "shuffle": False,
        },
        "agent": {"reward": low_share},
        "rollout": {"groups_per_step": 2, "group_size": 2, "max_new_tokens": 8, "max_staleness": 1},
        "eval": {"every": 2},
        "checkpoint": {"every": 1},
    }
    settings["rollout"]["stop_ids"] = list(range(128, 256))
    run = train(settings, steps=2)
    shutil.rmtree(run / "model")
    shutil.rmtree(run / "checkpoints/step-000002")
    train(settings, steps=3)
    return settings


@pytest.fixture
def run(resumed, tmp_path):
    return reports_only(resumed["output"], tmp_path / "run")


def test_any_one_line_of_the_event_log_is_skipped_and_reported(run, capsys):
    history, rows, episodes, steps = logged(run), skerry.metrics(run), fates(run), replayed(run)
    for event, how in each_damage(run / LOG, per_line=2):
        kind, case = event["event"], f"{how}: {event}"
        capsys.readouterr()
        found = skerry.metrics(run)
        warning, notices = capsys.readouterr().err, open_everything(run)
        if any(kept.items() <= event.items() for kept in history) and logged(run) != history:
            assert f"{LOG}, line" in warning, case
            assert f"{LOG}, line" in notices, case
            assert not skerry.audit(run)["balanced"], case
        if kind not in ("group_started", "group_settled", "group_dropped", "step_trained", "evaluated"):
            assert found == rows, case
        # The drops before a lost step are counted with the next.
        assert sum(row not in found for row in rows) <= (2 if kind == "step_trained" else 1), case
        left = fates(run)
        assert {*left} <= {*episodes}, case
        assert len(left) >= len(episodes) - {"group_settled": 2, "step_trained": 4}.get(kind, 0), case
        assert all({*ours} <= {*theirs} for ours, theirs in zip(replayed(run), steps, strict=False)), case
        assert replayed(run) == steps or "replay: " in capsys.readouterr().err, case


@pytest.mark.parametrize("name", [TRAIN, EVAL])
def test_any_one_line_of_a_store_costs_only_its_own_group(run, name, capsys):
    episodes = fates(run, eval=name == EVAL)
    for record, how in each_damage(run / name, per_line=3):
        is_its = [
            group == record["id"] and (name == TRAIN or step == record["version"]) for step, group, *_ in episodes
        ]
        capsys.readouterr()
        left = fates(run, eval=name == EVAL)
        if left != episodes:  # otherwise a resume had voided it
            assert left == [episode for episode, is_lost in zip(episodes, is_its, strict=True) if not is_lost], how
            assert f"group {record['id']} is damaged or missing" in capsys.readouterr().err
            assert f"group {record['id']} is damaged or missing" in open_everything(run)
        assert not skerry.audit(run)["balanced"] or (how == "missing" and left == episodes)


@pytest.mark.parametrize("name", [LOG, TRAIN])
def test_lines_without_a_checksum_are_skipped_too(tmp_path, name, capsys):
    run = reports_only(RELEASED / "lora", tmp_path / "run")
    shutil.rmtree(run / "adapter")
    episodes = fates(run)
    for record, how in each_damage(run / name, per_line=3):
        skerry.metrics(run), skerry.audit(run), replayed(run), event_log.read_events(run), Queries([run]).answer("runs")
        capsys.readouterr()
        left = fates(run)
        if how in UNREADABLE and record.get("event") not in ("checkpoint_saved", "run_finished"):  # which may be void
            assert "damaged" in capsys.readouterr().err
            assert len(left) >= len(episodes) - (6 if record.get("event") == "step_trained" else 2)
            assert {*left} <= {*episodes}


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        ("run_started", "garbage"),
        ("run_resumed", "zeros"),
        ("step_trained", "changed key"),
        ("group_settled", "missing"),
    ],
)
def test_a_run_with_a_damaged_line_resumes(resumed, tmp_path, kind, how):
    run = shutil.copytree(resumed["output"], tmp_path / "run")
    damage(run / LOG, number_of(run / LOG, kind, -1), how)
    damage(run / TRAIN, 0, "garbage")
    train(resumed, output=str(run), steps=5)
    assert column(run, "step")[-2:] == [4, 5]
    answers = trained_answers(run)
    assert len(answers) == len({*answers})
    assert sorted(answers)[-4:] == [6, 7, 8, 9]


@pytest.mark.parametrize(("kind", "how"), [("run_started", "garbage"), ("step_trained", "missing")])
def test_a_run_of_format_1_with_a_damaged_line_resumes(tmp_path, kind, how):
    run = shutil.copytree(RELEASED, tmp_path / "project") / "asynchronous"
    damage(run / LOG, number_of(run / LOG, kind), how)
    assert cli.main(["train", f"{run}.toml", "--debug=true"]) == 0
    assert column(run, "step") == [0, 1, 2, 3, 4, 5]
    assert sorted(trained_answers(run)) == list(range(3 if kind == "step_trained" else 0, 15))


def test_a_run_of_format_1_that_has_lost_its_first_line_can_be_replayed(tmp_path):
    run = shutil.copytree(RELEASED, tmp_path / "project") / "holdout"
    damage(run / LOG, 0, "zeros")
    assert cli.main(["train", f"{run}.toml", f"--replay={run}", f"--output={tmp_path / 'again'}", "--steps=1"]) == 0
    assert trained_answers(tmp_path / "again") == trained_answers(run)[:3]


def test_a_replay_says_which_group_it_lacks(resumed, run, tmp_path, capsys):
    damage(run / TRAIN, len(lines_of(run / TRAIN)) - 1, "zeros")
    again = skerry.train(changed(resumed, replay=str(run), output=str(tmp_path / "again")))
    assert "step 3 of" in capsys.readouterr().err
    assert column(again, "rollout/num_episodes") == [4, 4, 2]


def test_commands_print_what_is_left_and_the_audit_exits_1(run, tmp_path, capsys):
    damage(run / LOG, number_of(run / LOG, "step_trained"), "changed key")
    for command in (
        ["metrics"],
        ["episodes"],
        ["dashboard", f"--export={tmp_path}/a.html"],
        ["track", "--tensorboard"],
    ):
        assert cli.main([*command, str(run)]) == 0
        assert "this line is damaged" in capsys.readouterr().err
    assert cli.main(["audit", str(run)]) == 1


def test_a_log_whose_spaces_and_line_ends_were_changed_is_sound(run, capsys):
    rows = skerry.metrics(run)
    (run / LOG).write_bytes(b"".join(json.dumps(json.loads(line)).encode() + b"\r\n" for line in lines_of(run / LOG)))
    assert (skerry.metrics(run), capsys.readouterr().err) == (rows, "")


def test_a_later_format_is_refused_and_not_skipped(run):
    (run / LOG).write_bytes((run / LOG).read_bytes().replace(b'"format":%d' % event_lines.FORMAT, b'"format":99'))
    with pytest.raises(skerry.UsageError, match="newer Skerry"):
        skerry.metrics(run)


def state_of(history):
    pool = PoolState()
    for event in history:
        pool.apply(event)
    rounds = [event.shares for event in history if isinstance(event, RoundMerged)]
    return rounds, pool.next_tasks(100), pool.members, pool.pending, pool.accepted_step


def test_a_syncer_loses_nothing_to_one_damaged_line(tmp_path):
    history = event_log.read_events(RELEASED / "pool/syncer")[:-3]  # while both islands are still in the pool
    with event_log.EventLog(tmp_path) as events:
        for event in [*history, Notice(text="the last line")]:
            events.write(event)
    for event, how in each_damage(tmp_path / LOG, per_line=2):
        assert state_of(event_log.read_events(tmp_path)) == state_of(history), f"{how}: {event}"
        assert "tasks" in skerry.audit(tmp_path)


def test_a_syncer_of_format_1_refuses_to_go_on_without_a_line_that_later_ones_depend_on(tmp_path):
    syncer = reports_only(RELEASED / "pool/syncer", tmp_path / "syncer")
    lines = lines_of(syncer / LOG)
    for number, line in enumerate(lines):
        if json.loads(line)["event"] in ("pool_join", "push_accepted", "round_merged"):
            (syncer / LOG).write_bytes(b"".join(lines[:number] + lines[number + 1 :]))
            with pytest.raises(skerry.UsageError, match="could count twice"):
                state_of(event_log.read_events(syncer))
            assert not skerry.audit(syncer)["balanced"]


def start_group(ledger, position):
    group = ledger.start(task_at(position), 0, 0, 1)
    group.episodes = [Episode([Turn([1], [2], [-1.0], [0], "stop")], reward=1.0)]
    return group


@pytest.mark.parametrize(
    ("ending", "exit_code"),
    [(RunFinished(step=0, steps=0), 1), (RunStopped(cause=""), 0), (CheckpointSaved(step=0), 0)],
)
def test_only_a_run_that_has_not_finished_may_have_pending_groups(tmp_path, ending, exit_code):
    with event_log.EventLog(tmp_path) as events, episode_store.Store(tmp_path, "train") as stored:
        events.write(RunStarted(**START_FIELDS))
        start_group(Ledger(events, stored), 0)
        events.write(ending)
    assert cli.main(["audit", str(tmp_path)]) == exit_code


def test_a_group_that_a_resume_forgot_is_not_pending(tmp_path):
    with event_log.EventLog(tmp_path) as events, episode_store.Store(tmp_path, "train") as stored:
        events.write(RunStarted(**START_FIELDS))
        ledger = Ledger(events, stored)
        start_group(ledger, 0)
        events.write(RunStarted(**START_FIELDS).as_resume(events.size, {}))
        ledger.settle(group := start_group(ledger, 1))
        ledger.train([group], EMPTY_REPORT, STEP_SECONDS)
    assert "the resume did not drop it" in " ".join(skerry.audit(tmp_path)["problems"])


def test_the_audit_misses_a_store_that_is_gone(run):
    assert cli.main(["audit", str(run)]) == 0
    (run / EVAL).unlink()
    assert cli.main(["audit", str(run)]) == 1


def test_an_append_to_a_full_disk_names_the_file_and_leaves_no_half_line(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with event_log.EventLog(tmp_path) as events:
        events.write(RunStarted(**START_FIELDS))
        resource.setrlimit(resource.RLIMIT_FSIZE, (events.size + 20, limits[1]))
        try:
            with pytest.raises(OSError, match=LOG) as raised:
                events.write(Notice(text="lost"))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        events.write(Notice(text="kept"))
        assert events.size == (tmp_path / LOG).stat().st_size
    assert raised.value.errno == errno.EFBIG
    assert [getattr(event, "text", None) for event in event_log.read_events(tmp_path)] == [None, "kept"]
