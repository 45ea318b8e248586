"""The user's code in `test_pairs.py`. Workers import it, so it imports nothing heavy."""

import asyncio
import datetime
import decimal
import fcntl
import functools
import json
import os
import subprocess
import urllib.request
from pathlib import Path

import skerry

GATES = "PAIRS_GATES"  # the variable that names the gates' folder, in a start that is to be stopped
_arrivals = {}  # for each task, how many came to be scored before it


def odd_values(task_id):
    """The columns that JSON has no type for, but for the image."""
    return {
        "day": datetime.date(2024, 1, 1) + datetime.timedelta(task_id),
        "blob": bytes([255, 0, task_id]),
        "price": decimal.Decimal(task_id) + decimal.Decimal("0.25"),
    }


def check_columns(task):
    """A plain reward, which raises unless the row is as it was written."""
    leave_a_child()
    if task["has_odd_columns"]:
        for name, value in odd_values(task["id"]).items():
            assert type(task[name]) is type(value), f"{name} is {task[name]!r}"
            assert task[name] == value, f"{name} is {task[name]!r}"
        assert task["thumbnail"].getpixel((0, 0)) == (task["id"], 0, 0)
    return 0.0


async def rank(completions, id, is_flat, is_held_out):
    """A reward in TRL's form. A group's scores differ whatever the model wrote, unless its task is flat."""
    if is_flat[0]:
        return [0.0] * len(completions)
    if GATES in os.environ and not is_held_out[0]:
        await _pass_gates(_arrivals.setdefault(id[0], len(_arrivals)))
    return [float(index) for index in range(len(completions))]


async def _pass_gates(arrival):
    """A gate is a file named N. While the test has it locked, only the first N tasks get a score."""
    for gate in Path(os.environ[GATES]).iterdir():
        if arrival >= int(gate.name):
            await asyncio.to_thread(_wait_for_lock, gate)


def _wait_for_lock(path):
    with path.open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)


@functools.cache
def leave_a_child():
    """Once in each process. The child has a session of its own, so a signal to the worker's group misses it."""
    return subprocess.Popen(["sleep", "900"], start_new_session=True)


def look(place: int) -> str:
    """Look.

    Args:
        place: Where.
    """
    leave_a_child()
    return "A rock."


class TwoMoves:
    def reset(self):
        leave_a_child()
        self.moves = 0

    def step(self, action):
        self.moves += 1
        return skerry.Feedback("Once more.", done=self.moves == 2)


def ask_twice(task, session):
    """Once with no HTTP, and once through the gateway in a new conversation, which makes a branch."""
    leave_a_child()
    content = [{"type": "text", "text": f"Task {task['id']}"}]
    if "image" in task:
        content.append({"type": "image", "image": task["image"]})
    session.chat([{"role": "user", "content": content}])
    body = {"model": session.model, "messages": [{"role": "user", "content": task.get("system", "") + "Sure?"}]}
    headers = {"Authorization": f"Bearer {session.api_key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{session.base_url}/chat/completions", json.dumps(body).encode(), headers)
    urllib.request.urlopen(request).close()
