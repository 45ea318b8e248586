"""The [data] section: where the tasks come from, and how their columns are read."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import Field, InstanceOf, NonNegativeFloat, PositiveFloat, field_validator, model_validator

from skerry.config.agent import AgentConfig
from skerry.config.types import Location, Section, as_list


@dataclass(frozen=True, eq=False)
class GivenRows:
    """Rows that were given in Python, wrapped so that they are neither validated nor written out with the settings."""

    value: Any = field(repr=False)


class Source(Section):
    """One data set of tasks."""

    path: Location
    """A JSONL, JSON, CSV, TSV or Parquet file, a folder, a hub id, or "reasoning_gym:NAME"."""
    rows: InstanceOf[GivenRows] | None = None
    """In Python, a list of dicts or a Dataset, in place of a path."""
    subset: str | None = None
    """The subset (configuration) of a hub data set."""
    split: str | None = None
    """The split of a hub data set or a folder. By default "train" for training and "test" for evaluation."""
    weight: PositiveFloat | None = None
    """This source's share of the training mix. Without weights, the sources are joined into one list."""
    args: dict[str, Any] = {}
    """The settings of a Reasoning Gym data set."""
    agent: AgentConfig | None = None
    """An agent for this source's tasks, in place of the one in `[agent]`."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_path_or_rows(cls, value: object) -> object:
        if isinstance(value, Source):
            return value
        if type(value) is dict:  # not a subclass, such as a DatasetDict, which holds rows
            table = value
        elif isinstance(value, str | os.PathLike | int | float):  # a number is then reported as a wrong path
            table = {"path": value}
        else:
            table = {"rows": value}
        if "rows" in table:
            return table | {"path": "Python's rows", "rows": GivenRows(table["rows"])}
        return table


class DataConfig(Section):
    """Where the tasks come from, and how their columns are read. A task is one row of a data set."""

    train: list[Source] = []
    """The training tasks: a path or hub id, a table `{path, subset, split, weight, args, agent}`, or a list of those.
    In Python, also a list of dicts or a Dataset. It is optional with `agent.env` or `agent.run`."""
    eval: dict[str, Source] = {}
    """The held-out tasks: one source like those of `train`, or a table of named sources. A single one is reported as
    `eval/test`."""
    holdout: Annotated[NonNegativeFloat, Field(lt=1)] = 0.0
    """For runs without `data.eval`: the fraction of `data.train` that is never trained, and is evaluated as
    `eval/test`."""
    prompt: str = "prompt"
    """The column that holds the prompt, as text or as chat messages. Use a dot for a nested column, as in "a.b"."""
    answer: str = "answer"
    """The column that reward functions get as `answer`. By default, verl's "reward_model.ground_truth" and "solution"
    are tried too."""
    rename: dict[str, str] = {}
    """New names for columns, as `{old = "new"}`. The other settings and your functions see the new names."""
    template: str | None = None
    """A Jinja template that builds each prompt from its row's columns, such as `"Solve: {{ question }}"`."""
    images: str | None = None
    """The column that holds a task's image or images. By default "images" or "image", if that column holds pictures or
    the paths of image files."""
    system: str | None = None
    """A system prompt for the conversations that have none. `agent.run` writes its own messages and does not get it."""
    shuffle: bool = True
    """Shuffle the training tasks anew in each epoch. The order depends on `seed`."""

    @field_validator("train", mode="before")
    @classmethod
    def _accept_single_source(cls, value: object) -> object:
        return [value] if _is_list_of_rows(value) else as_list(value)

    @field_validator("eval", mode="before")
    @classmethod
    def _name_single_set(cls, value: object) -> object:
        is_table_of_sets = type(value) is dict and value.keys().isdisjoint(Source.model_fields)
        return value if is_table_of_sets else {"test": value}

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        has_weight = [source.weight is not None for source in self.train]
        if any(has_weight) and not all(has_weight):
            raise ValueError("give every source in data.train a weight, or none")
        if self.holdout and (self.eval or not self.train):
            raise ValueError("data.holdout takes a share of data.train, for runs that have no data.eval")
        return self


def _is_list_of_rows(value: object) -> bool:
    """Whether `value` is a list of tasks, as opposed to a list of sources. Both are lists of dicts."""
    if not isinstance(value, list | tuple) or not value or not isinstance(value[0], Mapping):
        return False
    keys = value[0].keys()
    unknown_keys = keys - Source.model_fields.keys()
    # One unknown key is taken for a misspelt setting, and is reported as that.
    is_source = ("path" in keys or "rows" in keys) and "prompt" not in keys and len(unknown_keys) <= 1
    return not is_source
