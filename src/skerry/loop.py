"""The whole training loop."""

import contextlib
import time

from skerry.engines.weights import Weights
from skerry.errors import SkerryError
from skerry.run.training_run import TrainingRun


async def train(run: TrainingRun) -> None:
    try:
        await run.between_steps()
        while await _step(run):
            await run.between_steps()
        await run.between_steps(last=True)
    except Exception as error:
        # Whatever stops the run, the steps so far and the groups that wait for the next are kept.
        with contextlib.suppress(SkerryError, OSError):
            await run.checkpoint()
        with contextlib.suppress(OSError):
            run.tape.write("run_stopped", cause=str(error))
        raise
    await run.finish()


async def _step(run: TrainingRun) -> bool:
    """Train on one batch. False if there is none left."""
    engine, trainer, step = run.engine, run.trainer, run.ledger.step + 1
    started = time.perf_counter()
    groups = await run.rollouts.next_batch()
    if not groups:
        return False
    waited = time.perf_counter() - started
    batch = run.algorithm.weigh(groups)
    if engine:
        await engine.yield_device()
    carry_over = run.carry_over(groups)
    report = await trainer.call("step", batch, *run.learning_rates(), run.halt.check)
    seconds = {"wait": waited, "train": time.perf_counter() - started - waited}
    try:
        if run.island:
            seconds |= await run.island.take_news()
        if engine:
            await engine.load(Weights(trainer), version=step)
    finally:
        # The weights have changed, so the books must say so even if the engine has died.
        run.tape.write("rl_rollout_carry_over", step=step, **carry_over)
        run.ledger.train(groups, report=report, seconds={"step": time.perf_counter() - started} | seconds)
    return True
