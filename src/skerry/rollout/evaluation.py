"""Scoring the policy on held-out tasks."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from skerry.data.tasks import TaskSet
from skerry.errors import RunError
from skerry.records import Group


async def evaluate(
    name: str,
    tasks: TaskSet,
    count: int,
    version: int,
    play: Callable[[Group], Awaitable[None]],
    groups_at_once: int,
    keep: Callable[[Group], dict[str, Any]],
    status: Callable[[str], None],
) -> tuple[list[dict[str, Any]], str | None]:
    """Play the first `count` tasks. Returns what `keep` makes of each group, and a notice if any episode failed."""
    summaries: dict[int, dict[str, Any]] = {}
    errors: list[str] = []
    indices = iter(range(count))
    is_any_scored = False

    async def work() -> None:
        nonlocal is_any_scored
        for index in indices:
            group = Group(f"{name}.{index}", tasks.task(index, index), 0, version)
            await play(group)
            summaries[index] = keep(group)
            is_any_scored |= any(e.reward is not None and not e.has_timed_out_unscored for e in group.episodes)
            status(f"evaluating {name}: {len(summaries)}/{count}")
            errors.extend(episode.error for episode in group.episodes if episode.error and not errors)

    status(f"evaluating {name}")
    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(min(count, groups_at_once)):
                workers.create_task(work())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    if not is_any_scored:
        cause = errors[0] if errors else "Every reward was None."
        raise RunError(f'No episode of the evaluation set "{name}" could be scored. The first failure:\n{cause}')
    notice = f'The first error in the evaluation set "{name}": {errors[0]}' if errors else None
    return [summaries[index] for index in range(count)], notice
