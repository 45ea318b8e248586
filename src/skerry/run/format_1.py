"""What a start recorded in format 1, in today's terms.

That format kept the settings only in config.toml, and knew a model or a replayed run by the last names in its path.
"""

import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from skerry.config import Config
from skerry.run.changes import digest_of
from skerry.run.model_digest import model_digest
from skerry.run.start import Fixed

UNCHANGED_KEYS = ("command", "islands.name", "lora.rank", "lora.alpha", "data.holdout", "data.shuffle", "seed")


def read_settings(folder: Path) -> dict[str, Any]:
    """The run's config.toml. Empty if the file is gone or damaged."""
    try:
        return tomllib.loads((folder / "config.toml").read_text(encoding="utf-8"))
    except OSError, ValueError:
        return {}


def upgrade_fixed(old: Fixed, old_settings: dict[str, Any], config: Config, now: Fixed, data: list[Any]) -> Fixed:
    """`old` as `now` would be if nothing had changed. `data` is what today's digest of the tasks is made from."""
    if not old:  # damage took the start's line
        return {}
    fixed = {key: old[key] for key in UNCHANGED_KEYS if key in old}
    fixed["lora.targets"] = sorted(old.get("lora.targets") or ())
    if old.get("vision") is not None:
        fixed["vision"] = old["vision"]
    if "data.train" in old and old["data.train"] != _digest_of_data(data, old_settings):
        fixed["data.train"] = old["data.train"]
    if old.get("replay") != (config.replay and Path(config.replay).name):
        fixed["replay"] = old.get("replay")
    paths = {"model": config.model, "lora.adapter": config.lora.adapter}
    if old.get("algorithm.estimator") == "gae":
        paths["critic.model"] = config.critic.model
    for key, path in paths.items():
        section, _, name = key.rpartition(".")
        old_path = (old_settings.get(section, {}) if section else old_settings).get(name)
        if key in now and not _is_same_model(old.get(key), old_path, path, now[key]):
            fixed[key] = old.get(key)
    return fixed


def _is_same_model(recorded: str | None, old_path: str | None, path: str | None, digest: str | None) -> bool:
    """Whether two starts had one model: by content if the earlier folder is still there, or else by its name."""
    if not recorded or not path or recorded.startswith("sha256:"):  # a syncer knew its model by content already
        return recorded == digest
    if old_path and old_path != path and os.path.isfile(os.path.join(old_path, "config.json")):
        return model_digest(old_path) == digest
    return Path(recorded).name == Path(path).name


def _digest_of_data(data: list[Any], old_settings: dict[str, Any]) -> str:
    """Format 1's digest of the tasks, which also covered the agents of the sources that had their own."""
    agents = (source["agent"] for source in old_settings.get("data", {}).get("train", ()) if "agent" in source)
    named = [{key: agent.get(key) for key in ("reward", "tools", "env", "run", "args")} for agent in agents]
    return digest_of(json.loads(re.sub(r'"/[^"]*/([^"/]+\.py:)', r'"\1', json.dumps([*data, *named]))))
