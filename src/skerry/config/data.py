"""The settings of tasks."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import Field, InstanceOf, NonNegativeFloat, PositiveFloat, field_validator, model_validator

from skerry.config.agent import AgentConfig
from skerry.config.types import Location, Section, as_list


@dataclass(frozen=True, eq=False)
class GivenRows:
    """Wrapped, so that they are neither validated nor written out with the settings."""

    value: Any = field(repr=False)


class Source(Section):
    path: Location
    """A JSONL, JSON, CSV, TSV or Parquet file, a folder, a hub id, or "reasoning_gym:NAME"."""
    rows: InstanceOf[GivenRows] | None = None
    """In Python, a list of dicts or a Dataset in place of a path."""
    subset: str | None = None
    """The subset of a hub data set."""
    split: str | None = None
    """The split of a hub data set or folder: "train" for training, "test" for evaluation."""
    weight: PositiveFloat | None = None
    """This source's share of a mix. Without weights, sources are joined into one list."""
    args: dict[str, Any] = {}
    """Settings for a Reasoning Gym data set."""
    agent: AgentConfig | None = None
    """Takes the place of [agent] for this source's tasks."""

    @model_validator(mode="before")
    @classmethod
    def _from_path_or_rows(cls, value: Any) -> Any:
        if isinstance(value, Source):
            return value
        if type(value) is not dict:
            value = {"path" if isinstance(value, str | os.PathLike | int | float) else "rows": value}
        return value | {"path": "Python's rows", "rows": GivenRows(value["rows"])} if "rows" in value else value


def _are_rows(value: Any) -> bool:
    """A list of tables is a list of sources only if they look like sources."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    is_source = isinstance(first, Mapping) and first.keys() & {"path", "rows"} and "prompt" not in first
    return isinstance(first, Mapping) and not (is_source and len(first.keys() - Source.model_fields.keys()) <= 1)


class DataConfig(Section):
    train: list[Source] = []
    """Training tasks: a path, a table {path, subset, split, weight, args, agent}, or a list of either. In Python also
    a list of dicts or a Dataset. With agent.env or agent.run it is optional."""
    eval: dict[str, Source] = {}
    """Held-out tasks: one source, reported as eval/test, or a table of named ones."""
    holdout: Annotated[NonNegativeFloat, Field(lt=1)] = 0.0
    """Without data.eval: the share of data.train that is held out as eval/test, and never trained."""
    prompt: str = "prompt"
    """The column of text or chat messages. A dot reaches into a nested column."""
    answer: str = "answer"
    """The column that rewards get as `answer`. By default also verl's reward_model.ground_truth, or solution."""
    rename: dict[str, str] = {}
    """New names for columns, as { old = "new" }. Other settings and your functions use the new ones."""
    template: str | None = None
    """Makes each prompt from its row's columns, in Jinja: "Solve: {{ question }}"."""
    images: str | None = None
    """The column of a task's image or images. By default "images" or "image", if it holds image files or pictures."""
    system: str | None = None
    """A system prompt, for chats that have none. agent.run writes its own messages, and does not get it."""
    shuffle: bool = True
    """Take each epoch's tasks in a new seeded order."""

    @field_validator("train", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if _are_rows(value) else as_list(value)

    @field_validator("eval", mode="before")
    @classmethod
    def _name_the_only_set(cls, value: Any) -> Any:
        named = type(value) is dict and not value.keys() & Source.model_fields.keys()
        return value if named else {"test": value}

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if len({source.weight is None for source in self.train}) > 1:
            raise ValueError("give every source in data.train a weight, or none")
        if self.holdout and (self.eval or not self.train):
            raise ValueError("data.holdout takes a share of data.train, for runs that have no data.eval")
        return self
