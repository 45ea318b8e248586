"""The scheduler and the ledger under random delays, failures, staleness and restarts."""

import asyncio
import collections
import json
import random
import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from logged_runs import EMPTY_REPORT, STEP_SECONDS
from scripted import Bench, JumpingLoop, ScriptedEngine, answer, pass_time

import skerry
from skerry.errors import RunError
from skerry.storage import event_log
from skerry.storage.audit import GroupAudit
from skerry.storage.event_reader import LOG_FILE


class Run(RuleBasedStateMachine):
    """`trained` is the model: the tasks of each step in the history of the surviving weights."""

    def __init__(self):
        super().__init__()
        self.scratch, self.runner = tempfile.TemporaryDirectory(), asyncio.Runner(loop_factory=JumpingLoop)
        self.folder, self.bench = Path(self.scratch.name), None
        self.trained, self.batch, self.checkpoints = [], None, [None]

    @initialize(
        seed=st.integers(),
        max_staleness=st.integers(0, 3),
        groups_per_step=st.integers(1, 3),
        group_size=st.integers(2, 3),
        max_concurrent_episodes=st.sampled_from([1, 3, 100]),
        patience=st.sampled_from([0.0, 1.0]),
        dynamic_sampling=st.booleans(),
        failures=st.sampled_from([0, 0.1, 0.3]),
        positions=st.sampled_from([None, None, 7]),
    )
    def start(self, seed, failures, positions, **rollout):
        self.random, self.failures, self.positions = random.Random(seed), failures, positions
        engine = ScriptedEngine(lambda _: self.random.expovariate(1))
        self.bench = Bench(self.folder, self.agent, engine=engine, timeout=50, plan={"positions": positions}, **rollout)
        self.bench.open()

    async def agent(self, task, session):
        await pass_time(self.random.lognormvariate(0, 1.5))
        if self.random.random() < self.failures:
            await self.random.choice([asyncio.Event().wait, lambda: 1 / 0])()
        await answer(task, session)

    @rule(seconds=st.sampled_from([0.1, 2, 30]))
    def time_passes(self, seconds):
        self.runner.run(pass_time(seconds))

    @rule()
    def half_a_step(self):
        if self.batch:
            self.bench.engine.version += 1
            self.bench.ledger.train(self.batch, EMPTY_REPORT, STEP_SECONDS)
            self.trained.append([group.task.position for group in self.batch])
            self.batch = None
            return
        try:
            self.batch = self.runner.run(self.bench.scheduler.next_batch())
        except RunError:
            self.save()
            self.crash(back=0, lost_bytes=0)
            return
        config, version = self.bench.config, len(self.trained)
        assert len(self.batch) == config.groups_per_step or (
            self.positions and len(self.bench.ledger.open) == len(self.batch)
        )
        for group in self.batch:
            assert len(group.usable) >= config.min_group_size
            ages = {version - v for episode in group.usable for turn in episode.turns for v in turn.versions}
            assert 0 <= min(ages) <= max(ages) <= config.max_staleness

    @rule(steps=st.integers(1, 4), seconds=st.sampled_from([0, 3]))
    def several_steps(self, steps, seconds):
        for _ in range(2 * steps):
            self.half_a_step()
            self.time_passes(seconds)

    @rule()
    def save(self):
        self.checkpoints.append(json.loads(json.dumps(self.bench.ledger.snapshot())))

    @precondition(lambda self: self.bench.ledger.open or self.trained)
    @rule(back=st.sampled_from([0, 0, 1]), lost_bytes=st.sampled_from([0, 7, 500]))
    def crash(self, back, lost_bytes):
        """The event log may lose what was not synced, and the newest checkpoint may be damaged."""
        self.runner.run(self.bench.__aexit__())
        synced = (self.checkpoints[-1] or {"tape_offset": 200})["tape_offset"]
        content = (self.folder / LOG_FILE).read_bytes()
        (self.folder / LOG_FILE).write_bytes(content[: max(synced, len(content) - lost_bytes)])
        self.checkpoints = self.checkpoints[: len(self.checkpoints) - back] or [None]
        snapshot, self.batch = self.checkpoints[-1], None
        self.trained = self.trained[: snapshot["step"] if snapshot else 0]
        self.bench.open(snapshot)

    @invariant()
    def the_audit_balances_and_no_task_is_lost_or_doubled(self):
        report, audit = skerry.audit(self.folder), GroupAudit(event_log.read_events(self.folder))
        assert report["balanced"], report["problems"]
        for counts in (report["groups"], report["episodes"]):
            assert counts["started"] == counts["trained"] + sum(counts["dropped"].values()) + counts["pending"]
        ledger = self.bench.ledger
        assert set(audit.pending) == set(ledger.open)
        fates = [(audit.started[group][0], reason) for group, _, reason in audit.ends]
        assert [task for task, reason in fates if reason is None] == [task for step in self.trained for task in step]
        places = [task for task, reason in fates if reason not in ("stale", "interrupted")]
        places += [group.task.position for group in ledger.open.values()] + [task for task, _ in ledger.draws.waiting]
        assert sorted(places) == list(range(ledger.draws.next_position))
        stale = collections.Counter(task for task, reason in fates if reason == "stale")
        assert max(stale.values(), default=0) <= 1

    def teardown(self):
        if self.bench:
            self.runner.run(self.bench.__aexit__())
            assert [row["step"] for row in skerry.metrics(self.folder)] == list(range(1, len(self.trained) + 1))
        self.runner.close()
        self.scratch.cleanup()


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=40, stateful_step_count=25)
