"""Starts the parts of a training run, in order, and hands them to the loop."""

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import AsyncExitStack

import torch

from skerry.algorithms.algorithm import Algorithm
from skerry.engines.protocol import Engine
from skerry.kernels.report import KernelReport
from skerry.rollout.batch_source import BatchSource
from skerry.rollout.replay import Recording, Replay
from skerry.rollout.scheduler import Scheduler
from skerry.run import loop
from skerry.run.best import BestSteps
from skerry.run.chores import Chores
from skerry.run.divergence import Divergence
from skerry.run.engine_sync import EngineSync
from skerry.run.engines import RunContext
from skerry.run.episode_source import EpisodeSource, EvaluationContext
from skerry.run.evaluator import Evaluator
from skerry.run.folder import OpenRun, RunFolder
from skerry.run.inputs import Inputs
from skerry.run.model_files import ModelFiles
from skerry.run.rollout_runner import RolloutRunner, Training
from skerry.run.run_log import RunLog
from skerry.run.saver import Saver
from skerry.run.sft_data import SftData
from skerry.run.sft_source import SftSource
from skerry.run.step_recorder import StepRecorder
from skerry.run.tracking import track
from skerry.storage.atomic import write_atomically
from skerry.storage.event_log import Listener
from skerry.telemetry.console import Console
from skerry.training.client import start_trainer
from skerry.training.models import Specs
from skerry.workers.stop_signal import StopSignal


