"""The parts of a training run, and its chores between steps: evaluation, checkpoints and the export."""

import statistics
from concurrent.futures import Executor
from contextlib import AsyncExitStack
from typing import Any

from skerry.config import Config
from skerry.engines.protocol import Engine
from skerry.errors import RunError
from skerry.records import Group
from skerry.rollout.replay import Recording, Replay
from skerry.rollout.scheduler import Plan, Scheduler
from skerry.run.actor import Actor, ModelFiles
from skerry.run.folder import RunFolder
from skerry.runtime.halt import Halt
from skerry.runtime.hosts import ThreadHost
from skerry.telemetry.console import Console
from skerry.telemetry.metrics import eval_metrics
from skerry.training.checkpoints import atomic_folder
from skerry.training.trainer import Trainer


class TrainingRun:
    """`source` is an actor with its plan, or a recording to replay."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        files: ModelFiles,
        source: tuple[Actor, Plan] | Recording,
        console: Console,
    ) -> None:
        self.config, self.steps, self.halt = config, folder.steps, Halt()
        self._folder, self._files, self._source, self._console = folder, files, source, console
        self._actor = None if isinstance(source, Recording) else source[0]
        self.engine: Engine | None = None
        evaluations = [event for event in folder.history if event["event"] == "evaluated"]
        self._scores = {(event["version"], event["set"]): self._mean_reward(event["groups"]) for event in evaluations}

    async def start(self, stack: AsyncExitStack, device: Executor) -> None:
        config, folder, spec = self.config, self._folder, self._files.spec
        saved = folder.checkpoint
        notice = None
        if self._actor:
            weights, version = (str(saved.folder), saved.step) if saved else (spec.name, 0)
            notice = await self._actor.start(stack, device, self.halt, weights, version)
            self.engine = self._actor.engine
        sections = (config.trainer, config.algorithm, config.optimizer, config.rollout.temperature)
        self.trainer = await ThreadHost.start(device, Trainer, spec, *sections, saved and saved.folder)
        stack.push_async_callback(self.trainer.close)
        if self.engine and self.engine.colocated:
            # The same values, but from now on the two hold them once.
            await self.engine.load(await self.trainer.call("weights"), saved.step if saved else 0)
        self.halt.check()
        self._console.say(f"Training {config.model} on {spec.device} in {spec.precision}, into {folder.path}")
        self.tape, self.ledger, self._evaluations = stack.enter_context(folder.open(self._console))
        if notice:
            self.ledger.notice(notice)
        self.rollouts: Scheduler | Replay
        if isinstance(self._source, Recording):
            self.rollouts = Replay(self._source, self.steps, self.ledger)
        else:
            actor, plan = self._source
            # An environment's step is interrupted first, and then it is closed.
            cleanup = 2 * max(cast.config.cleanup_seconds for cast in actor.casts)
            self.rollouts = Scheduler(config.rollout, plan, actor.training_player(), self.ledger, self.halt, cleanup)
        stack.push_async_callback(self.rollouts.close)

    async def between_steps(self, last: bool = False) -> None:
        """Evaluate and save, if either is due."""
        step, config = self.ledger.step, self.config
        for cast in self._actor.casts if self._actor else ():
            cast.rewards.trainer_state = {"global_step": step, "max_steps": self.steps}
        if last or not step or (config.eval.every and step % config.eval.every == 0):
            await self.halt.guard(self._evaluate(step))
        score, best, newest = self._score(step), self._folder.checkpoints.best, self._folder.checkpoints.newest
        is_best = config.checkpoint.keep_best and score is not None and (not best or score > (best.score or 0))
        is_due = (
            config.checkpoint.every and step % config.checkpoint.every == 0 and not (newest and newest.step == step)
        )
        if last or is_best or is_due:
            await self.checkpoint()

    async def checkpoint(self) -> None:
        step, checkpoints = self.ledger.step, self._folder.checkpoints
        if not step or not await self.trainer.call("is_between_steps"):
            return
        self._console.status("saving")
        try:
            self._evaluations.sync()
            with checkpoints.writing(step, self._score(step), self.ledger.snapshot()) as folder:
                if folder is not None:
                    await self.trainer.call(
                        "save", folder, self._files.renderer.tokenizer, self.config.chat_template_kwargs
                    )
        except Exception as error:
            raise RunError(
                f"The checkpoint of step {step} could not be written; earlier ones are whole. {error}"
            ) from error
        self.tape.write("checkpoint_saved", step=step)
        checkpoints.prune(self.config.checkpoint.keep, self.config.checkpoint.keep_best)

    async def finish(self) -> None:
        config, target = self.config, self._folder.path / "model"
        tokenizer = self._files.renderer.tokenizer
        with atomic_folder(target) as folder:
            await self.trainer.call("export", folder, tokenizer, config.chat_template_kwargs, config.export_precision)
        self.tape.write("run_finished", step=self.ledger.step, steps=self.steps)
        self._console.say(f"Finished. The model is in {target}")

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

    async def _evaluate(self, step: int) -> None:
        actor = self._actor
        for name in actor.eval_sets if actor else ():
            if actor and (step, name) not in self._scores:
                groups, notice = await actor.evaluate(name, step, self._evaluations.add, self._console.status)
                if notice:
                    self.ledger.notice(notice)
                self.tape.write("evaluated", version=step, set=name, groups=groups)
                self._scores[step, name] = self._mean_reward(groups)
                # What it left in the cache would change the next step's rounding, which a resume could not repeat.
                await actor.engine.load((), step)

    def _score(self, step: int) -> float | None:
        scores = [self._scores.get((step, name)) for name in (self._actor.eval_sets if self._actor else ())]
        return statistics.fmean(s for s in scores if s is not None) if scores and None not in scores else None

    def _mean_reward(self, groups: list[dict[str, Any]]) -> float:
        return eval_metrics("set", groups, self.config.agent.success_threshold)["eval/set"]
