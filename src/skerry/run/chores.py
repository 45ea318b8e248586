"""What a run does besides its steps: evaluations and checkpoints between them, and the end."""

import contextlib
from dataclasses import dataclass

from skerry.config import Config
from skerry.errors import Interrupted, RunError, SkerryError, explain
from skerry.run.divergence import Divergence
from skerry.run.episode_source import EpisodeSource
from skerry.run.evaluator import Evaluator
from skerry.run.folder import OpenRun, RunFolder
from skerry.run.saver import Saver
from skerry.storage.events import RunFinished, RunStopped
from skerry.telemetry.console import Console
from skerry.workers.stop_signal import StopSignal


@dataclass(frozen=True)
class Chores:
    """Decides when the evaluator and the saver work. A replay has neither `episodes` nor an evaluator."""

    config: Config
    folder: RunFolder
    run: OpenRun
    episodes: EpisodeSource | None
    evaluator: Evaluator | None
    saver: Saver
    divergence: Divergence
    console: Console
    stop_signal: StopSignal

    async def between_steps(self) -> None:
        """Evaluate and save, if either is due."""
        step = self.run.ledger.step
        self.divergence.check(is_last=False)
        if self.episodes:
            self.episodes.set_progress(step, self.folder.steps)

        every = self.config.eval.every
        if step == 0 or (every and step % every == 0):
            await self._evaluate()
        if self.saver.is_checkpoint_due():
            await self._checkpoint()

    async def finish(self) -> None:
        """Evaluate, save and export the last step's weights."""
        self.divergence.check(is_last=True)
        await self._evaluate()
        await self._checkpoint()
        model = await self.saver.export()
        self.run.log.write(RunFinished(step=self.run.ledger.step, steps=self.folder.steps))
        self.console.say(f"Finished. The model is in {model}")

    async def stop(self, cause: Exception) -> Exception:
        """Save the steps so far and the groups that wait. Returns the error to raise, which says if steps are lost."""
        problems = [] if isinstance(cause, Interrupted) else [explain(cause)]
        try:
            await self._checkpoint()
        except (SkerryError, OSError) as error:
            if explain(error) not in problems:
                problems.append(explain(error))
        with contextlib.suppress(OSError):
            self.run.log.write(RunStopped(cause=" ".join(problems) or str(cause)))
        self.folder.ownership.check()

        reached = self.run.ledger.step
        saved = max(self.folder.checkpoints.steps, default=0)
        if saved == reached or self.config.islands.syncer:  # an island goes on from the pool's weights
            return cause
        resume = f"A resume starts after step {saved}" if saved else "A resume starts from the beginning, at step 0"
        outlook = f"{resume}, and this start had reached step {reached}."
        if isinstance(cause, SkerryError | OSError):
            return RunError(" ".join([*problems, outlook]))
        cause.add_note(outlook)  # it is a fault, whose traceback is needed
        return cause

    async def _evaluate(self) -> None:
        self.stop_signal.check()
        if self.evaluator:
            await self.stop_signal.guard(self.evaluator.evaluate(self.run.ledger.step))

    async def _checkpoint(self) -> None:
        self.console.status("saving")
        await self.saver.checkpoint()
