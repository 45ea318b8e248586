"""What each command does, for the command line and for Python."""

import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from skerry.config import Config, loading
from skerry.config.loading import Settings
from skerry.errors import Interrupted, UsageError, system_errors
from skerry.rollout.replay import Recording
from skerry.rollout.scheduler import Plan
from skerry.run import inputs as checked
from skerry.run.changes import refuse_placeholders
from skerry.run.folder import RunFolder, began_in_format_1
from skerry.run.ownership import locked
from skerry.run.sft_source import SftSource
from skerry.run.start import Start
from skerry.storage.episode_store import summarize
from skerry.telemetry.console import Console
from skerry.telemetry.metrics import eval_metrics
from skerry.training.distributed import rank_group
from skerry.workers import garbage_collection
from skerry.workers.device_thread import DeviceThread
from skerry.workers.stop_signal import StopSignal

if TYPE_CHECKING:
    from skerry.run.model_files import ModelFiles
    from skerry.run.rollout_runner import RolloutRunner

T = TypeVar("T")


def train(config: Settings) -> Path:
    """Train, or resume an unfinished run, and return the run's folder.

    `config` is a TOML file's path, a dict of the same shape, or a `Config`. Functions may stand in place of names.
    """
    config = _load(config).for_training(supervised=False)
    if config.islands.syncer and not rank_group.is_follower():
        from skerry.islands import link

        link.check(config.islands)
    if folder := _follow(config):
        return folder
    is_older = began_in_format_1(config)
    return _run(config, checked.recording(config) or checked.Inputs(config, True, is_older), is_older)


def sft(config: Settings) -> Path:
    """Train on written replies, or resume doing so, and return the run's folder. `config` is as for `train`."""
    config = _load(config).for_training(supervised=True)
    if config.islands.syncer:
        raise UsageError("islands.syncer is for `skerry train`.")
    if folder := _follow(config):
        return folder
    is_older = began_in_format_1(config)
    return _run(config, SftSource(config, is_older), is_older)


def syncer(config: Settings) -> Path:
    """Serve islands until the last round, or resume doing so, and return the folder. `config` is as for `train`."""
    from skerry.islands import wire

    config = _load(config).for_training(supervised=False)
    wire.token()
    checked.check_model_folder(config.model)
    if not config.rounds:
        raise UsageError("islands.rounds is required: the merges until the run ends.")
    stop_signal = StopSignal()
    with system_errors(), locked(config.output) as ownership, _console(stop_signal) as console:
        with garbage_collection.importing():
            from skerry.run.pool import run_syncer

        run_syncer(config, ownership, console, stop_signal)
        return ownership.path


def _load(settings: Settings) -> Config:
    config = loading.load(settings)
    refuse_placeholders(config)
    return config


def _console(stop_signal: StopSignal, live: bool = True) -> Console:
    """A run whose output nobody reads any more, as after `| head`, saves and stops."""
    return Console(live, on_closed_pipe=lambda: stop_signal.set(Interrupted(signal.SIGPIPE)))


def _follow(config: Config) -> Path | None:
    """Under torchrun only the first rank runs the loop."""
    if not rank_group.is_follower():
        return None
    rank_group.follow(config.trainer)
    return Path(config.output or "")


def _run(config: Config, inputs: checked.Inputs | SftSource | Recording, is_older: bool) -> Path:
    if isinstance(inputs, Recording):
        plan, steps = None, min(config.steps or inputs.steps, inputs.steps)
    else:
        plan, steps = checked.plan(config, inputs.train_sets)
    stop_signal = StopSignal()
    with system_errors(), locked(config.output) as ownership, _console(stop_signal, live=not config.debug) as console:
        folder = RunFolder(ownership, Start(config, inputs, is_older), plan, steps)
        if folder.is_finished:
            console.say(f"{folder.path} is finished. Raise steps or epochs to extend it, or set another output.")
            rank_group.dismiss(config.trainer)
            return folder.path
        # Imported only now, so that a mistake above is reported without the wait for torch.
        with garbage_collection.importing():
            from skerry.run import loop
            from skerry.run.model_files import ModelFiles
            from skerry.run.rollout_runner import RolloutRunner
            from skerry.run.training_run import TrainingRun

        files, device = ModelFiles(config, inputs.has_images), DeviceThread()
        source: tuple[RolloutRunner | SftSource, Plan] | Recording
        if isinstance(inputs, Recording):
            files.check_vocabulary(inputs.vocabulary, config.replay, "Replay it with the model that made it.")
            source = inputs
        elif isinstance(inputs, SftSource):
            assert plan is not None
            inputs.prepare(files)
            source = inputs, plan
        else:
            assert plan is not None
            source = RolloutRunner(config, inputs, files), plan
        run = TrainingRun(config, folder, files, source, console, stop_signal)

        async def main() -> None:
            async with AsyncExitStack() as stack:
                await stop_signal.guard(run.start(stack, device))
                await loop.train(run)

        device.run(main(), stop_signal)
        return folder.path


def evaluate(config: Settings) -> dict[str, float]:
    """Score `model` on `data.eval`, and return the `eval/` metrics. Nothing is written."""
    config = _load(config)
    inputs, threshold = checked.Inputs(config, training=False), config.agent.success_threshold

    async def score(actor: "RolloutRunner", _: object, console: Console) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name in inputs.eval_sets:
            groups, notice = await actor.evaluate(name, 0, summarize, console.status)
            metrics |= eval_metrics(name, groups, threshold)
            if notice:
                console.say(notice)
        return metrics

    return _with_actor(config, inputs, score)


def check(config: Settings) -> None:
    """Print a rendered prompt, one real group, the prompts' lengths and the memory to expect. Nothing is written."""
    config = _load(config).for_training(supervised=False)
    inputs = checked.Inputs(config, training=True)
    checked.plan(config, inputs.train_sets)
    with garbage_collection.importing():
        from skerry.algorithms.algorithm import Algorithm
        from skerry.run.check import check

    Algorithm(config.algorithm)

    async def show(actor: "RolloutRunner", files: "ModelFiles", console: Console) -> None:
        console.status("sampling one group")
        lines: list[tuple[str, ...]] = []
        try:
            await check(config, inputs, files, actor, lambda *line: lines.append(line))
        finally:
            console.close()
            for line in lines:
                Console(live=False, stderr=False).say(*line)

    _with_actor(config, inputs, show)


def _with_actor(
    config: Config, inputs: checked.Inputs, work: Callable[["RolloutRunner", "ModelFiles", Console], Awaitable[T]]
) -> T:
    with garbage_collection.importing():
        from skerry.run.engines import RunContext
        from skerry.run.model_files import ModelFiles
        from skerry.run.rollout_runner import RolloutRunner

    files, device, stop_signal = ModelFiles(config, inputs.has_images), DeviceThread(), StopSignal()
    actor = RolloutRunner(config, inputs, files)

    async def main() -> T:
        async with AsyncExitStack() as stack:
            await actor.start(RunContext(stack, device, stop_signal, console.say))
            return await work(actor, files, console)

    with Console(live=not config.debug) as console:
        return device.run(stop_signal.guard(main()), stop_signal)
