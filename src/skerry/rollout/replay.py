"""Replay: training on another run's stored groups, to debug the trainer without generating."""

from pathlib import Path

from skerry.errors import UsageError
from skerry.records import Group
from skerry.rollout.batch_source import BatchSource, Progress
from skerry.rollout.ledger import Ledger
from skerry.storage import episode_store, event_log, json_lines
from skerry.storage.audit import GroupAudit
from skerry.storage.episode_store import Place, StoredGroups
from skerry.storage.events import CheckpointSaved, Event, GroupStarted, Start, StepTrained


class Recording:
    """The groups that each step of an earlier run trained. Making one checks that they can be replayed.

    `temperature` is the one that the replay trains at, and `steps` is how many steps it takes, if not all.
    """

    def __init__(self, folder: Path, temperature: float, steps: int | None = None) -> None:
        history = event_log.read_events(folder)
        self._store = episode_store.StoredGroups(folder, "train")
        self._places_by_step = _readable_steps(history, self._store, folder)
        self.steps = len(self._places_by_step)
        if not self.steps:
            raise UsageError(f"replay: {folder} has no trained step that can be read.")

        self.has_images = any(episode.images for group in self.groups(1) for episode in group.episodes)
        self.vocabulary = event_log.latest_start(history).vocabulary  # a digest; empty if that line is damaged
        _check_temperature(history, temperature, min(steps or self.steps, self.steps))

    def groups(self, step: int) -> list[Group]:
        """The groups of a step, counted from 1. One that can no longer be read is left out, with a warning."""
        groups = (self._store.get_or_warn(place) for place in self._places_by_step[step - 1])
        return [group for group in groups if group is not None]


class Replay(BatchSource):
    """The source of batches that hands out the first `steps` steps of a recording."""

    def __init__(self, recording: Recording, steps: int, ledger: Ledger) -> None:
        self._recording = recording
        self._steps = steps
        self._ledger = ledger

    @property
    def is_busy(self) -> bool:
        return False

    @property
    def stale_drops(self) -> int:
        return 0

    def progress(self) -> Progress:
        return Progress(self._ledger.step + 1, self._steps)

    async def next_batch(self) -> list[Group]:
        """Copy the next step's groups into this run, and return them."""
        ledger = self._ledger
        # Groups are open here only if the run was stopped in the middle of their step.
        if not ledger.open and ledger.step < self._steps:
            for recorded in self._recording.groups(ledger.step + 1):
                group = ledger.start(recorded.task, recorded.attempt, recorded.version, len(recorded.episodes))
                group.episodes = recorded.episodes
                ledger.settle(group)
        return list(ledger.open.values())


def _readable_steps(history: list[Event], store: StoredGroups, folder: Path) -> list[list[Place]]:
    """Where each step's groups are stored, up to the first step that is wholly lost. It warns of every loss."""
    audit = GroupAudit(history)
    steps: list[list[Place]] = []
    for event in history:
        if not isinstance(event, StepTrained):
            continue

        expected_step = len(steps) + 1
        if event.step < expected_step:
            # A resume voided the steps from this one on, and its own line is lost.
            del steps[max(event.step, 1) - 1 :]
            break

        logged = (audit.place(group_id) for group_id in event.groups)
        places = [place for place in logged if place is not None and store.has(place)]
        if event.step > expected_step or not places:
            break
        if lost := len(event.groups) - len(places):
            json_lines.warn(
                f"replay: step {event.step} of {folder} has lost {lost} of its groups to damage. "
                "It is trained on the others, so the weights will differ from that run's."
            )
        steps.append(places)

    last_step = max((event.step for event in history if isinstance(event, StepTrained | CheckpointSaved)), default=0)
    if last_step > len(steps):
        json_lines.warn(f"replay: step {len(steps) + 1} of {folder} is lost to damage, so the replay ends before it.")
    return steps


def _check_temperature(history: list[Event], temperature: float, steps: int) -> None:
    """Refuse a recording whose first `steps` steps trained a group that was sampled at another temperature."""
    first_steps = _first_step_by_temperature(history, steps)
    if len(first_steps) > 1:
        stretches = ", ".join(f"{value} from step {step}" for value, step in first_steps.items())
        raise UsageError(
            f"replay: its episodes were sampled at several values of rollout.temperature ({stretches}), "
            "and a replay trains at one. Set the first, and set steps to end before the second."
        )
    for recorded in first_steps:
        if recorded != temperature:
            raise UsageError(f"replay: its episodes were sampled at rollout.temperature = {recorded}. Set that.")


def _first_step_by_temperature(history: list[Event], steps: int) -> dict[float, int]:
    """Each temperature that trained groups were sampled at, with its first step. A resume may have changed it."""
    current: float | None = None
    by_group: dict[str, float | None] = {}
    first_steps: dict[float, int] = {}
    for event in history:
        match event:
            case Start():
                settings = event.settings or event.fixed  # format 1 has the temperature among the fixed values
                current = settings.get("rollout.temperature")
            case GroupStarted():
                by_group[event.group] = current
            case StepTrained() if event.step <= steps:
                for group_id in event.groups:
                    if (temperature := by_group.get(group_id)) is not None:
                        first_steps.setdefault(temperature, event.step)
    return first_steps
