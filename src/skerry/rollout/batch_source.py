"""The protocol between the training loop and whatever gives it batches."""

from typing import NamedTuple, Protocol

from skerry.records import Group


class Progress(NamedTuple):
    """A place on the learning rate's schedule."""

    next_step: int  # counted from 1
    steps: int


class BatchSource(Protocol):
    """A source of batches: the scheduler (for RL and SFT), a replay, or an island around a scheduler.

    The loop calls `start` once, then `next_batch`, `progress` and `after_update` in each step, and `close` at the end.
    A source records in the ledger each group that it starts, settles or drops. The loop records those that it trains.
    """

    @property
    def is_busy(self) -> bool:
        """Whether groups are running now."""

    @property
    def stale_drops(self) -> int:
        """How many groups were dropped as stale to let the last batch go."""

    async def start(self) -> None:
        """Get ready for the first batch. `close` is called even if this fails."""
        return

    async def next_batch(self) -> list[Group]:
        """Wait for the groups of the next step. An empty list ends the run."""

    def progress(self) -> Progress:
        """Where the next step lies on the learning rate's schedule."""

    async def after_update(self) -> dict[str, float]:
        """Change the trainer's new weights, if need be, before the engine gets them.

        Returns the seconds that the source has cost this step, by name, for the event log.
        """
        return {}

    async def close(self) -> None:
        """Stop all that is running."""
        return
