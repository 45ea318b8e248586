"""The real scheduler, agents and ledger around a scripted engine, on a clock that jumps. It needs no torch."""

import asyncio
import contextlib
import selectors
from pathlib import Path

from logged_runs import EMPTY_REPORT, START_FIELDS

from skerry.agents.group_runner import GroupRunner
from skerry.agents.rewards import Rewards
from skerry.agents.session import Sampler
from skerry.agents.single_turn import SingleTurnAgent
from skerry.chat.format import ChatFormat
from skerry.config import AgentConfig, RolloutConfig
from skerry.engines.protocol import Sampling
from skerry.records import Task, Turn
from skerry.rollout.ledger import Ledger
from skerry.rollout.plan import Plan
from skerry.rollout.scheduler import Scheduler
from skerry.storage import event_log
from skerry.storage.episode_store import Store
from skerry.storage.event_reader import LOG_FILE
from skerry.storage.events import RunStarted
from skerry.storage.reports import StepSeconds
from skerry.workers.stop_signal import StopSignal


class Hang(BaseException):
    """Everything waits, and no timer is set."""


class JumpingLoop(asyncio.SelectorEventLoop):
    """When everything waits, time jumps to the next timer. So no test takes real time, or depends on it."""

    def __init__(self):
        self.now, loop = 0.0, self

        class Jump(selectors.SelectSelector):
            def select(self, timeout=None):
                if timeout is None:
                    raise Hang
                loop.now += timeout
                return []

        super().__init__(Jump())

    def time(self):
        return self.now


def run(main):
    with asyncio.Runner(loop_factory=JumpingLoop) as runner:
        return runner.run(main)


def now():
    return asyncio.get_running_loop().time()


async def pass_time(seconds):
    """Scripted work: on the jumping clock it takes no real time."""
    await asyncio.sleep(seconds)


class Numbers:
    """A renderer whose text is its ids."""

    has_template = False
    template_source = ""

    def added_tokens_in(self, text):
        return []

    def render(self, messages):
        return " ".join(message["content"] for message in messages)

    def encode(self, text, *_):
        return [int(word) for word in text.split()]

    def decode(self, ids, special):
        return " ".join(map(str, ids))

    def without_special(self, text):
        return text


class Script(SingleTurnAgent):
    """An agent that plays by `function(task, session)`, in this process."""

    def __init__(self, function):
        super().__init__()
        self._function = function

    async def play(self, task, session, worker):
        await self._function(task, session)


async def answer(task, session):
    return await session.chat([{"role": "user", "content": task.prompt}])


class ScriptedEngine:
    """Each token takes `seconds(request)`, and has the version that was loaded when it was made."""

    colocated = False

    def __init__(self, seconds=lambda request: 0):
        self.version, self.seconds, self.running, self.most_running = 0, seconds, 0, 0

    async def generate(self, request):
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            versions = []
            for _ in range(request.sampling.max_new_tokens):
                await pass_time(self.seconds(request))
                versions.append(self.version)
        finally:
            self.running -= 1
        return Turn(request.context, [request.seed % 1000] * len(versions), [-1.0] * len(versions), versions, "stop")


async def parity(completion):
    return int(completion.split()[0]) % 2


def task_at(position):
    return Task(position, {"prompt": str(position)}, str(position))


class Bench:
    """One run's rollout side. `step` stands in for the training loop, and `section` has more of [agent]."""

    def __init__(self, folder, agent=None, reward=parity, engine=None, timeout=600.0, plan=None, section=(), **rollout):
        self.folder, self.engine = Path(folder), engine or ScriptedEngine()
        self.config = RolloutConfig(**{"groups_per_step": 2, "group_size": 2, "max_new_tokens": 2} | rollout)
        self._agent, self._plan = Script(agent or answer), Plan(task_at, **plan or {})
        self._section = AgentConfig(reward=reward, timeout=timeout, **dict(section))
        self._rewards = Rewards(self._section, local=True)
        self.listener = lambda event: None

    def open(self, snapshot=None):
        """Start, or resume from `snapshot` if the folder has an event log."""
        self._files, self.stop_signal = contextlib.ExitStack(), StopSignal()
        offset = snapshot["tape_offset"] if snapshot else 0
        history = event_log.read_events(self.folder, offset) if (self.folder / LOG_FILE).exists() else []
        self.log = self._files.enter_context(event_log.EventLog(self.folder, self.listener))
        self.ledger = Ledger(self.log, self._files.enter_context(Store(self.folder, "train")))
        started = RunStarted(**START_FIELDS)
        self.log.write(started.as_resume(offset, {}) if history else started)
        if history:
            self.ledger.restore(snapshot, history)
        config, self.engine.version = self.config, self.ledger.step
        sampler = Sampler(self.engine, ChatFormat(Numbers()), Sampling(config.max_new_tokens), 100, 10)
        slots = asyncio.Semaphore(config.max_concurrent_episodes)
        runner = GroupRunner(self._agent, sampler, self._rewards, self._section, config.group_size, 0, slots)
        self.scheduler = Scheduler(config, self._plan, runner.play, self.ledger, self.stop_signal, cleanup_seconds=5)

    async def __aenter__(self):
        self.open()
        return self

    async def __aexit__(self, *_):
        await self.scheduler.close()
        self._files.close()

    async def step(self, seconds=0):
        groups = await self.scheduler.next_batch()
        if groups:
            await pass_time(seconds)
            self.engine.version += 1
            self.ledger.train(groups, report=EMPTY_REPORT, seconds=StepSeconds(step=seconds, wait=0, train=seconds))
        return groups
