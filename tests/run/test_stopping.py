"""Ways in which a run is stopped from outside, and what it has saved by then."""

import asyncio
import errno
import os
import pty
import resource
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from whole_runs import FORKS, as_file, changed, column, events, low_share, train, wait_until, weights

import skerry
from skerry import cli
from skerry.training.trainer import Trainer


@pytest.fixture
def project(project, tmp_path):
    return changed(project, steps=10**6, checkpoint={"every": 0}, debug=True)


def command(config, output, prepare):
    """The command, in a process of its own that writes to the descriptor that `output` sends."""
    from multiprocessing.reduction import recv_handle

    descriptor = recv_handle(output)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.close(descriptor)
    sys.stdout, sys.stderr = (open(stream, "w", closefd=False) for stream in (1, 2))  # noqa: SIM115
    if prepare:
        prepare()
    sys.exit(cli.main(["train", config]))


@pytest.fixture
def launch():
    from multiprocessing.reduction import send_handle

    processes = []

    def launched(settings, descriptor, prepare=None):
        ours, theirs = FORKS.Pipe()
        processes.append(process := FORKS.Process(target=command, args=(as_file(settings), theirs, prepare)))
        process.start()
        send_handle(ours, descriptor, process.pid)
        os.close(descriptor)
        return process

    yield launched
    for process in processes:
        process.kill()


def log_of(tmp_path):
    return os.open(tmp_path / "log", os.O_WRONLY | os.O_CREAT)


def steps_of(run):
    return len(events(run, "step_trained")) if Path(run, "events.jsonl").exists() else 0


def read_until(descriptor, text):
    seen = b""
    while text not in seen:
        seen += (piece := os.read(descriptor, 4096))
        assert piece, seen


def exit_code(process):
    process.join(120)
    return process.exitcode


def has_saved_every_step(run):
    return [event["step"] for event in events(run, "checkpoint_saved")] == [steps_of(run)]


@pytest.mark.parametrize("with_ctrl_c", [False, True], ids=["head", "tee"])
def test_a_closed_pipe_costs_no_step(project, launch, with_ctrl_c):
    reader, writer = os.pipe()
    process = launch(project, writer)
    read_until(reader, b"step 2")
    os.close(reader)
    if with_ctrl_c:
        os.kill(process.pid, signal.SIGINT)
    assert exit_code(process) in (141, 130 if with_ctrl_c else 141)
    assert has_saved_every_step(project["output"])


def test_a_closed_terminal_costs_no_step(project, launch):
    terminal, inside = pty.openpty()
    process = launch(changed(project, debug=False), inside)
    read_until(terminal, b"step 2")
    os.close(terminal)
    os.kill(process.pid, signal.SIGHUP)
    assert exit_code(process) == 129
    assert has_saved_every_step(project["output"])


def ignore_hangups():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def test_under_nohup_a_run_outlives_its_terminal(project, launch):
    terminal, inside = pty.openpty()
    process = launch(project, inside, ignore_hangups)
    read_until(terminal, b"step 1")
    os.close(terminal)
    os.kill(process.pid, signal.SIGHUP)
    reached = steps_of(project["output"])
    wait_until(lambda: steps_of(project["output"]) > reached + 3 or not process.is_alive())
    process.terminate()
    assert exit_code(process) == 143
    assert has_saved_every_step(project["output"])


def test_a_stop_whose_save_fails_says_so_and_where_a_resume_starts(project, monkeypatch):
    async def reward(completions, trainer_state):
        if trainer_state.global_step == 3 and not stopped:
            stopped.append(monkeypatch.setattr(Trainer, "save", fill_up))
            os.kill(os.getpid(), signal.SIGINT)
            await asyncio.Event().wait()
        return [await low_share(completion) for completion in completions]

    def fill_up(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    stopped = []
    with pytest.raises(skerry.RunError, match=r"step 3 could not be written.*No space left.*starts after step 2"):
        train(project, agent={"reward": reward}, checkpoint={"every": 2})


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def test_a_disk_that_takes_no_more_ends_the_run_with_one_line(project, launch, tmp_path):
    assert exit_code(launch(project, log_of(tmp_path), limit_file_size)) == 1
    log = (tmp_path / "log").read_text()
    assert "Traceback" not in log
    assert "File too large" in log.splitlines()[-1]
    assert "A resume starts from the beginning" in log.splitlines()[-1]
    assert column(train(project, steps=2), "step") == [1, 2]


@pytest.mark.parametrize("old_steps", [2, 50], ids=["at its end", "in the middle"])
def test_a_run_whose_folder_is_replaced_stops_and_writes_nothing(project, old_steps):
    run, new_run = Path(project["output"]), {}

    async def reward(completions, trainer_state):
        if trainer_state.global_step == 1 and not new_run:
            shutil.rmtree(run)
            successor = FORKS.Process(target=train, args=(changed(project, steps=1, seed=1),))
            successor.start()
            successor.join()
            new_run.update({path: path.read_bytes() for path in run.rglob("*") if path.is_file()})
        return [await low_share(completion) for completion in completions]

    with pytest.raises(skerry.RunError, match="was deleted, moved or replaced"):
        train(project, steps=old_steps, agent={"reward": reward}, checkpoint={"every": 1})
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == new_run
    assert weights(run)


def test_a_frozen_engine_keeps_a_run_from_neither_saving_nor_exiting(project, launch, tmp_path):
    """The engine freezes while the trainer works, so it is the update of its weights that hangs."""
    process = launch(changed(project, engine={"placement": "partitioned"}), log_of(tmp_path), freeze_in_step_two)
    wait_until(lambda: frozen_children(process.pid))
    (engine,) = frozen_children(process.pid)
    process.terminate()
    assert exit_code(process) == 143
    assert steps_of(project["output"]) == 2
    assert has_saved_every_step(project["output"])
    assert not engine.is_running()


def frozen_children(pid):
    children = psutil.Process(pid).children(recursive=True)
    return [child for child in children if child.is_running() and child.status() == psutil.STATUS_STOPPED]


def freeze_in_step_two():
    step, steps = Trainer.optim_step, []

    def then_freeze(*args):
        steps.append(norm := step(*args))
        if len(steps) == 2:
            max(psutil.Process().children(recursive=True), key=lambda child: child.memory_info().rss).suspend()
        return norm

    Trainer.optim_step = then_freeze
