"""The parts of a training run, and its chores between steps: evaluation, checkpoints and the export."""

import contextlib
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skerry.algorithms.algorithm import Algorithm
from skerry.config import Config
from skerry.engines.protocol import Engine
from skerry.errors import Interrupted, RunError, SkerryError, explain
from skerry.records import Group
from skerry.rollout.replay import Recording, Replay
from skerry.rollout.scheduler import Plan, Scheduler
from skerry.run.best import BestSteps
from skerry.run.divergence import Divergence
from skerry.run.engines import RunContext
from skerry.run.folder import RunFolder
from skerry.run.model_files import ModelFiles
from skerry.run.rollout_runner import RolloutRunner
from skerry.run.sft_source import SftSource
from skerry.run.tracking import track
from skerry.storage import event_log
from skerry.storage.atomic import atomic_folder, write_atomically
from skerry.storage.event_log import Event
from skerry.telemetry.console import Console
from skerry.training.client import start_trainer
from skerry.training.export import Chat
from skerry.training.models import Specs
from skerry.training.optimizer import LearningRates, learning_rates
from skerry.training.step import total_logprob
from skerry.workers.stop_signal import StopSignal

if TYPE_CHECKING:
    from skerry.islands.island import Island


class TrainingRun:
    """`source` is an actor or a tutor with its plan, or a recording to replay."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        files: ModelFiles,
        source: tuple[RolloutRunner | SftSource, Plan] | Recording,
        console: Console,
        stop_signal: StopSignal,
    ) -> None:
        self.config, self.steps, self.stop_signal = config, folder.steps, stop_signal
        self.ownership = folder.ownership
        folder.check_model(files.vocabulary, files.spec.vision is not None)
        self._folder, self._files, self._source, self._console = folder, files, source, console
        self._side = side = None if isinstance(source, Recording) else source[0]
        self._actor, self._eval_sets = (
            side if isinstance(side, RolloutRunner) else None,
            list(side.eval_sets if side else ()),
        )
        self.engine: Engine | None = None
        self.island: Island | None = None
        self.algorithm = Algorithm(config.algorithm, config.token_limit)
        teacher, critic = config.algorithm.teacher, config.critic.model
        own_critic = files.spec if config.algorithm.estimator == "gae" else None
        self._specs = Specs(
            files.spec,
            files.companion(teacher, "algorithm.teacher") if teacher else None,
            files.companion(critic, "critic.model") if critic else own_critic,
        )
        self._early_notices: list[str] = []  # until there is a tape
        self._notice: Callable[[str], None] = self._early_notices.append
        self._chat = Chat(files.renderer.tokenizer, config.chat_template_kwargs)
        self._scoring = folder.start.scoring
        self._best = BestSteps(self._scoring, folder.history, self._saved_steps(), folder.last_start)
        self._rescored_step: int | None = None  # an island's, whose weights have changed since its evaluation
        self.divergence = Divergence()
        for event in folder.history:
            self.divergence.feed(event)

    async def start(self, stack: AsyncExitStack, device: Executor) -> None:
        config, folder, spec = self.config, self._folder, self._files.spec
        stage = RunContext(stack, device, self.stop_signal, lambda text: self._notice(text))
        self.ownership.watch(stack, self.stop_signal)
        if self._actor:
            await self._actor.start(stage, True, folder.checkpoint.folder if folder.checkpoint else None, folder.step)
            self.engine = self._actor.engine
        saved = folder.checkpoint.folder if folder.checkpoint else None
        self.trainer = await start_trainer(config, self._specs, self.algorithm, saved, stack, device, self.stop_signal)
        if self.engine and (self.engine.colocated or config.engine.backend != "embedded"):
            # A colocated engine has these values already, but from now on it and the trainer hold them once.
            await self.engine.load(self.trainer.weights(frozen_too=True), folder.step)
        self.stop_signal.check()
        self._console.say(f"Training {config.model} on {spec.device} in {spec.precision}, into {folder.path}")
        facts = {"former_best": self._best.former} if self._best.former else {}
        self.tape, self.ledger, self._evaluations = stack.enter_context(folder.open(self._console, facts))
        track(config.trackers, folder.path, stack, self._console.say)
        if tokenizer := getattr(self._files.renderer.tokenizer, "backend_tokenizer", None):
            write_atomically(folder.path / "episodes/tokenizer.json", tokenizer.to_str())  # to show tokens by
        self._notice = self.ledger.notice
        for notice in self._early_notices:
            self._notice(notice)
        self.rollouts: Scheduler | Replay | Island
        if isinstance(self._source, Recording):
            self.rollouts = Replay(self._source, self.steps, self.ledger)
        else:
            side, plan = self._source
            play = side.training_player() if isinstance(side, RolloutRunner) else side.play
            # An environment's step is interrupted first, and then it is closed.
            cleanup = 2 * max(cast.config.cleanup_seconds for cast in self._actor.casts) if self._actor else 0
            self.rollouts = Scheduler(config.rollout, plan, play, self.ledger, self.stop_signal, cleanup)
            if config.islands.syncer:
                self.rollouts = self.island = await self._as_island(self.rollouts)
        stack.push_async_callback(self.rollouts.close)
        if self.island:
            await self.island.join()

    def learning_rates(self) -> LearningRates:
        """Of the next step."""
        return learning_rates(
            self.config, *self.island.progress() if self.island else (self.ledger.step + 1, self.steps)
        )

    async def between_steps(self, last: bool = False) -> None:
        """Evaluate and save, if either is due."""
        step, config = self.ledger.step, self.config
        self.divergence.check(last)
        for cast in self._actor.casts if self._actor else ():
            cast.rewards.trainer_state = {"global_step": step, "max_steps": self.steps}
        if last or not step or (config.eval.every and step % config.eval.every == 0):
            await self.stop_signal.guard(self._evaluate(step))
        saved = self._saved_steps()
        is_best = config.checkpoint.keep_best and self._best.is_best(step, saved)
        is_due = config.checkpoint.every and step % config.checkpoint.every == 0
        if last or ((is_best or is_due) and step not in saved):
            await self.checkpoint()

    async def checkpoint(self) -> None:
        step, checkpoints, config = self.ledger.step, self._folder.checkpoints, self.config.checkpoint
        self.ownership.check()
        if not step or not await self.trainer.is_between_steps():
            return
        self._console.status("saving")
        try:
            self._evaluations.sync()
            with checkpoints.writing(step, self._best.score(step), self._folder.snapshot(self.ledger)) as folder:
                if folder is not None:
                    await self.trainer.save_checkpoint(folder, self._chat)
                self.ownership.check()
        except Exception as error:
            raise RunError(
                f"The checkpoint of step {step} could not be written; earlier ones are whole. {explain(error)}"
            ) from error
        self.tape.write("checkpoint_saved", step=step)
        checkpoints.prune(config.keep, self._best.to_keep(self._saved_steps()) if config.keep_best else ())

    async def stop(self, cause: Exception) -> Exception:
        """Save the steps so far and the groups that wait. Returns the error to raise, which says if steps are lost."""
        problems = [] if isinstance(cause, Interrupted) else [explain(cause)]
        try:
            await self.checkpoint()
        except (SkerryError, OSError) as error:
            if explain(error) not in problems:
                problems.append(explain(error))
        with contextlib.suppress(OSError):
            self.tape.write("run_stopped", cause=" ".join(problems) or str(cause))
        self.ownership.check()
        saved = max(self._saved_steps(), default=0)
        if saved == self.ledger.step or self.island:  # an island goes on from the pool's weights
            return cause
        resume = f"A resume starts after step {saved}" if saved else "A resume starts from the beginning, at step 0"
        outlook = f"{resume}, and this start had reached step {self.ledger.step}."
        if not isinstance(cause, SkerryError | OSError):  # a fault, whose traceback is needed
            cause.add_note(outlook)
            return cause
        return RunError(" ".join([*problems, outlook]))

    async def finish(self) -> None:
        config, target = self.config, self._folder.path / "model"
        if config.lora.is_on:
            await self._publish(target.with_name("adapter"), self.trainer.save_policy)
        await self._publish(target, lambda folder: self.trainer.export(folder, self._chat, config.export_precision))
        self.tape.write("run_finished", step=self.ledger.step, steps=self.steps)
        self._console.say(f"Finished. The model is in {target}")

    async def _publish(self, target: Path, write: Callable[[Path], Awaitable[None]]) -> None:
        self.ownership.check()
        with atomic_folder(target) as folder:
            await write(folder)
            self.ownership.check()

    def carry_over(self, groups: list[Group]) -> dict[str, Any]:
        """Called as the trainer starts, since only then is it known whether rollouts really overlap it."""
        version = self.ledger.step
        carried = [episode for group in groups if group.version < version for episode in group.usable]
        placement = "colocated" if self.engine is None or self.engine.colocated else "partitioned"
        return dict(
            execution_mode=f"{placement}-{'overlap' if self.rollouts.is_busy else 'serial'}",
            carried_groups=sum(group.version < version for group in groups),
            carried_episodes=len(carried),
            carried_tokens=sum(episode.action_tokens for episode in carried),
            older_version_tokens=sum(v < version for e in carried for turn in e.turns for v in turn.versions),
            stale_dropped_groups=self.rollouts.stale_drops,
        )

    async def _as_island(self, scheduler: Scheduler) -> "Island":
        from skerry.islands import wire
        from skerry.islands.base_weights import BaseWeights
        from skerry.islands.island import Island
        from skerry.run.pool import shared_settings

        config, engine, first = self.config, self.engine, event_log.first_event(self._folder.path)
        assert engine is not None
        hello = wire.Join(
            name=config.islands.name or "",
            island=f"{config.islands.name}@{first['time']}",
            groups=config.rollout.groups_per_step * config.islands.sync_every,
            settings=shared_settings(config, self._folder.start.fixed),
            data=self._folder.start.fixed["data.train"],
        )

        async def resume() -> None:
            step = self.ledger.step
            self._rescored_step = step
            await engine.load(self.trainer.weights(), step)

        return Island(
            config,
            hello,
            scheduler,
            self.ledger,
            self.tape,
            await self.trainer.attach(BaseWeights),
            self.stop_signal,
            engine.yield_device,
            resume,
        )

    async def _evaluate(self, step: int) -> None:
        for name in self._eval_sets:
            if self._best.has_score(step, name) and step != self._rescored_step:
                continue
            event: Event = {"version": step, "set": name, "scoring": self._scoring[name]}
            if isinstance(self._side, SftSource):
                event |= await self._side.measure_loss(name, self._logprob, self._console.status)
            elif self._side:
                event |= await self._sample(self._side, name, step)
            self.tape.write(**event)
            self._best.feed(event)
        self._rescored_step = None

    async def _logprob(self, groups: list[Group]) -> float:
        return await total_logprob(self.trainer, self.algorithm.build_batch(groups))

    async def _sample(self, actor: RolloutRunner, name: str, step: int) -> Event:
        groups, notice = await actor.evaluate(name, step, self._evaluations.add, self._console.status)
        if notice:
            self.ledger.notice(notice)
        # What it left in the cache would change the next step's rounding, which a resume could not repeat.
        await actor.engine.load(None, step)
        return {"event": "evaluated", "groups": groups}

    def _saved_steps(self) -> list[int]:
        return [checkpoint.step for checkpoint in self._folder.checkpoints.whole]
