"""Worker processes: what they leave behind, what they survive, and how their work is tried again."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import psutil
import pytest
from in_workers import scored, scoring, write

from skerry.workers.rpc import ProcessClient

NEVER = 600  # seconds

UNRULY = """
    import concurrent.futures, ctypes, fcntl, multiprocessing, os, pathlib, signal, subprocess, sys, time

    def leave_children(also_fork):
        '''Each holds the lock for as long as it lives.'''
        lock = os.open(pathlib.Path(__file__).with_name("lock"), os.O_CREAT)
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.Popen(["sleep", "100"], pass_fds=[lock], process_group=0)  # as `timeout` does
        bare = {} if sys.platform == "linux" else None
        subprocess.run(["/bin/sh", "-c", "/bin/sleep 100 &"], pass_fds=[lock], start_new_session=True, env=bare)
        if also_fork:
            fork_and_leave()
        os.close(lock)

    def fork_and_leave():
        has_left = multiprocessing.get_context("fork").Event()
        if os.fork() == 0:
            os.setsid()
            has_left.set()
            time.sleep(100)
            os._exit(0)
        has_left.wait()

    def score(completion):
        if completion == "pool":
            pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
            pool.submit(int).result()
        else:
            leave_children(also_fork=bool(completion))
        if completion in ("crash", "pool"):
            os.kill(os.getpid(), signal.SIGKILL)
        if completion == "wait":
            while True:
                try:
                    time.sleep(100)
                except BaseException:
                    pass
        if completion == "hold the GIL":
            print("holding", flush=True)
            ctypes.PyDLL(None).sleep(100)
        return 1
