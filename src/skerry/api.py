"""`skerry.train` and `skerry.evaluate`."""

from contextlib import AsyncExitStack
from pathlib import Path

from skerry import config_file
from skerry.config_file import Settings
from skerry.run import inputs as checked
from skerry.run.folder import claim
from skerry.runtime.device_thread import DeviceThread
from skerry.runtime.halt import Halt
from skerry.telemetry.console import Console
from skerry.telemetry.metrics import eval_metrics
from skerry.telemetry.store import summarize


def train(config: Settings) -> Path:
    """Train, or resume an unfinished run, and return the run's folder.

    `config` is a TOML file's path, a dict of the same shape, or a `Config`. Functions may stand in place of names.
    """
    config = config_file.load(config)
    if recording := checked.recording(config):
        steps, fingerprints = min(config.steps or recording.steps, recording.steps), []
    else:
        inputs = checked.Inputs(config, training=True)
        plan, steps = inputs.plan()
        fingerprints = [tasks.fingerprint for tasks in inputs.train_sets]
    with claim(config, fingerprints, steps) as folder, Console(live=not config.debug) as console:
        if folder.is_finished:
            console.say(f"{folder.path} is finished. Raise steps or epochs to extend it, or set another output.")
            return folder.path
        # Imported only now, so that a mistake above is reported without the wait for torch.
        from skerry import loop
        from skerry.run.actor import Actor, ModelFiles
        from skerry.run.training_run import TrainingRun

        files, device = ModelFiles(config, recording.has_images if recording else inputs.has_images), DeviceThread()
        run = TrainingRun(config, folder, files, recording or (Actor(config, inputs, files), plan), console)

        async def main() -> None:
            async with AsyncExitStack() as stack:
                await run.halt.guard(run.start(stack, device))
                await loop.train(run)

        device.run(main(), run.halt)
        return folder.path


def evaluate(config: Settings) -> dict[str, float]:
    """Score `model` on `data.eval`, and return the `eval/` metrics. Nothing is written."""
    config = config_file.load(config)
    inputs = checked.Inputs(config, training=False)
    from skerry.run.actor import Actor, ModelFiles

    actor, device, halt = Actor(config, inputs, ModelFiles(config, inputs.has_images)), DeviceThread(), Halt()

    async def main() -> dict[str, float]:
        metrics: dict[str, float] = {}
        async with AsyncExitStack() as stack:
            if notice := await actor.start(stack, device, halt, config.model, 0):
                console.say(notice)
            for name in inputs.eval_sets:
                groups, notice = await actor.evaluate(name, 0, summarize, console.status)
                metrics |= eval_metrics(name, groups, config.agent.success_threshold)
                if notice:
                    console.say(notice)
        return metrics

    with Console(live=not config.debug) as console:
        return device.run(halt.guard(main()), halt)