class TrainingRun:
    """One start of `skerry train` or `skerry sft`. Making it reads the models' files, but not yet their weights."""

    def __init__(
        self, folder: RunFolder, inputs: Inputs | SftData | Recording, console: Console, stop_signal: StopSignal
    ) -> None:
        config = folder.start.config
        self._config = config
        self._folder = folder
        self._inputs = inputs
        self._console = console
        self._stop_signal = stop_signal
        self._files = ModelFiles(config, inputs.has_images)
        self._episodes = self._episode_source()
        folder.check_model(self._files.vocabulary, sees_images=self._files.spec.vision is not None)
        self._algorithm = Algorithm(config.algorithm, config.token_limit)
        self._specs = self._model_specs()

        self._best = BestSteps(folder.start.scoring, folder.history, folder.checkpoints.steps, folder.last_start)
        self._divergence = Divergence(folder.history)
        self._engine: Engine | None = None
        self._run: OpenRun | None = None
        self._early_notices: list[str] = []  # until the event log is open

    async def train(self, device: Executor) -> None:
        """Run to the end. `device` is the thread that does this process's tensor work."""
        async with AsyncExitStack() as stack:
            context = RunContext(stack, device, self._stop_signal, self._notice)
            source, chores = await self._stop_signal.guard(self._start(context))
            engine = EngineSync(self._engine, self._stop_signal)
            recorder = StepRecorder(chores.run.ledger, source, self._folder.ownership, engine.is_colocated)
            try:
                await loop.train(self._config, source, self._algorithm, self._trainer, engine, recorder, chores)
            except Exception as error:
                raise await chores.stop(error) from error.__cause__

    def _episode_source(self) -> EpisodeSource | None:
        if isinstance(self._inputs, Inputs):
            return RolloutRunner(self._config, self._inputs, self._files)
        if isinstance(self._inputs, SftData):
            return SftSource(self._config, self._inputs, self._files)
        advice = "Replay it with the model that made it."
        self._files.check_vocabulary(self._inputs.vocabulary, self._config.replay, advice)
        return None

    def _model_specs(self) -> Specs:
        config, files = self._config, self._files
        teacher = critic = None
        if config.algorithm.teacher:
            teacher = files.companion(config.algorithm.teacher, "algorithm.teacher")
        if config.critic.model:
            critic = files.companion(config.critic.model, "critic.model")
        elif config.algorithm.estimator == "gae":
            critic = files.spec
        return Specs(files.spec, teacher, critic)

    async def _start(self, context: RunContext) -> tuple[BatchSource, Chores]:
        config, folder = self._config, self._folder
        folder.ownership.watch(context.stack, self._stop_signal)
        await self._start_models(context)
        run = self._open_folder(context.stack)

        evaluator = None
        if self._episodes:
            status = self._console.status
            evaluation = EvaluationContext(self._trainer, self._algorithm, run.evaluations.add, status, self._notice)
            evaluator = Evaluator(self._episodes, folder.start.scoring, self._best, run.log, evaluation)
        source = await self._batch_source(run, evaluator)
        context.stack.push_async_callback(source.close)
        await source.start()

        chores = Chores(
            config=config,
            folder=folder,
            run=run,
            episodes=self._episodes,
            evaluator=evaluator,
            saver=Saver(config, folder, run, self._trainer, self._files.chat_files, self._best),
            divergence=self._divergence,
            console=self._console,
            stop_signal=self._stop_signal,
        )
        return source, chores

    async def _start_models(self, context: RunContext) -> None:
        """Start the engine and the trainer, with the weights of the step that the run goes on from."""
        config, step = self._config, self._folder.step
        checkpoint = self._folder.checkpoint.folder if self._folder.checkpoint else None
        runner = self._episodes if isinstance(self._episodes, RolloutRunner) else None
        # A colocated engine is built on the trainer's weights. Any other claims its cores or its GPUs first.
        is_colocated = config.engine.is_colocated
        if runner:
            await runner.start_agents(context)
        if runner and not is_colocated:
            self._engine = await runner.start_engine(context, Training(checkpoint, step))
        self._trainer = await start_trainer(
            config, self._specs, self._algorithm, checkpoint, context.stack, context.device, self._stop_signal
        )
        if runner and is_colocated:
            self._engine = await runner.start_engine(
                context, Training(checkpoint, step, await self._trainer.matrices())
            )

        for fallback in dict.fromkeys(report.fallback for report in self._trainer.info.kernels.values()):
            if fallback:
                self._notice(f"In the trainer, {fallback}")
        if self._engine and (self._engine.colocated or config.engine.backend != "embedded"):
            # A colocated engine has these values already, but from now on it and the trainer hold them once.
            await self._engine.load(self._trainer.weights(), step)
        await self._trainer.measure_room()
        self._stop_signal.check()

    def _open_folder(self, stack: AsyncExitStack) -> OpenRun:
        """Record this start. Nothing has been written before, so a run that cannot start leaves no trace."""
        config, folder, spec = self._config, self._folder, self._files.spec
        self._console.say(f"Training {config.model} on {spec.device} in {spec.precision}, into {folder.path}")
        self._console.catch_up(folder.history)
        run_log = RunLog(folder.path, self._describe_setup())
        stack.callback(run_log.close)
        listeners: list[Listener] = [self._console, run_log, self._best.feed, self._divergence.feed]
        self._run = stack.enter_context(folder.open(listeners, self._best.former))

        track(config.trackers, folder.path, stack, self._console.say)
        if tokenizer := getattr(self._files.renderer.tokenizer, "backend_tokenizer", None):
            write_atomically(folder.path / "episodes/tokenizer.json", tokenizer.to_str())  # for the dashboard
        for text in self._early_notices:
            self._notice(text)
        return self._run

    async def _batch_source(self, run: OpenRun, evaluator: Evaluator | None) -> BatchSource:
        config, folder, episodes = self._config, self._folder, self._episodes
        if isinstance(self._inputs, Recording):
            return Replay(self._inputs, folder.steps, run.ledger)

        assert episodes is not None
        assert folder.plan is not None
        scheduler = Scheduler(
            config.rollout,
            folder.plan,
            episodes.play_for_training(),
            run.ledger,
            self._stop_signal,
            episodes.cleanup_seconds,
            schedule_steps=folder.steps,
        )
        if not config.islands.syncer:
            return scheduler

        from skerry.run.island_setup import make_island  # only an island waits for these imports

        assert self._engine is not None
        assert evaluator is not None
        return await make_island(folder, run, scheduler, self._trainer, self._engine, evaluator, self._stop_signal)

    def _notice(self, text: str) -> None:
        if self._run is None:
            self._early_notices.append(text)
        else:
            self._run.ledger.notice(text)

    def _describe_setup(self) -> Iterator[str]:
        """The lines for run.log."""
        spec = self._files.spec
        hardware = (
            torch.backends.cpu.get_cpu_capability() if spec.device == "cpu" else torch.cuda.get_device_name(spec.device)
        )
        yield f'{spec.name} on {spec.device} ({hardware}) in {spec.precision}, with kernels = "{spec.kernels}"'
        reports: dict[str, KernelReport] = {str(name): report for name, report in self._trainer.info.kernels.items()}
        if self._engine:
            reports["engine"] = self._engine.kernel_report
        for name, report in reports.items():
            yield from (f"{name}, {line}" for line in report.lines)
