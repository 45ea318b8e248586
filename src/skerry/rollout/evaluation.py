"""Scoring the policy on held-out tasks."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from skerry.data.tasks import TaskSet
from skerry.errors import RunError
from skerry.records import Group
from skerry.rollout.plan import PlayGroup
from skerry.storage.reports import GroupSummary


class EvaluationResult(NamedTuple):
    """The outcome of playing an evaluation set."""

    groups: list[GroupSummary]  # one for each task, in order
    notice: str | None  # for the user, if an episode failed


async def evaluate(
    name: str,
    tasks: TaskSet,
    *,
    count: int,
    version: int,
    play: PlayGroup,
    groups_at_once: int,
    summarize: Callable[[Group], GroupSummary],
    show_status: Callable[[str], None],
) -> EvaluationResult:
    """Play the first `count` tasks of the set `name`. Raises if no episode could be scored.

    `summarize` gets each group as it ends, and may store it. Only the summary stays in memory.
    """
    indices = iter(range(count))  # shared by the workers
    summaries: dict[int, GroupSummary] = {}
    first_error: str | None = None
    is_any_scored = False

    async def play_remaining_tasks() -> None:
        nonlocal first_error, is_any_scored
        for index in indices:
            group = Group(f"{name}.{index}", tasks.task(index, index), attempt=0, version=version)
            await play(group)
            summaries[index] = summarize(group)
            show_status(f"evaluating {name}: {len(summaries)}/{count}")

            for episode in group.episodes:
                first_error = first_error or episode.error
                if episode.reward is not None and not episode.has_timed_out_unscored:
                    is_any_scored = True

    show_status(f"evaluating {name}")
    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(min(count, groups_at_once)):
                workers.create_task(play_remaining_tasks())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None

    if not is_any_scored:
        cause = first_error or "Every reward was None."
        raise RunError(f'No episode of the evaluation set "{name}" could be scored. The first failure:\n{cause}')
    notice = f'The first error in the evaluation set "{name}": {first_error}' if first_error else None
    return EvaluationResult([summaries[index] for index in range(count)], notice)
