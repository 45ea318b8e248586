"""`skerry syncer`, and what it and its islands must agree on."""

import asyncio
import hashlib
import json
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from skerry import __version__, config_file
from skerry.config import Config
from skerry.config_engine import TrainerConfig
from skerry.errors import UsageError
from skerry.islands import routes, wire
from skerry.islands.merge import Globals
from skerry.islands.syncer import Syncer
from skerry.models.loading import load_config
from skerry.run.folder import fixed_settings, refuse_changes
from skerry.run.inputs import Inputs
from skerry.run.model_files import ModelFiles
from skerry.run.tracking import track
from skerry.runtime.device_thread import DeviceThread
from skerry.runtime.halt import Halt
from skerry.telemetry import tape
from skerry.telemetry.console import Console
from skerry.training.checkpoints import atomic_folder, write_atomically
from skerry.training.export import Chat
from skerry.training.models import Models, Specs
from skerry.training.ranks import ALONE

EACH_ISLANDS_OWN = (
    "command",
    "model",
    "data.train",
    "islands.name",
    "rollout.groups_per_step",
    "rollout.max_staleness",
)


def shared_settings(config: Config) -> dict[str, Any]:
    """A model counts by its files, and a path by its last name, since machines keep them in different places."""
    plain, fixed = config_file.plain(config), fixed_settings(config, "train", [])
    learning = {
        f"{section}.{name}": plain[section].get(name)
        for section in ("algorithm", "optimizer")
        for name in dict(getattr(config, section))
    }
    learning |= {key: Path(learning[key]).name for key in ("algorithm.loss", "algorithm.teacher") if learning[key]}
    others = {key: value for key, value in fixed.items() if key not in EACH_ISLANDS_OWN}
    head = {"protocol": wire.PROTOCOL, "model": _fingerprint(config.model)}
    return head | learning | others | {"rollout.max_new_tokens": config.rollout.max_new_tokens}


def _fingerprint(model: str) -> str:
    def find(name: str) -> str | None:
        return cached_file(model, name, _raise_exceptions_for_missing_entries=False)

    for name in ("model.safetensors", "pytorch_model.bin"):
        index = None if find(name) else find(f"{name}.index.json")
        parts = sorted({*json.loads(Path(index).read_bytes())["weight_map"].values()}) if index else [name]
        if paths := [path for part in parts if (path := find(part))]:
            return "sha256:" + hashlib.sha256("".join(map(wire.file_digest, paths)).encode()).hexdigest()[:16]
    raise UsageError(f'model = "{model}": its weights were not found.')


def run_syncer(config: Config, folder: Path, history: list[tape.Event], console: Console) -> None:
    # It never runs the model, so it needs no GPU, and exact weights cost it nothing.
    config = config.model_copy(update={"device": "cpu", "precision": "fp32"})
    files, settings = ModelFiles(config, _has_images(config)), shared_settings(config)
    fixed = {"command": "syncer"} | settings
    if history:
        refuse_changes(fixed, tape.last_start(history)["fixed"], folder)
    # Of [trainer], only this decides which parameters the islands train. The rest is each one's hardware.
    trainer = TrainerConfig(freeze_router=config.trainer.freeze_router)
    models = Models(Specs(files.spec), trainer, False, None, ALONE)
    weights, device, halt = Globals(dict(models.policy.weights()), config.islands, folder), DeviceThread(), Halt()

    async def main() -> None:
        async with AsyncExitStack() as stack:
            syncer = Syncer(config.islands, config.rounds, settings, weights, events, device)
            await syncer.restore(history)
            url = await routes.serve(syncer, config.islands, wire.token(), stack, halt)
            facts = {"format": tape.FORMAT, "skerry": __version__, "fixed": fixed, "url": url, "steps": config.rounds}
            facts |= {"step": syncer.round, "success_threshold": config.agent.success_threshold}
            events.write("run_resumed" if history else "run_started", tape_offset=events.size, **facts)
            track(config.trackers, folder, stack, console.say)
            console.say(
                f"Listening on {url}. Start islands with --islands.syncer URL --islands.name NAME --output FOLDER"
            )
            await syncer.run()
            await asyncio.wrap_future(device.submit(export))
            events.write("run_finished", step=config.rounds, steps=config.rounds)

    def export() -> None:
        if config.lora.is_on:
            with atomic_folder(folder / "adapter") as target:
                models.save(target, None)
        with atomic_folder(folder / "model") as target:
            models.export(target, Chat(files.renderer.tokenizer, config.chat_template_kwargs), config.export_precision)

    with tape.Tape(folder, console) as events:
        write_atomically(folder / "config.toml", config_file.dumps(config))
        device.run(halt.guard(main()), halt)
    console.say(f"Finished. The model is in {folder / 'model'}")


def _has_images(config: Config) -> bool:
    """Whether the islands' tasks have images. They are read only where that decides if a vision tower is trained."""
    if config.vision is not None or not hasattr(load_config(config.model), "vision_config"):
        return False
    try:
        return Inputs(config, training=True).has_images
    except UsageError as error:
        raise UsageError(
            f"{error} The syncer reads the tasks only to see if they have images. "
            "To spare it that, set vision to true or false for the whole pool."
        ) from error
