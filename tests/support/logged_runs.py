"""Helpers for tests that write a run's event log themselves, without training."""

import contextlib

from skerry.records import Task
from skerry.rollout.ledger import Ledger
from skerry.storage.episode_store import Store
from skerry.storage.event_lines import FORMAT
from skerry.storage.event_log import EventLog
from skerry.storage.events import RunStarted
from skerry.storage.reports import StepReport, StepSeconds

START_FIELDS = {"format": FORMAT, "step": 0, "steps": 0, "success_threshold": 1.0, "fixed": {}}
STEP_SECONDS = StepSeconds(step=4.0, wait=1.0, train=2.5)
EMPTY_REPORT = StepReport(
    lr=0.0,
    losses=[],
    grad_norms=[],
    skipped_updates=0,
    token_sums={},
    packed_tokens=0,
    unpacked_tokens=0,
)


@contextlib.contextmanager
def started_run(folder):
    """The event log and the ledger of a run that has just started."""
    with EventLog(folder) as log, Store(folder, "train") as store:
        log.write(RunStarted(**START_FIELDS))
        yield log, Ledger(log, store)


def start_group(ledger, position, episodes):
    """Start the group of the task at `position`, and give it these episodes."""
    task = Task(position, {"prompt": str(position)}, str(position))
    group = ledger.start(task, attempt=0, version=0, size=len(episodes))
    group.episodes = episodes
    return group


def write_one_step(folder, *groups, report=EMPTY_REPORT):
    """Write a run that has trained one step. Each group is a list of episodes."""
    with started_run(folder) as (_, ledger):
        for position, episodes in enumerate(groups):
            ledger.settle(start_group(ledger, position, episodes))
        ledger.train(list(ledger.open.values()), report=report, seconds=STEP_SECONDS)
