"""`skerry syncer`: starts or resumes the syncer in its folder, and exports the pool's model at the end."""

import asyncio
from concurrent.futures import Executor
from contextlib import AsyncExitStack, closing

from skerry import __version__
from skerry.config import Config, loading
from skerry.errors import UsageError
from skerry.islands import routes, wire
from skerry.islands.merge import GlobalWeights
from skerry.islands.syncer import Syncer
from skerry.models.builder import build_model
from skerry.models.loading import load_config
from skerry.run import changes, format_1
from skerry.run.folder import already_finished, earlier_settings, write_settings
from skerry.run.inputs import Inputs
from skerry.run.island_setup import shared_settings
from skerry.run.model_files import ModelFiles
from skerry.run.ownership import Ownership
from skerry.run.run_log import RunLog
from skerry.run.start import fixed_weights, refuse_changes
from skerry.run.tracking import track
from skerry.storage import event_log
from skerry.storage.atomic import atomic_folder
from skerry.storage.event_lines import FORMAT
from skerry.storage.event_log import EventLog
from skerry.storage.event_reader import LOG_FILE
from skerry.storage.events import Notice, RunFinished, RunStarted
from skerry.telemetry.console import Console
from skerry.training.export import export_adapter, export_model
from skerry.workers import allocator
from skerry.workers.device_thread import DeviceThread
from skerry.workers.stop_signal import StopSignal

# Of the settings that a pool shares, those that a syncer's resume may not change, besides the weights.
FIXED_SETTINGS = ("seed", "data.shuffle", "data.holdout", "vision", "trainer.freeze_router")


class SyncerRun:
    """One start of a syncer. Making it reads the folder, and refuses settings that would corrupt the pool."""

    def __init__(self, config: Config, ownership: Ownership, console: Console, stop_signal: StopSignal) -> None:
        self._config = config
        self._ownership = ownership
        self._folder = ownership.path
        self._console = console
        self._stop_signal = stop_signal

        self._history = event_log.read_events(self._folder) if event_log.is_run(str(self._folder)) else []
        self._last_start = event_log.latest_start(self._history) if self._history else None
        self._settings = changes.flatten(loading.plain(config))
        self._changes = changes.compare(earlier_settings(self._folder, self._last_start), self._settings)

        weights = fixed_weights(config)
        self._shared = shared_settings(config, weights)
        self._fixed = {"command": "syncer"} | {key: self._shared[key] for key in FIXED_SETTINGS} | weights
        self._fixed.pop("critic.model", None)  # each island has a critic of its own
        self._refuse_changes()

    def run(self) -> None:
        """Serve until the last round."""
        if self._is_finished():
            self._console.say(f"{self._folder} is finished. Raise islands.rounds to extend it, or set another output.")
            return

        # It never runs the model, so it needs no GPU, and exact weights cost it nothing.
        allocator.tune_memory()
        on_cpu = self._config.model_copy(update={"device": "cpu", "precision": "fp32"})
        self._files = ModelFiles(on_cpu, _has_images(self._config))
        self._model = build_model(self._files.spec.for_training(self._config.trainer))
        weights = GlobalWeights(dict(self._model.weights()), self._config.islands, self._folder)

        device = DeviceThread()
        with closing(RunLog(self._folder, [])) as run_log, EventLog(self._folder, self._console, run_log) as log:
            self._ownership.hold(LOG_FILE)
            device.run(self._stop_signal.guard(self._serve(weights, log, device)), self._stop_signal)
        self._console.say(f"Finished. The model is in {self._folder / 'model'}")

    def _refuse_changes(self) -> None:
        if self._last_start is None:
            return
        before = self._last_start.fixed
        if self._last_start.format == 1:
            old_settings = format_1.read_settings(self._folder)
            before = format_1.upgrade_fixed(before, old_settings, self._config, self._fixed, data=[])
        refuse_changes(before, self._fixed, self._folder)

    def _is_finished(self) -> bool:
        """Whether all rounds are done. It raises if they were done with other settings."""
        last = self._history[-1] if self._history else None
        if not isinstance(last, RunFinished) or last.steps < self._config.rounds:
            return False
        if differences := changes.that_matter(self._changes, self._config, self._last_start):
            raise already_finished(self._folder, differences, "islands.rounds")
        return True

    async def _serve(self, weights: GlobalWeights, log: EventLog, device: Executor) -> None:
        config = self._config
        async with AsyncExitStack() as stack:
            syncer = Syncer(config.islands, config.rounds, self._shared, weights, log, device)
            self._ownership.watch(stack, self._stop_signal)
            await syncer.restore(self._history)
            url = await routes.serve(syncer, config.islands, wire.token(), stack, self._stop_signal)
            self._record_start(log, syncer.round, url)
            track(config.trackers, self._folder, stack, self._console.say)
            self._console.say(
                f"Listening on {url}. Start islands with --islands.syncer URL --islands.name NAME --output FOLDER"
            )

            await syncer.run()
            await asyncio.wrap_future(device.submit(self._export))
            log.write(RunFinished(step=config.rounds, steps=config.rounds))

    def _record_start(self, log: EventLog, round: int, url: str) -> None:
        started = RunStarted(
            format=FORMAT,
            skerry=__version__,
            step=round,
            steps=self._config.rounds,
            success_threshold=self._config.agent.success_threshold,
            fixed=self._fixed,
            settings=self._settings,
            url=url,
            log_offset=log.size,
        )
        log.write(started.as_resume(log.size, self._changes) if self._history else started)
        write_settings(self._folder, self._config)
        if self._history and self._changes:
            log.write(Notice(text=f"Changed since the last start: {changes.describe(self._changes)}."))

    def _export(self) -> None:
        self._ownership.check()
        if self._model.adapter:
            with atomic_folder(self._folder / "adapter") as target:
                export_adapter(self._model, target, self._files.chat_files)
        with atomic_folder(self._folder / "model") as target:
            export_model(self._model, target, self._files.chat_files, self._config.export_precision)


def _has_images(config: Config) -> bool:
    """Whether the islands' tasks have images. They are read only where that decides how the model is loaded."""
    if config.vision is not None or not hasattr(load_config(config.model), "vision_config"):
        return False
    try:
        return Inputs(config, training=True).has_images
    except UsageError as error:
        raise UsageError(
            f"{error} The syncer reads the tasks only to see if they have images. "
            "To spare it that, set vision to true or false for the whole pool."
        ) from error
