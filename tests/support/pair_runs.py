"""A real `skerry train` command that is stopped in mid-run, and what it leaves in its folder."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import tomli_w
from pair_agents import GATES
from pair_projects import GROUPS_PER_STEP
from pools import TOKEN
from whole_runs import column, events, wait_until

import skerry

MARK = "PAIRS_RUN"  # the variable that all of a run's processes inherit
STOP_STEP = 3  # one after a regular checkpoint, so a kill loses a step and any other stop has one to save
SCORED = STOP_STEP * GROUPS_PER_STEP + 1
DEADLINE = 280
EXIT_CODES = {"sigkill": -signal.SIGKILL, "ctrl_c": 130, "sigterm": 143, "sighup": 129, "closed_pipe": 141}


class Run(contextlib.ExitStack):
    """A run whose every start is `skerry train config.toml 2>&1 | cat >> log`, in a process group of its own.

    In its first start, two gates in the reward keep it from ending. The first holds it after `STOP_STEP`, with one more
    group scored and the rest in flight. The second holds it a step later.
    """

    def __init__(self, settings):
        super().__init__()
        self.folder = Path(settings["output"])
        self._config = self.folder.with_suffix(".toml")
        self._config.write_text(tomli_w.dumps(settings))
        self._log = self.folder.with_suffix(".log")
        self.callback(self._clean_up)

    def start(self):
        folder = self.folder.with_suffix(".gates")
        folder.mkdir()
        self._gates = [self.enter_context(_closed_gate(folder, tasks)) for tasks in (SCORED, SCORED + GROUPS_PER_STEP)]
        self._start({GATES: str(folder)})

    def wait_until_held(self):
        self.wait_until(self._is_held)
        self.scored_when_held = self._scored_groups()

    def wait_until(self, condition):
        def holds():
            assert self._command.poll() is None, f"{self.folder.name} has ended too early"
            return condition()

        wait_until(holds, DEADLINE)

    def open_gates(self):
        for gate in self._gates:
            gate.close()

    def stop(self, way):
        match way:
            case "sigkill":
                self._command.kill()
            case "sigterm":
                self._command.terminate()
            case "ctrl_c":
                os.killpg(self._command.pid, signal.SIGINT)
            case "sighup":
                os.killpg(self._command.pid, signal.SIGHUP)
            case "closed_pipe":
                self._reader.kill()
                self._reader.wait()
                self._gates[0].close()  # the run learns of it only when it has a line to print
        self.expect_exit(EXIT_CODES[way])
        self.stopped_after = self.events("step_trained")[-1]["step"]

    def resume(self):
        self._start({})

    def expect_exit(self, code):
        """Waits for the command, and checks that no process of the run is left."""
        assert self._command.wait(DEADLINE) == code
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not self._processes(), 20)  # after a kill, its children need a moment to notice
        assert [process.cmdline() for process in self._processes()] == [], "processes have outlived the run"
        self._reader.wait(DEADLINE)

    def events(self, kind):
        return events(self.folder, kind)

    def episodes(self):
        return list(skerry.episodes(self.folder, tokens=True))

    def metric(self, name):
        return column(self.folder, name)

    def has_said(self, text):
        return any(text in str(episode["messages"]) for episode in self.episodes())

    def was_partitioned(self):
        return all("partitioned" in event["execution_mode"] for event in self.events("rl_rollout_carry_over"))

    def _start(self, variables):
        variables = os.environ | variables | {MARK: str(self.folder), "SKERRY_TOKEN": TOKEN, "OMP_NUM_THREADS": "1"}
        self._command = subprocess.Popen(
            [sys.executable, "-m", "skerry", "train", self._config],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=variables,
            start_new_session=True,
            preexec_fn=_heed_signals,
        )
        with self._command.stdout as pipe, self._log.open("ab") as log:
            self._reader = subprocess.Popen(["cat"], stdin=pipe, stdout=log)

    def _is_held(self):
        log = self.folder / "events.jsonl"
        if not (log.exists() and b"step_trained" in log.read_bytes()):
            return False
        return len(self.events("step_trained")) >= STOP_STEP and len(self._scored_groups()) >= SCORED

    def _scored_groups(self):
        """Those that have passed the gates, which flat ones go around."""
        return {event["group"] for event in self.events("group_settled") if any(event["reward"])}

    def _processes(self):
        everyone = psutil.process_iter(["environ"])
        return [process for process in everyone if (process.info["environ"] or {}).get(MARK) == str(self.folder)]

    def _clean_up(self):
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        print(self._log.read_text())  # pytest shows it if the test fails


def _closed_gate(folder, tasks):
    """Lets that many tasks be scored, and the others once the file is closed."""
    file = (folder / str(tasks)).open("w")
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def _heed_signals():
    """Under nohup or in a shell's background, the command would inherit that these are ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
