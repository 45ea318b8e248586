"""The audit: it checks that each group that a run started was trained, dropped with a reason, or is still pending."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

from skerry.storage import episode_store
from skerry.storage.episode_store import Place, StoredGroups
from skerry.storage.events import (
    DamagedLine,
    ElasticJoin,
    Evaluated,
    Event,
    GroupDropped,
    GroupSettled,
    GroupStarted,
    ProgressDiscarded,
    RunFinished,
    RunResumed,
    StepTrained,
)


class FateCounts(TypedDict):
    """How many groups, or episodes, were started, and what became of them."""

    started: int
    trained: int
    pending: int
    dropped: dict[str, int]  # by reason


class AuditReport(TypedDict):
    """What `skerry audit` prints."""

    tasks: NotRequired[dict[str, int]]  # only for a pool of islands: its tasks by fate
    groups: FateCounts
    episodes: FateCounts
    balanced: bool  # whether there are no problems
    problems: list[str]


class GroupStart(NamedTuple):
    """What a group was started with."""

    task: int  # its position in the task order
    size: int  # how many episodes


class GroupEnd(NamedTuple):
    """The end of a group: it was trained in `step`, or dropped while that step's batch was being collected."""

    group: str
    step: int
    drop_reason: str | None  # None if it was trained


class GroupAudit:
    """The fate of each group of one run, from the events that it is fed.

    It keeps no more of an event than it needs, so that a long run opens quickly.
    """

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.started: dict[str, GroupStart] = {}  # by group
        self.stored: dict[str, int] = {}  # each settled group's offset in the training store
        self.ends: list[GroupEnd] = []
        self.island: str | None = None  # the run's id in its pool, if it is an island
        self._evaluated: list[Place] = []
        self._episode_drops: dict[str, list[str]] = {}  # by group: the reasons of episodes that were dropped singly
        self._problems: list[str] = []
        self._last_step = 0
        self._cut_off: list[str] = []  # groups that were running when the run last stopped

        for event in events:
            self.feed(event)

    @property
    def pending(self) -> list[str]:
        """The groups that have started and not ended."""
        return self._not_ended(self.started)

    def feed(self, event: Event) -> None:
        """Take the run's next event."""
        match event:
            case GroupStarted():
                self._start(event)
            case GroupSettled():
                self._settle(event)
            case GroupDropped():
                self.ends.append(GroupEnd(event.group, self._last_step + 1, event.reason))
            case StepTrained():
                self._train(event)
            case Evaluated():
                self._evaluated += episode_store.evaluated_places(event)
            case RunResumed():
                self._cut_off = [group for group in self.started if group not in self.stored]
            case RunFinished():
                self._expect_ended(self.started, "was neither trained nor dropped when the run finished")
            case DamagedLine():
                self._problems.append(event.text.removesuffix("."))
            case ElasticJoin():
                self.island = event.island
            case ProgressDiscarded():
                self.discard(event.after_step, "unmerged")

    def place(self, group: str) -> Place | None:
        """Where the group is stored, or None if it has not settled."""
        if group not in self.stored:
            return None
        return Place(self.stored[group], group)

    def check_stores(self, folder: Path) -> None:
        """Add to the problems each damaged line of the run's stores, and each group that is not where it should be."""
        settled = (Place(offset, group) for group, offset in self.stored.items())
        self._problems += StoredGroups(folder, "train").problems(settled)
        self._problems += StoredGroups(folder, "eval").problems(self._evaluated)

    def discard(self, after_step: int, fate: str) -> None:
        """Give the groups that were trained after a step another fate.

        This is for an island's steps that the syncer has not taken, since no surviving weights hold them.
        """
        # A new list, so that a shallow copy of the audit can be changed alone.
        self.ends = [
            end._replace(drop_reason=fate) if end.drop_reason is None and end.step > after_step else end
            for end in self.ends
        ]

    def trained_tasks(self) -> list[int]:
        """The task of each trained group, as its position in the task order."""
        return [self.started[group].task for group in self._trained_groups()]

    def problems(self) -> list[str]:
        """All that does not add up, in words."""
        problems = list(self._problems)

        end_counts = Counter([end.group for end in self.ends])
        problems += [f"group {group} ended {count} times" for group, count in end_counts.items() if count > 1]
        problems += [f"group {group} ended but was never started" for group in end_counts if group not in self.started]

        unsettled = [group for group in self._trained_groups() if group not in self.stored]
        problems += [f"group {group} was trained before it settled" for group in unsettled]

        task_counts = Counter(self.trained_tasks())
        problems += [f"task {task} was trained {count} times" for task, count in task_counts.items() if count > 1]
        return problems

    def counts(self) -> tuple[Counter[str], Counter[str]]:
        """How many groups, and how many episodes, have each fate: "started", "trained", "pending" or a drop reason."""
        groups_by_fate: dict[str, list[str]] = {"pending": self.pending}
        for end in self.ends:
            groups_by_fate.setdefault(end.drop_reason or "trained", []).append(end.group)

        group_counts = Counter(started=len(self.started))
        episode_counts = Counter(started=self._count_episodes(self.started))
        for fate, groups in groups_by_fate.items():
            # An episode that was dropped singly keeps its own reason, whatever became of its group.
            own_reasons = [reason for group in groups for reason in self._episode_drops.get(group, ())]
            group_counts[fate] += len(groups)
            episode_counts[fate] += self._count_episodes(groups) - len(own_reasons)
            episode_counts.update(own_reasons)

        return group_counts, Counter({fate: count for fate, count in episode_counts.items() if count > 0})

    def _start(self, event: GroupStarted) -> None:
        if event.group in self.started:
            self._problems.append(f"group {event.group} was started twice")
        self.started[event.group] = GroupStart(event.task, event.size)

    def _settle(self, event: GroupSettled) -> None:
        self.stored[event.group] = event.stored
        if any(event.drop_reason):
            self._episode_drops[event.group] = [reason for reason in event.drop_reason if reason]

        start = self.started.get(event.group)
        if start is not None and start.size != len(event.drop_reason):
            self._problems.append(f"group {event.group} settled with another number of episodes")

    def _train(self, event: StepTrained) -> None:
        if event.step != self._last_step + 1:
            self._problems.append(f"step {event.step} follows step {self._last_step}")
        self._last_step = event.step
        self.ends += [GroupEnd(group, event.step, None) for group in event.groups]

        if self._cut_off:
            self._expect_ended(self._cut_off, "was cut off by a stop, and the resume did not drop it")
            self._cut_off = []

    def _trained_groups(self) -> list[str]:
        """The groups that were trained, less any whose start is not known."""
        return [end.group for end in self.ends if end.drop_reason is None and end.group in self.started]

    def _count_episodes(self, groups: Iterable[str]) -> int:
        return sum(self.started[group].size for group in groups if group in self.started)

    def _not_ended(self, groups: Iterable[str]) -> list[str]:
        ended = {end.group for end in self.ends}
        return [group for group in groups if group not in ended]

    def _expect_ended(self, groups: Iterable[str], otherwise: str) -> None:
        self._problems += [f"group {group} {otherwise}" for group in self._not_ended(groups)]


def audit(runs: Mapping[str, GroupAudit]) -> AuditReport:
    """The joint report of these runs, which are given by the names that their problems are listed under."""
    problems: list[str] = []
    groups: Counter[str] = Counter()
    episodes: Counter[str] = Counter()
    for name, run in runs.items():
        problems += [f"{name}: {problem}" for problem in run.problems()]
        group_counts, episode_counts = run.counts()
        groups.update(group_counts)
        episodes.update(episode_counts)

    for unit, counts in (("groups", groups), ("episodes", episodes)):
        accounted_for = counts.total() - counts["started"]
        if counts["started"] != accounted_for:
            problems.append(f"the {unit} that were started are not those trained, dropped and pending")

    return AuditReport(
        groups=_fate_counts(groups),
        episodes=_fate_counts(episodes),
        balanced=not problems,
        problems=problems,
    )


def _fate_counts(counts: Counter[str]) -> FateCounts:
    drop_reasons = sorted(counts.keys() - {"started", "trained", "pending"})
    return FateCounts(
        started=counts["started"],
        trained=counts["trained"],
        pending=counts["pending"],
        dropped={reason: counts[reason] for reason in drop_reasons},
    )