"""


@pytest.fixture
def unruly(tmp_path):
    write(tmp_path, {"unruly.py": UNRULY})
    return f"{tmp_path}/unruly.py:score"


def wait_for_the_children_to_die(folder):
    assert (folder / "lock").exists()
    with filelock.FileLock(folder / "lock", timeout=20):
        pass


def program(body, before=""):
    """The command for a program of its own, in which `scored` is at hand."""
    setup = (
        f"import sys; sys.path.append({str(Path(__file__).parents[1] / 'support')!r}); from in_workers import scored"
    )
    return [sys.executable, "-c", "\n".join([setup, before, body])]


def test_no_descendant_outlives_a_run_that_ends_well_and_the_users_own_children_do(tmp_path, unruly):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as unrelated:
        assert scored(reward=unruly)[0].reward == 1
        wait_for_the_children_to_die(tmp_path)
        assert scored(reward=lambda: 1, debug=True)[0].reward == 1
        assert unrelated.poll() is None


@pytest.mark.parametrize("how", ["crash", "pool"])
def test_a_worker_that_is_killed_fails_at_once_and_takes_its_descendants_along(tmp_path, unruly, how):
    async def main():
        async with scoring(reward=unruly) as score:
            assert "killed by SIGKILL" in (await score(how)).error
            if how == "crash":
                wait_for_the_children_to_die(tmp_path)

    asyncio.run(main())


def test_a_reward_that_hangs_with_a_child_in_another_session_costs_one_timeout(tmp_path, unruly):
    body = f"print(scored(['wait'], reward={unruly!r}, timeout=1)[0].error)"
    assert "ran past agent.timeout" in subprocess.check_output(program(body), text=True, timeout=30)
    wait_for_the_children_to_die(tmp_path)


def test_no_descendant_outlives_kill_9_even_if_its_worker_cannot_react(tmp_path, unruly):
    with psutil.Popen(program(f"scored(['hold the GIL'], reward={unruly!r})"), stderr=subprocess.PIPE) as run:
        assert b"holding\n" in run.stderr
        (worker,) = run.children()
        run.kill()
    wait_for_the_children_to_die(tmp_path)
    worker.wait(20)


def test_where_limits_cannot_mark_descendants_their_environment_does(tmp_path, monkeypatch):
    write(tmp_path, {"unruly.py": UNRULY.replace("env=bare", "env=None")})
    monkeypatch.setattr("skerry.workers.descendants._marks_by_limit", lambda: False)

    async def main():
        async with scoring(reward=f"{tmp_path}/unruly.py:score") as score:
            await score("crash")
            wait_for_the_children_to_die(tmp_path)

    asyncio.run(main())


def test_a_reward_can_terminate_the_process_that_it_forked():
    def reward():
        import multiprocessing

        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(NEVER,))
        child.start()
        child.terminate()
        child.join(10)
        return child.exitcode

    assert scored(reward=reward)[0].reward == -signal.SIGTERM


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_worker_survives_the_signals_that_ask_a_run_to_stop(number):
    assert scored(reward=lambda: signal.raise_signal(number) or 1)[0].reward == 1


def test_printing_to_a_broken_stderr_costs_no_episode():
    reward = "lambda: print('hi') or os.write(2, b'hi') and subprocess.call(['echo', 'hi']) + 1"
    unread, broken = os.pipe()
    os.close(unread)
    command = program(f"print(scored(reward={reward})[0].reward)", before="import os, subprocess")
    with open(broken, "wb") as stderr:
        assert float(subprocess.check_output(command, stderr=stderr, text=True).replace("None", "0")) == 1


@pytest.mark.parametrize("how", ["close", "cancel"])
def test_a_frozen_process_can_be_closed_and_its_call_cancelled(how):
    class Target:
        def pid(self, *_):
            return os.getpid()

    async def main():
        host = await ProcessClient.start(Target)
        worker = psutil.Process(await host.call(Target.pid))
        worker.suspend()
        call = asyncio.create_task(host.call(Target.pid, bytes(2**22)))  # more than its pipe holds
        await asyncio.sleep(0)
        await host.close() if how == "close" else call.cancel()
        await asyncio.gather(call, return_exceptions=True)
        assert not worker.is_running()

    asyncio.run(asyncio.wait_for(main(), 30))


def counting_processes(folder, count, misbehave):
    """An async reward that notes the most workers alive at once. The first `count` calls wait for each other."""

    async def reward(completion):
        with open(folder / "calls", "a") as calls:
            calls.write("x")
        while (folder / "calls").stat().st_size < count:
            await asyncio.sleep(0.01)
        misbehave(completion)
        await asyncio.sleep(0.3)  # its work, during which a peer may strike
        with contextlib.suppress(psutil.Error):
            return {"reward": 1, "processes": len(psutil.Process().parent().children())}
        return 1

    return reward


def test_after_one_crash_of_the_shared_process_256_calls_are_tried_again_in_two_processes(tmp_path):
    def crash_once(_):
        with contextlib.suppress(FileExistsError):
            (tmp_path / "crashed").touch(exist_ok=False)
            os._exit(1)

    before = len(psutil.Process().children())
    episodes = scored([""] * 256, reward=counting_processes(tmp_path, 256, crash_once), workers=16)
    assert [episode.reward for episode in episodes] == [1] * 256
    assert max(episode.parts.get("processes", 0) for episode in episodes) <= before + 2


def test_a_call_that_always_kills_its_process_costs_only_itself(tmp_path):
    reward = counting_processes(tmp_path, 12, lambda completion: completion == "5" and os._exit(1))
    episodes = scored(map(str, range(12)), reward=reward)
    assert [index for index, episode in enumerate(episodes) if episode.reward != 1] == [5]


def test_calls_that_time_out_because_a_peer_blocked_their_process_are_tried_again(tmp_path):
    # It lets go just after the timeout, so that the process lives on and answers the cancellations.
    reward = counting_processes(tmp_path, 6, lambda completion: completion == "5" and time.sleep(2.5))
    episodes = scored(map(str, range(6)), reward=reward, timeout=2)
    assert [index for index, episode in enumerate(episodes) if episode.reward != 1] == [5]
    assert "ran past agent.timeout" in episodes[5].error


def with_file_limit(soft, hard, body):
    before = f"import resource, time; resource.setrlimit(resource.RLIMIT_NOFILE, ({soft}, {hard}))"
    return subprocess.run(program(body, before), capture_output=True, text=True, timeout=100)


def test_the_soft_limit_on_open_files_is_raised():
    body = "scored(reward=lambda: 1, debug=True); print(resource.getrlimit(resource.RLIMIT_NOFILE))"
    assert with_file_limit(40, 200, body).stdout == "(200, 200)\n"


def test_under_a_low_hard_limit_calls_wait_for_a_worker():
    body = "print(sum(e.reward for e in scored([''] * 12, reward=lambda: time.sleep(0.3) or 1, workers=12)))"
    ended = with_file_limit(22, 22, body)
    assert ended.stdout == "12.0\n", ended.stderr


def test_a_limit_under_which_no_worker_can_start_is_named():
    last_line = with_file_limit(10, 10, "scored(reward=lambda: 1)").stderr.splitlines()[-1]
    assert last_line.endswith("too many files are open, and the limit is 10. Raise it with `ulimit -n`.")
