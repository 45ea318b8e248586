"""Keeps the trackers fed while a run goes on. Each has a process of its own, so it can fail or hang alone."""

import asyncio
import contextlib
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path

from skerry.config import TrackersConfig
from skerry.telemetry.trackers import Tracker
from skerry.workers import open_files
from skerry.workers.rpc import ProcessClient

FEED_EVERY_SECONDS = 5
LAST_FEED_SECONDS = 60  # that the end of a run waits for a tracker


def track(config: TrackersConfig, folder: Path, stack: AsyncExitStack, say: Callable[[str], None]) -> None:
    """Start the trackers that the settings name. They get the run's last events as `stack` closes."""
    open_files.raise_limit()  # here too, for a run that has no workers
    for name, project in config.chosen().items():
        run_is_over = asyncio.Event()
        feeding = asyncio.create_task(_feed(name, folder, project, run_is_over, say))
        stack.push_async_callback(_finish, feeding, run_is_over)


async def _feed(
    name: str, folder: Path, project: str | None, run_is_over: asyncio.Event, say: Callable[[str], None]
) -> None:
    try:
        async with AsyncExitStack() as stack:
            tracker = await ProcessClient.start(Tracker, folder, project)
            stack.push_async_callback(tracker.close)
            while not run_is_over.is_set():
                await tracker.call(Tracker.feed)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(run_is_over.wait(), FEED_EVERY_SECONDS)
            await tracker.call(Tracker.feed, is_last=True)
    except (Exception, asyncio.CancelledError) as error:
        cause = (str(error).strip() or "it did not finish in time").splitlines()[-1]
        say(
            f"{name} is no longer fed: {cause} Training is not affected, and `skerry track {folder}` fills it in later."
        )


async def _finish(feeding: asyncio.Task[None], run_is_over: asyncio.Event) -> None:
    run_is_over.set()
    await asyncio.wait([feeding], timeout=LAST_FEED_SECONDS)
    feeding.cancel()
    await asyncio.wait([feeding])
