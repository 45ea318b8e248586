"""Makes a run an island, and says what it must have in common with its pool."""

from typing import Any

from skerry.config import Config, loading
from skerry.engines.protocol import Engine
from skerry.islands import wire
from skerry.islands.base_weights import BaseWeights
from skerry.islands.island import Island
from skerry.rollout.scheduler import Scheduler
from skerry.run import changes
from skerry.run.changes import Effect
from skerry.run.evaluator import Evaluator
from skerry.run.folder import OpenRun, RunFolder
from skerry.run.start import Fixed, fixed_weights, template_digest
from skerry.storage import event_log
from skerry.training.client import TrainerClient
from skerry.workers.stop_signal import StopSignal

# A name that ends in a dot stands for a whole table.
SHARED_SETTINGS = (
    *("seed", "chat_template_kwargs.", "vision", "processor_kwargs.", "trainer.freeze_router"),
    *("data.prompt", "data.answer", "data.system", "data.shuffle", "data.holdout", "data.template", "data.images"),
    *("agent.reward.", "agent.args.", "agent.success", "agent.success_threshold"),
    *("agent.tools", "agent.env", "agent.run"),
    *("rollout.group_size", "rollout.temperature", "rollout.max_new_tokens"),
    *(key for key, _ in loading.fields() if key.startswith(("algorithm.", "optimizer."))),
)


def shared_settings(config: Config, weights: Fixed | None = None) -> dict[str, Any]:
    """What all islands of a pool must have in common. Each may keep its files elsewhere, and have keys of its own.

    `weights` is `fixed_weights(config)`, if that is at hand.
    """
    settings = changes.flatten(loading.plain(config))
    weights = weights or fixed_weights(config)
    shared = {"protocol": wire.PROTOCOL, "chat_template": template_digest(config)}
    shared |= {key: value for key, value in weights.items() if key.endswith("model") or key.startswith("lora.")}
    for key in SHARED_SETTINGS:
        if key.endswith("."):
            table = {name: value for name, value in settings.items() if name.startswith(key)}
            shared[key.removesuffix(".")] = changes.digest(table, *Effect)
        else:
            shared[key] = changes.meaning(settings.get(key))
    return shared


async def make_island(
    folder: RunFolder,
    run: OpenRun,
    scheduler: Scheduler,
    trainer: TrainerClient,
    engine: Engine,
    evaluator: Evaluator,
    stop_signal: StopSignal,
) -> Island:
    """The source of batches for a run that has `islands.syncer`. It joins the pool when it is started."""
    config = folder.start.config
    hello = wire.Join(
        name=config.islands.name or "",
        island=f"{config.islands.name}@{event_log.read_first_start(folder.path).time}",
        groups=config.rollout.groups_per_step * config.islands.sync_every,
        settings=shared_settings(config, folder.start.fixed),
        data=folder.start.fixed["data.train"],
    )

    async def after_weights_change() -> None:
        evaluator.weights_changed(run.ledger.step)
        await engine.load(trainer.weights(), run.ledger.step)

    return Island(
        config,
        hello,
        scheduler,
        run.ledger,
        run.log,
        await trainer.attach(BaseWeights),
        stop_signal,
        before_weights_change=engine.yield_device,
        after_weights_change=after_weights_change,
    )
