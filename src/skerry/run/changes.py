"""A start's settings as the run's folder stores them, and what a change to each one means for a resume."""

import enum
import fnmatch
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from skerry import __version__
from skerry.config import Config, credentials, loading
from skerry.errors import UsageError
from skerry.storage.events import Start

Stored = dict[str, Any]  # by dotted key
Changes = dict[str, list[Any]]  # each key's value before and now

# Entries beside the settings, for what a setting only names.
CODE = "the code of the agent or its rewards"
TEMPLATE = "the content of chat_template"
EVAL_TASKS = "the content of data.eval"
TRAIN_TASKS = "the content of data.train"
CONTENTS = (CODE, TEMPLATE, EVAL_TASKS, TRAIN_TASKS)


class Effect(enum.Enum):
    """What a setting has a bearing on."""

    NOTHING = enum.auto()  # where and how fast the run goes
    REPORT = enum.auto()  # evaluations and the export
    UPDATE = enum.auto()  # how episodes change the weights
    GROUP = enum.auto()  # how training's episodes are drawn and judged, but not an evaluation's
    EPISODE = enum.auto()  # how any episode goes, or what it scores


# The first match counts, and a setting that matches none is taken to change episodes.
EFFECTS = {
    Effect.NOTHING: (
        *("output", "device", "kernels", "debug", "checkpoint.*", "trackers.*", "gateway.*", "engine.*", "islands.*"),
        *("trainer.micro_batch_tokens", "trainer.activation_checkpointing", "trainer.processes"),
        *("trainer.offload", "trainer.timeout"),
        *("rollout.max_concurrent_episodes", "rollout.patience", "rollout.max_tries"),
        *("*agent.workers", "*agent.max_processes", "*agent.ray", "*agent.ray_options.*", "*agent.cleanup_seconds"),
        # These count by their content, so that files may move.
        *("model", "critic.model", "lora.adapter", "replay", "chat_template", "data.train.*.path", "data.eval.*.path"),
    ),
    Effect.REPORT: ("eval.*", "data.eval.*", EVAL_TASKS, "export_precision"),
    Effect.GROUP: (
        *("rollout.group_size", "rollout.min_group_size", "rollout.dynamic_sampling", TRAIN_TASKS),
        *("algorithm.length_penalty", "algorithm.overlong_*"),
    ),
    Effect.UPDATE: (
        *("steps", "epochs", "precision", "optimizer.*", "algorithm.*", "critic.*", "trainer.*"),
        *("rollout.groups_per_step", "rollout.max_staleness", "sft.batch_size"),
    ),
}


def effect_of(key: str) -> Effect:
    """What the setting with this dotted key has a bearing on."""
    for effect, patterns in EFFECTS.items():
        if any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns):
            return effect
    return Effect.EPISODE


def flatten(settings: Mapping[str, Any]) -> Stored:
    """Settings as `loading.plain` gives them, by dotted key and without secrets."""
    return dict(_leaves("", credentials.withhold(settings)))


def refuse_placeholders(config: Config) -> None:
    """Refuse a run's own config.toml as the settings, unless the secrets that it lacks have been put back."""
    for key, value in _leaves("", loading.plain(config)):
        if credentials.PLACEHOLDER.search(str(value)):
            raise UsageError(f"{key}: a run's folder does not store this value. Give it, or use your own config file.")


def compare(before: Stored, now: Stored) -> Changes:
    """What differs, if `before` is known. A setting that an earlier release lacked had its default then."""
    if not before:
        return {}
    defaults = {key: field.default for key, field in loading.fields() if field.default not in ([], {})}
    before = defaults | {key: now[key] for key in CONTENTS if key in now} | before
    now = defaults | now
    return {key: [before.get(key), now.get(key)] for key in before | now if before.get(key) != now.get(key)}


def that_matter(changed: Changes, config: Config, last_start: Start | None) -> Changes:
    """The user's changes that could alter a result. A default that a new release has changed is none of them."""
    given = flatten(loading.plain(config, given_only=True))
    is_same_release = last_start is not None and last_start.skerry == __version__
    return {
        key: [before, now]
        for key, (before, now) in changed.items()
        if effect_of(key) is not Effect.NOTHING and meaning(before) != meaning(now)
        if is_same_release or key in given
    }


def meaning(value: Any) -> Any:
    """A stored value without what may differ from machine to machine: a path's folders, a key or an address."""
    if isinstance(value, list):
        return [meaning(item) for item in value]
    if credentials.is_credential(value):
        return None
    return re.sub(r"^/.*/", "", value) if isinstance(value, str) and "\n" not in value else value


def digest(settings: Stored, *effects: Effect) -> str:
    """A digest of the settings that have one of these effects."""
    chosen = {key: meaning(value) for key, value in settings.items() if effect_of(key) in effects}
    return digest_of({key: value for key, value in chosen.items() if value is not None})


def digest_of(value: Any) -> str:
    return "sha256:" + hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def describe(changes: Changes) -> str:
    """The changes in words, such as: optimizer.lr (1e-06 to 1e-05), agent.args.key."""
    return ", ".join(_describe(key, *values) for key, values in changes.items())


def _describe(key: str, before: Any, now: Any) -> str:
    shown = ["unset" if value is None else json.dumps(value, ensure_ascii=False) for value in (before, now)]
    is_opaque = key in CONTENTS or any(credentials.PLACEHOLDER.search(text) or len(text) > 80 for text in shown)
    return key if is_opaque else f"{key} ({shown[0]} to {shown[1]})"


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and value and all(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _leaves(f"{key}.{name}" if key else name, item)
    elif value != []:
        yield key, value
