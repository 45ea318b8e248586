"""What each command does, for the command line and for Python."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from skerry import config_file
from skerry.config import Config
from skerry.config_file import Settings
from skerry.errors import UsageError
from skerry.rollout.replay import Recording
from skerry.rollout.scheduler import Plan
from skerry.run import inputs as checked
from skerry.run.folder import claim, locked
from skerry.run.tutor import Tutor
from skerry.runtime import collector
from skerry.runtime.device_thread import DeviceThread
from skerry.runtime.halt import Halt
from skerry.telemetry import tape
from skerry.telemetry.console import Console
from skerry.telemetry.metrics import eval_metrics
from skerry.telemetry.store import summarize
from skerry.training import team

if TYPE_CHECKING:
    from skerry.run.actor import Actor
    from skerry.run.model_files import ModelFiles

T = TypeVar("T")


def train(config: Settings) -> Path:
    """Train, or resume an unfinished run, and return the run's folder.

    `config` is a TOML file's path, a dict of the same shape, or a `Config`. Functions may stand in place of names.
    """
    config = config_file.load(config).for_training(supervised=False)
    if config.islands.syncer and not team.is_follower():
        from skerry.islands import link

        link.check(config.islands)
    return _follow(config) or _run(config, checked.recording(config) or checked.Inputs(config, training=True))


def sft(config: Settings) -> Path:
    """Train on written replies, or resume doing so, and return the run's folder. `config` is as for `train`."""
    config = config_file.load(config).for_training(supervised=True)
    if config.islands.syncer:
        raise UsageError("islands.syncer is for `skerry train`.")
    return _follow(config) or _run(config, Tutor(config))


def syncer(config: Settings) -> Path:
    """Serve islands until the last round, or resume doing so, and return the folder. `config` is as for `train`."""
    from skerry.islands import wire

    config = config_file.load(config).for_training(supervised=False)
    wire.token()
    checked.check_model_folder(config.model)
    if not config.rounds:
        raise UsageError("islands.rounds is required: the merges until the run ends.")
    with locked(config.output) as folder, Console() as console:
        history = tape.read(folder) if tape.is_run(str(folder)) else []
        if history and history[-1]["event"] == "run_finished" and history[-1]["steps"] >= config.rounds:
            console.say(f"{folder} is finished. Raise islands.rounds to extend it, or set another output.")
        else:
            with collector.importing():
                from skerry.run.pool import run_syncer

            run_syncer(config, folder, history, console)
        return folder


def _follow(config: Config) -> Path | None:
    """Under torchrun only the first rank runs the loop."""
    if not team.is_follower():
        return None
    team.follow(config.trainer)
    return Path(config.output or "")


def _run(config: Config, inputs: checked.Inputs | Tutor | Recording) -> Path:
    if isinstance(inputs, Recording):
        steps, fingerprints = min(config.steps or inputs.steps, inputs.steps), []
    else:
        plan, steps = checked.plan(config, inputs.train_sets)
        fingerprints = [tasks.fingerprint for tasks in inputs.train_sets]
    command = "sft" if isinstance(inputs, Tutor) else "train"
    with claim(config, command, fingerprints, steps) as folder, Console(live=not config.debug) as console:
        if folder.is_finished:
            console.say(f"{folder.path} is finished. Raise steps or epochs to extend it, or set another output.")
            team.dismiss(config.trainer)
            return folder.path
        # Imported only now, so that a mistake above is reported without the wait for torch.
        with collector.importing():
            from skerry import loop
            from skerry.run.actor import Actor
            from skerry.run.model_files import ModelFiles
            from skerry.run.training_run import TrainingRun

        files, device = ModelFiles(config, inputs.has_images), DeviceThread()
        source: tuple[Actor | Tutor, Plan] | Recording
        if isinstance(inputs, Recording):
            files.check_vocabulary(inputs.vocabulary, config.replay, "Replay it with the model that made it.")
            source = inputs
        elif isinstance(inputs, Tutor):
            inputs.prepare(files)
            source = inputs, plan
        else:
            source = Actor(config, inputs, files), plan
        run = TrainingRun(config, folder, files, source, console)

        async def main() -> None:
            async with AsyncExitStack() as stack:
                await run.halt.guard(run.start(stack, device))
                await loop.train(run)

        device.run(main(), run.halt)
        return folder.path


def evaluate(config: Settings) -> dict[str, float]:
    """Score `model` on `data.eval`, and return the `eval/` metrics. Nothing is written."""
    config = config_file.load(config)
    inputs, threshold = checked.Inputs(config, training=False), config.agent.success_threshold

    async def score(actor: "Actor", _: object, console: Console) -> dict[str, float]:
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
    config = config_file.load(config).for_training(supervised=False)
    inputs = checked.Inputs(config, training=True)
    checked.plan(config, inputs.train_sets)
    with collector.importing():
        from skerry.algorithms.algorithm import Algorithm
        from skerry.run.check import check

    Algorithm(config.algorithm)

    async def show(actor: "Actor", files: "ModelFiles", console: Console) -> None:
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
    config: Config, inputs: checked.Inputs, work: Callable[["Actor", "ModelFiles", Console], Awaitable[T]]
) -> T:
    with collector.importing():
        from skerry.run.actor import Actor
        from skerry.run.engines import Stage
        from skerry.run.model_files import ModelFiles

    files, device, halt = ModelFiles(config, inputs.has_images), DeviceThread(), Halt()
    actor = Actor(config, inputs, files)

    async def main() -> T:
        async with AsyncExitStack() as stack:
            await actor.start(Stage(stack, device, halt, console.say))
            return await work(actor, files, console)

    with Console(live=not config.debug) as console:
        return device.run(halt.guard(main()), halt)
