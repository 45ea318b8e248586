"""Explains a mistake in the settings in one line, with the key that the user probably meant."""

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from skerry.config.agent import AgentConfig, RewardConfig
from skerry.config.data import Source
from skerry.config.root import Config
from skerry.errors import nearest

TRL_NAMES = {"learning_rate": "optimizer.lr", "num_generations": "rollout.group_size"}


def explain(invalid: ValidationError, known_keys: list[str]) -> tuple[str, str]:
    """The dotted key of the first mistake, and its explanation. `known_keys` are those of all settings."""
    errors = invalid.errors()
    # A misspelt key can also cause a missing one, so an unknown key is reported first.
    error = next((error for error in errors if error["type"] == "extra_forbidden"), errors[0])
    key = ".".join(part for part in error["loc"] if isinstance(part, str))  # without positions in lists

    if error["type"] == "extra_forbidden":
        meant = _nearest_key(key, known_keys)
        advice = f'Did you mean "{meant}"?' if meant else "`skerry train --help` lists them."
        return key, f'no setting "{key}". {advice}'
    if error["type"] == "missing":
        return key, f'"{key}" is required.'
    return key, _explain_wrong_value(key, error)


def _explain_wrong_value(key: str, error: ErrorDetails) -> str:
    """Pydantic's message as a sentence that names the setting, and its value unless that is a whole table."""
    if error["type"] == "model_type":
        message = "it should be a table"
    else:
        message = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not message.endswith("?"):
        message += "."
    if not isinstance(error["input"], dict):
        return f"{key} = {error['input']!r}: {message}"
    return f"{key}: {message}" if key and key not in message else message


def _nearest_key(key: str, known_keys: list[str]) -> str | None:
    """The setting that an unknown key most likely means.

    That is a setting of just this name in another table, or else a similar name in the same table, or else a similar
    name anywhere.
    """
    *parents, name = key.split(".")
    # Reversed, so that the first of several settings with one name wins.
    key_by_name = {known.rpartition(".")[2]: known for known in reversed(known_keys)} | TRL_NAMES
    if name not in key_by_name and (sibling := nearest(name, _names_in_table(parents))):
        return ".".join([*parents, sibling])
    similar_name = nearest(name, key_by_name)
    return key_by_name[similar_name] if similar_name else None


def _names_in_table(path: list[str]) -> list[str]:
    """The names of the settings in the table at `path`."""
    if not path:
        return list(Config.model_fields)
    if len(path) == 1:
        section = Config.model_fields[path[0]].default
        return list(type(section).model_fields)
    if path[0] == "agent":
        return list(RewardConfig.model_fields)
    return [*Source.model_fields, *AgentConfig.model_fields]
