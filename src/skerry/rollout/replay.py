"""Another run's trained groups in place of the scheduler, to debug the trainer without generating."""

from pathlib import Path

from skerry.errors import UsageError
from skerry.records import Group
from skerry.rollout.ledger import Ledger
from skerry.storage import episode_store, event_log, json_lines
from skerry.storage.audit import GroupAudit


class Recording:
    """Where each step's groups are stored."""

    def __init__(self, folder: Path, temperature: float, steps: int | None = None) -> None:
        """`steps` is how many of them will be replayed, if not all."""
        events = event_log.read(folder)
        self._stored = episode_store.StoredGroups(folder, "train")
        self._places = _sound_steps(events, self._stored, folder)
        self.steps = len(self._places)
        if not self.steps:
            raise UsageError(f"replay: {folder} has no trained step that can be read.")
        self.has_images = any(episode.images for group in self.groups(1) for episode in group.episodes)
        self.vocabulary: str = event_log.last_start(events).get("vocabulary", "")  # empty if damage took it
        _check_temperature(events, temperature, min(steps or self.steps, self.steps))

    def groups(self, step: int) -> list[Group]:
        return [group for place in self._places[step - 1] if (group := self._stored.get_or_warn(place))]


def _sound_steps(
    events: list[event_log.Event], stored: episode_store.StoredGroups, folder: Path
) -> list[list[episode_store.Place]]:
    """The groups of each step, up to the first step that damage has taken whole. It says what is lost."""
    books = GroupAudit(events)
    steps: list[list[episode_store.Place]] = []
    for event in (event for event in events if event["event"] == "step_trained"):
        step = len(steps) + 1
        if event["step"] < step:  # the line of the resume that voided them is lost
            del steps[max(event["step"], 1) - 1 :]
            break
        places = [place for group in event["groups"] if (place := books.place(group)) and stored.has(place)]
        if event["step"] > step or not places:
            break
        if len(places) < len(event["groups"]):
            json_lines.warn(
                f"replay: step {step} of {folder} has lost {len(event['groups']) - len(places)} of its groups to "
                "damage. It is trained on the others, so the weights will differ from that run's."
            )
        steps.append(places)
    reached = (event["step"] for event in events if event["event"] in ("step_trained", "checkpoint_saved"))
    if max(reached, default=0) > len(steps):
        json_lines.warn(f"replay: step {len(steps) + 1} of {folder} is lost to damage, so the replay ends before it.")
    return steps


def _check_temperature(events: list[event_log.Event], temperature: float, steps: int) -> None:
    """Refuse a recording with a trained group that was sampled at another temperature. A resume may change it."""
    current = None
    sampled_at: dict[str, float | None] = {}  # by group
    first_steps: dict[float, int] = {}  # by temperature
    for event in events:
        match event["event"]:
            case "run_started" | "run_resumed":
                current = (event.get("settings") or event["fixed"]).get("rollout.temperature")  # as format 1 has it
            case "group_started":
                sampled_at[event["group"]] = current
            case "step_trained" if event["step"] <= steps:
                for group in event["groups"]:
                    if (known := sampled_at.get(group)) is not None:
                        first_steps.setdefault(known, event["step"])
    if len(first_steps) > 1:
        stretches = ", ".join(f"{value} from step {step}" for value, step in first_steps.items())
        raise UsageError(
            f"replay: its episodes were sampled at several values of rollout.temperature ({stretches}), "
            "and a replay trains at one. Set the first, and set steps to end before the second."
        )
    for value in first_steps.keys() - {temperature}:
        raise UsageError(f"replay: its episodes were sampled at rollout.temperature = {value}. Set that.")


class Replay:
    is_busy = False
    stale_drops = 0

    def __init__(self, recording: Recording, steps: int, ledger: Ledger) -> None:
        self._recording, self._steps, self._ledger = recording, steps, ledger

    async def next_batch(self) -> list[Group]:
        ledger = self._ledger
        # Groups are open here only if the run was stopped in the middle of their step.
        if not ledger.open and ledger.step < self._steps:
            for stored in self._recording.groups(ledger.step + 1):
                group = ledger.start(stored.task, stored.attempt, stored.version, len(stored.episodes))
                group.episodes = stored.episodes
                ledger.settle(group)
        return list(ledger.open.values())

    async def close(self) -> None:
        """Nothing runs."""
