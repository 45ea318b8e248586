"""One training step, as a client of the trainer."""

import msgspec

from skerry.algorithms.algorithm import Algorithm
from skerry.algorithms.batch import Batch
from skerry.storage.reports import StepReport
from skerry.training.client import TrainerClient
from skerry.training.optimizer import LearningRates
from skerry.training.trainer import Trainer
from skerry.training.transport import Call


async def train_step(trainer: TrainerClient, algorithm: Algorithm, batch: Batch, rates: LearningRates) -> StepReport:
    """Train on one batch, and report sums and counts."""
    report = await trainer.transport.broadcast(Call(Trainer.step, batch, rates.policy, rates.critic))
    return msgspec.convert(report, StepReport)


async def total_logprob(trainer: TrainerClient, batch: Batch) -> float:
    """The policy's log-prob of all the batch's tokens."""
    return await trainer.transport.broadcast(Call(Trainer.logprob, batch))
