"""Writes a run's checkpoints, and at its end the model."""

from collections.abc import Awaitable, Callable
from pathlib import Path

from skerry.config import Config
from skerry.errors import RunError, explain
from skerry.run.best import BestSteps
from skerry.run.folder import OpenRun, RunFolder
from skerry.storage.atomic import atomic_folder
from skerry.storage.events import CheckpointSaved
from skerry.training.chat_files import ChatFiles
from skerry.training.client import TrainerClient


class Saver:
    """Saves the state of the ledger's present step."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        run: OpenRun,
        trainer: TrainerClient,
        chat_files: ChatFiles,
        best: BestSteps,
    ) -> None:
        self._config = config
        self._folder = folder
        self._run = run
        self._trainer = trainer
        self._chat_files = chat_files
        self._best = best

    def is_checkpoint_due(self) -> bool:
        config = self._config.checkpoint
        step = self._run.ledger.step
        saved = self._folder.checkpoints.steps
        is_best = config.keep_best and self._best.is_best(step, saved)
        is_regular = bool(config.every) and step % config.every == 0
        return (is_best or is_regular) and step not in saved

    async def checkpoint(self) -> None:
        """Write a checkpoint and prune the older ones, unless no step is done or one is half done."""
        folder = self._folder
        step = self._run.ledger.step
        folder.ownership.check()
        if not step or not await self._trainer.is_between_steps():
            return

        try:
            self._run.evaluations.sync()
            with folder.checkpoints.writing(step, self._best.score(step), folder.snapshot(self._run.ledger)) as path:
                if path is not None:
                    await self._trainer.save_checkpoint(path, self._chat_files)
                folder.ownership.check()
        except Exception as error:
            raise RunError(
                f"The checkpoint of step {step} could not be written; earlier ones are whole. {explain(error)}"
            ) from error
        self._run.log.write(CheckpointSaved(step=step))

        config = self._config.checkpoint
        best_steps = self._best.to_keep(folder.checkpoints.steps) if config.keep_best else []
        folder.checkpoints.prune(config.keep, best_steps)

    async def export(self) -> Path:
        """Write the trained model, and its adapter if it has one. Returns the model's folder."""
        if self._config.lora.is_on:
            await self._publish("adapter", lambda path: self._trainer.export_adapter(path, self._chat_files))
        precision = self._config.export_precision
        return await self._publish("model", lambda path: self._trainer.export(path, self._chat_files, precision))

    async def _publish(self, name: str, write: Callable[[Path], Awaitable[None]]) -> Path:
        """Write a folder in the run's, whole or not at all."""
        target = self._folder.path / name
        self._folder.ownership.check()
        with atomic_folder(target) as path:
            await write(path)
            self._folder.ownership.check()
        return target
