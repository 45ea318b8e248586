"""The training loop. It is the same for RL, SFT, a replay and an island: only the source of batches differs."""

from skerry.algorithms.algorithm import Algorithm
from skerry.config import Config
from skerry.rollout.batch_source import BatchSource
from skerry.run.chores import Chores
from skerry.run.engine_sync import EngineSync
from skerry.run.step_recorder import StepRecorder
from skerry.training.client import TrainerClient
from skerry.training.optimizer import learning_rates
from skerry.training.step import train_step


async def train(
    config: Config,
    source: BatchSource,
    algorithm: Algorithm,
    trainer: TrainerClient,
    engine: EngineSync,
    recorder: StepRecorder,
    chores: Chores,
) -> None:
    """Take steps until the source has no batch left."""
    while True:
        await chores.between_steps()  # evaluate and save, when either is due

        step = recorder.begin_step()
        groups = await source.next_batch()
        if not groups:
            break

        await engine.yield_device()
        step.begin_training(groups)
        batch = algorithm.build_batch(groups)
        rates = learning_rates(config, *source.progress())
        report = await train_step(trainer, algorithm, batch, rates)

        # The weights have changed, so the step is recorded even if what follows fails.
        with step.recording(report):
            step.add_seconds(await source.after_update())
            await engine.load(trainer.weights(), version=step.number)

    await chores.finish()
