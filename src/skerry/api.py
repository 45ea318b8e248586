"""What each command does, for the command line and for Python.

Modules that need torch are imported only after the settings and the data have been checked, so that a mistake is
reported at once.
"""

import math
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from skerry.config import Config, loading
from skerry.config.loading import Settings
from skerry.errors import Interrupted, UsageError, system_errors
from skerry.rollout.replay import Recording
from skerry.run.changes import refuse_placeholders
from skerry.run.folder import RunFolder, began_in_format_1
from skerry.run.inputs import Inputs, check_model_folder, make_plan, open_recording
from skerry.run.ownership import locked
from skerry.run.sft_data import SftData
from skerry.run.start import RunStart
from skerry.storage.episode_store import summarize
from skerry.telemetry.console import Console
from skerry.telemetry.episode_metrics import eval_metrics
from skerry.training.distributed import launch
from skerry.workers import garbage_collection
from skerry.workers.device_thread import DeviceThread
from skerry.workers.stop_signal import StopSignal

if TYPE_CHECKING:
    from skerry.run.memory_plan import MemoryPlan
    from skerry.run.model_files import ModelFiles
    from skerry.run.rollout_runner import RolloutRunner


def train(config: Settings) -> Path:
    """Train, or resume an unfinished run, and return the run's folder.

    `config` is a TOML file's path, a dict of the same shape, or a `Config`. Functions may stand in place of names.
    """
    config = _load(config).for_training(supervised=False)
    if launch.is_follower():
        return _follow(config)
    if config.islands.syncer:
        from skerry.islands import link

        link.check(config.islands)
    is_format_1 = began_in_format_1(config)
    inputs = open_recording(config) or Inputs(config, training=True, began_in_format_1=is_format_1)
    return _run(config, inputs, is_format_1)


def sft(config: Settings) -> Path:
    """Train on written replies, or resume doing so, and return the run's folder. `config` is as for `train`."""
    config = _load(config).for_training(supervised=True)
    if config.islands.syncer:
        raise UsageError("islands.syncer is for `skerry train`.")
    if launch.is_follower():
        return _follow(config)
    is_format_1 = began_in_format_1(config)
    return _run(config, SftData(config, is_format_1), is_format_1)


def syncer(config: Settings) -> Path:
    """Serve islands until the last round, or resume doing so, and return the folder. `config` is as for `train`."""
    from skerry.islands import wire

    config = _load(config).for_training(supervised=False)
    wire.token()
    check_model_folder(config.model)
    if not config.rounds:
        raise UsageError("islands.rounds is required: the merges until the run ends.")

    stop_signal = StopSignal()
    with system_errors(), locked(config.output) as ownership, _console(stop_signal) as console:
        with garbage_collection.importing():
            from skerry.run.syncer_run import SyncerRun

        SyncerRun(config, ownership, console, stop_signal).run()
        return ownership.path


def evaluate(config: Settings) -> dict[str, float]:
    """Score `model` on `data.eval`, and return the `eval/` metrics. It writes no files."""
    config = _load(config)
    inputs = Inputs(config, training=False)
    threshold = config.agent.success_threshold

    async def score(runner: RolloutRunner, _: ModelFiles, console: Console) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name in inputs.eval_sets:
            groups, notice = await runner.evaluate(name, 0, summarize, console.status)
            metrics |= eval_metrics(name, groups, threshold)
            if notice:
                console.say(notice)
        return metrics

    return _with_rollout_runner(config, inputs, score)


def check(config: Settings) -> None:
    """Print a rendered prompt, one real group, the prompts' lengths and the memory to expect. It writes no files."""
    config = _load(config).for_training(supervised=False)
    inputs = Inputs(config, training=True)
    make_plan(config, inputs.train_sets)  # for the mistakes that it finds
    with garbage_collection.importing():
        from skerry.algorithms.algorithm import Algorithm
        from skerry.run.check import Check

    Algorithm(config.algorithm)  # likewise

    async def report(runner: RolloutRunner, files: ModelFiles, console: Console) -> None:
        console.status("sampling one group")
        checked = Check(config, inputs, files)
        try:
            await checked.run(runner)
        finally:
            console.close()
            output = Console(live=False, stderr=False)
            for text, style in checked.lines:
                output.say(text, style)

    _with_rollout_runner(config, inputs, report)


def plan(
    config: Settings, gpu_memory: float | None = None, gpus: int | None = None, tokens: int | None = None
) -> MemoryPlan:
    """Whether the job fits on `gpus` GPUs of `gpu_memory` GiB, or else on this machine, and what would make it fit.

    `tokens` is the length of the longest sequence. It reads the model's config alone, and needs no GPU.
    """
    for name, value in {"--gpu-memory": gpu_memory, "--gpus": gpus, "--tokens": tokens}.items():
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{name} must be a number above 0.")
    config = _load(config).for_training(supervised=False)
    check_model_folder(config.model)
    with garbage_collection.importing():
        from skerry.run.memory_plan import Planner

    return Planner(config, gpu_memory, gpus, tokens).plan()


def _load(settings: Settings) -> Config:
    config = loading.load(settings)
    refuse_placeholders(config)
    return config


def _console(stop_signal: StopSignal, live: bool = True) -> Console:
    """The console of a run, which saves and stops once nobody reads its output any more, as after `| head`."""
    return Console(live, on_closed_pipe=lambda: stop_signal.set(Interrupted(signal.SIGPIPE)))


def _follow(config: Config) -> Path:
    """Be one of torchrun's later ranks. Only the first runs the loop."""
    launch.follow(config.trainer)
    return Path(config.output or "")


def _run(config: Config, inputs: Inputs | SftData | Recording, is_format_1: bool) -> Path:
    if isinstance(inputs, Recording):
        tasks = None
        steps = min(config.steps or inputs.steps, inputs.steps)
    else:
        tasks, steps = make_plan(config, inputs.train_sets)

    stop_signal = StopSignal()
    with system_errors(), locked(config.output) as ownership, _console(stop_signal, live=not config.debug) as console:
        folder = RunFolder(ownership, RunStart(config, inputs, is_format_1), tasks, steps)
        if folder.is_finished:
            console.say(f"{folder.path} is finished. Raise steps or epochs to extend it, or set another output.")
            launch.dismiss(config.trainer)
            return folder.path

        with garbage_collection.importing():
            from skerry.run.training_run import TrainingRun

        run = TrainingRun(folder, inputs, console, stop_signal)
        device = DeviceThread()
        device.run(run.train(device), stop_signal)
        return folder.path


def _with_rollout_runner[Result](
    config: Config, inputs: Inputs, work: Callable[[RolloutRunner, ModelFiles, Console], Awaitable[Result]]
) -> Result:
    """Start the engine and the agents, without a trainer, and do `work` with them."""
    with garbage_collection.importing():
        from skerry.run.engines import RunContext
        from skerry.run.model_files import ModelFiles
        from skerry.run.rollout_runner import RolloutRunner

    files = ModelFiles(config, inputs.has_images)
    runner = RolloutRunner(config, inputs, files)
    device = DeviceThread()
    stop_signal = StopSignal()

    async def start_and_work() -> Result:
        async with AsyncExitStack() as stack:
            context = RunContext(stack, device, stop_signal, console.say)
            await runner.start_agents(context)
            await runner.start_engine(context)
            return await work(runner, files, console)

    with Console(live=not config.debug) as console:
        return device.run(stop_signal.guard(start_and_work()), stop_signal)
