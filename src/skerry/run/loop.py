"""The whole training loop."""

import time

from skerry.run.training_run import TrainingRun
from skerry.training.step import train_step


async def train(run: TrainingRun) -> None:
    try:
        await run.between_steps()
        while await _step(run):
            await run.between_steps()
        await run.between_steps(last=True)
        await run.finish()
    except Exception as error:
        raise await run.stop(error) from error.__cause__


async def _step(run: TrainingRun) -> bool:
    """Train on one batch. False if there is none left."""
    engine, trainer, step = run.engine, run.trainer, run.ledger.step + 1
    started = time.perf_counter()
    groups = await run.rollouts.next_batch()
    if not groups:
        return False
    waited = time.perf_counter() - started
    batch = run.algorithm.build_batch(groups)
    if engine:
        await run.stop_signal.guard(engine.yield_device())
    carry_over = run.carry_over(groups)
    report = await train_step(trainer, run.algorithm, batch, run.learning_rates())
    seconds = {"wait": waited, "train": time.perf_counter() - started - waited}
    try:
        run.ownership.check()
        if run.island:
            seconds |= await run.island.take_news()
        if engine:
            await run.stop_signal.guard(engine.load(trainer.weights(), version=step))
    finally:
        # The weights have changed, so the books must say so even if the engine has died.
        run.tape.write("rl_rollout_carry_over", step=step, **carry_over)
        run.ledger.train(groups, report=report, seconds={"step": time.perf_counter() - started} | seconds)
    run.divergence.feed({"event": "step_trained", "report": report})
    return True
