"""Takes a training step outside a run, for benchmarks of the trainer alone."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from skerry.algorithms.algorithm import Algorithm
from skerry.config import TrainerConfig
from skerry.records import Group
from skerry.storage.reports import StepReport
from skerry.training.client import TrainerClient
from skerry.training.optimizer import LearningRates
from skerry.training.step import train_step
from skerry.training.trainer import Trainer
from skerry.training.transport import LocalTransport

DEVICE_THREAD = ThreadPoolExecutor(1)


def take_step(trainer: Trainer, algorithm: Algorithm, groups: list[Group], lr: float) -> StepReport:
    async def connect_and_train() -> StepReport:
        client = await TrainerClient.connect(LocalTransport(DEVICE_THREAD, trainer), DEVICE_THREAD, TrainerConfig())
        return await train_step(client, algorithm, algorithm.build_batch(groups), LearningRates(lr))

    return asyncio.run(connect_and_train())
