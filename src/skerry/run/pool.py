"""`skerry syncer`, and what it and its islands must agree on."""

import asyncio
from contextlib import AsyncExitStack
from typing import Any

from skerry import __version__
from skerry.config import Config, TrainerConfig, loading
from skerry.errors import UsageError
from skerry.islands import routes, wire
from skerry.islands.merge import Globals
from skerry.islands.syncer import Syncer
from skerry.models.loading import load_config
from skerry.run import changes, format_1
from skerry.run.changes import Effect
from skerry.run.folder import already_finished, earlier_settings, write_settings
from skerry.run.inputs import Inputs
from skerry.run.model_files import ModelFiles
from skerry.run.ownership import Ownership
from skerry.run.start import Fixed, fixed_weights, refuse_changes, template_digest
from skerry.run.tracking import track
from skerry.storage import event_log
from skerry.storage.atomic import atomic_folder
from skerry.telemetry.console import Console
from skerry.training.distributed.ranks import ALONE
from skerry.training.export import Chat
from skerry.training.models import Models, Specs
from skerry.workers.device_thread import DeviceThread
from skerry.workers.stop_signal import StopSignal

# A name that ends in a dot stands for a whole table.
SHARED = (
    *("seed", "chat_template_kwargs.", "vision", "processor_kwargs.", "trainer.freeze_router"),
    *("data.prompt", "data.answer", "data.system", "data.shuffle", "data.holdout", "data.template", "data.images"),
    *("agent.reward.", "agent.args.", "agent.success", "agent.success_threshold"),
    *("agent.tools", "agent.env", "agent.run"),
    *("rollout.group_size", "rollout.temperature", "rollout.max_new_tokens"),
    *(key for key, _ in loading.fields() if key.startswith(("algorithm.", "optimizer."))),
)
# Of those, what a syncer's resume may not change, besides the weights.
FIXED = ("seed", "data.shuffle", "data.holdout", "vision", "trainer.freeze_router")


def shared_settings(config: Config, weights: Fixed | None = None) -> dict[str, Any]:
    """What all islands of a pool must have in common. Each may keep its files elsewhere, and have keys of its own.

    `weights` is `fixed_weights(config)`, if that is at hand.
    """
    settings = changes.flatten(loading.plain(config))
    weights = weights or fixed_weights(config)
    shared = {"protocol": wire.PROTOCOL, "chat_template": template_digest(config)}
    shared |= {key: value for key, value in weights.items() if key.endswith("model") or key.startswith("lora.")}
    for key in SHARED:
        if key.endswith("."):
            table = {name: value for name, value in settings.items() if name.startswith(key)}
            shared[key.removesuffix(".")] = changes.digest(table, *Effect)
        else:
            shared[key] = changes.meaning(settings.get(key))
    return shared


def run_syncer(config: Config, ownership: Ownership, console: Console, stop_signal: StopSignal) -> None:
    folder = ownership.path
    history = event_log.read(folder) if event_log.is_run(str(folder)) else []
    last_start = event_log.last_start(history) if history else {}
    stored = changes.flatten(loading.plain(config))
    changed = changes.compare(earlier_settings(folder, last_start), stored)
    trained = fixed_weights(config)
    settings = shared_settings(config, trained)
    fixed = {"command": "syncer"} | {key: settings[key] for key in FIXED} | trained
    fixed.pop("critic.model", None)  # each island has a critic of its own
    before = last_start.get("fixed", {})
    if last_start.get("format") == 1:
        before = format_1.upgrade_fixed(before, format_1.read_settings(folder), config, fixed, data=[])
    refuse_changes(before, fixed, folder)
    if history and history[-1]["event"] == "run_finished" and history[-1]["steps"] >= config.rounds:
        if differences := changes.that_matter(changed, config, last_start):
            raise already_finished(folder, differences, "islands.rounds")
        console.say(f"{folder} is finished. Raise islands.rounds to extend it, or set another output.")
        return

    # It never runs the model, so it needs no GPU, and exact weights cost it nothing.
    files = ModelFiles(config.model_copy(update={"device": "cpu", "precision": "fp32"}), _has_images(config))
    # Of [trainer], only this decides which parameters the islands train. The rest is each one's hardware.
    trainer = TrainerConfig(freeze_router=config.trainer.freeze_router)
    models = Models(Specs(files.spec), trainer, False, None, ALONE)
    weights = Globals(dict(models.policy.weights()), config.islands, folder)
    device = DeviceThread()

    async def main() -> None:
        async with AsyncExitStack() as stack:
            syncer = Syncer(config.islands, config.rounds, settings, weights, events, device)
            ownership.watch(stack, stop_signal)
            await syncer.restore(history)
            url = await routes.serve(syncer, config.islands, wire.token(), stack, stop_signal)
            facts = {
                "format": event_log.FORMAT,
                "skerry": __version__,
                "fixed": fixed,
                "url": url,
                "steps": config.rounds,
            }
            facts |= {"step": syncer.round, "success_threshold": config.agent.success_threshold}
            facts |= {"settings": stored} | ({"changes": changed} if history else {})
            events.write("run_resumed" if history else "run_started", tape_offset=events.size, **facts)
            write_settings(folder, config)
            if history and changed:
                events.write("notice", text=f"Changed since the last start: {changes.describe(changed)}.")
            track(config.trackers, folder, stack, console.say)
            console.say(
                f"Listening on {url}. Start islands with --islands.syncer URL --islands.name NAME --output FOLDER"
            )
            await syncer.run()
            await asyncio.wrap_future(device.submit(export))
            events.write("run_finished", step=config.rounds, steps=config.rounds)

    def export() -> None:
        ownership.check()
        if config.lora.is_on:
            with atomic_folder(folder / "adapter") as target:
                models.save(target, None)
        with atomic_folder(folder / "model") as target:
            models.export(target, Chat(files.renderer.tokenizer, config.chat_template_kwargs), config.export_precision)

    with event_log.EventLog(folder, console) as events:
        ownership.hold(event_log.TAPE_FILE)
        device.run(stop_signal.guard(main()), stop_signal)
    console.say(f"Finished. The model is in {folder / 'model'}")


def _has_images(config: Config) -> bool:
    """Whether the islands' tasks have images. They are read only where that decides how the model is loaded."""
    if config.vision is not None or not hasattr(load_config(config.model), "vision_config"):
        return False
    try:
        return Inputs(config, training=True).has_images
    except UsageError as error:
        raise UsageError(
            f"{error} The syncer reads the tasks only to see if they have images. "
            "To spare it that, set vision to true or false for the whole pool."
        ) from error
