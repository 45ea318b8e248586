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

EVERY_SECONDS, LAST_SECONDS = 5, 60


def track(config: TrackersConfig, folder: Path, stack: AsyncExitStack, say: Callable[[str], None]) -> None:
    open_files.raise_limit()  # here too, for a run that has no workers
    for name, project in config.chosen().items():
        is_over = asyncio.Event()
        stack.push_async_callback(_finish, asyncio.create_task(_feed(name, folder, project, is_over, say)), is_over)


async def _feed(
    name: str, folder: Path, project: str | None, is_over: asyncio.Event, say: Callable[[str], None]
) -> None:
    try:
        async with AsyncExitStack() as stack:
            host = await ProcessClient.start(Tracker, folder, project)
            stack.push_async_callback(host.close)
            while not is_over.is_set():
                await host.call_by_name("feed")
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(is_over.wait(), EVERY_SECONDS)
            await host.call_by_name("feed", True)
    except (Exception, asyncio.CancelledError) as error:
        cause = (str(error).strip() or "it did not finish in time").splitlines()[-1]
        say(
            f"{name} is no longer fed: {cause} Training is not affected, and `skerry track {folder}` fills it in later."
        )


async def _finish(feeding: asyncio.Task[None], is_over: asyncio.Event) -> None:
    is_over.set()
    await asyncio.wait([feeding], timeout=LAST_SECONDS)
    feeding.cancel()
    await asyncio.wait([feeding])
