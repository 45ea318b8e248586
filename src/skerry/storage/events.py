"""Every event that the event log can hold, as a typed record. docs/formats.md describes their JSON.

To add an event, define its class here and list it in `LoggedEvent`. The tag is its `event` key on disk.
"""

from time import time as unix_time
from typing import Any, Self

import msgspec

from skerry.storage.reports import Count, GroupSummary, Record, StepReport, StepSeconds


def _now() -> float:
    return round(unix_time(), 3)


class _Event(Record, tag_field="event", kw_only=True):
    """Something that happened, at the time when the record was made."""

    time: float = msgspec.field(default_factory=_now)


# A run's life


class Start(_Event, kw_only=True):
    """What each start of a run or a syncer records, be it the first or a resume."""

    format: int
    skerry: str | None = None  # the release
    step: int  # that it goes on from. A syncer's steps are its rounds
    steps: int
    success_threshold: float
    vocabulary: str = ""  # a digest of the model's; a syncer has none
    fixed: dict[str, Any]  # what a resume may not change
    settings: dict[str, Any] | None = None  # by dotted key; format 1 has none
    former_best: list[int] = []  # steps that were the best before the evaluation was changed
    began_in_format_1: bool = False
    url: str | None = None  # where a syncer listens

    @property
    def is_syncer(self) -> bool:
        return self.fixed.get("command") == "syncer"


class RunStarted(Start, tag="run_started", kw_only=True):
    """The first start of a run or a syncer."""

    log_offset: Count | None = msgspec.field(default=None, name="tape_offset")  # a syncer writes it; it voids nothing

    def as_resume(self, log_offset: int, changes: dict[str, list[Any]]) -> RunResumed:
        """The same facts, for a later start."""
        fields: dict[str, Any] = msgspec.structs.asdict(self) | {"log_offset": log_offset}
        return RunResumed(**fields, changes=changes)


class RunResumed(Start, tag="run_resumed", kw_only=True):
    """A later start. It voids the events from `log_offset` up to itself, which followed its checkpoint."""

    log_offset: Count = msgspec.field(name="tape_offset")
    changes: dict[str, list[Any]] | None = None  # each changed setting's value before and now; format 1 has none


class CheckpointSaved(_Event, tag="checkpoint_saved"):
    """The checkpoint of a step is whole and on disk."""

    step: int


class RunFinished(_Event, tag="run_finished"):
    """The run has ended and exported its model, at `step` of the `steps` that were planned."""

    step: int
    steps: int


class RunStopped(_Event, tag="run_stopped"):
    """The run has ended early, by an error or an interrupt."""

    cause: str


class Notice(_Event, tag="notice"):
    """A message for the user."""

    text: str


# Groups, steps and evaluations


class GroupStarted(_Event, tag="group_started"):
    """The `size` episodes of a group have begun. The group is pending until it is trained or dropped."""

    group: str
    task: int  # its position in the task order
    size: Count
    version: int  # of the policy


class GroupSettled(GroupSummary, tag_field="event", tag="group_settled", kw_only=True):
    """All episodes of a group have ended, and the group is in the episode store.

    It is itself a `GroupSummary`, since the summary's fields are stored beside `group` and not inside an object.
    """

    group: str
    time: float = msgspec.field(default_factory=_now)

    @classmethod
    def of(cls, group: str, summary: GroupSummary) -> Self:
        """The event for the group with this id."""
        return cls(group=group, **msgspec.structs.asdict(summary))


class GroupDropped(_Event, tag="group_dropped"):
    """A group will not be trained."""

    group: str
    reason: str


class CarryOver(_Event, tag="rl_rollout_carry_over"):
    """How much of a step's batch was begun under an older version of the policy."""

    step: int
    execution_mode: str  # "colocated" or "partitioned", a hyphen, and "serial" or "overlap"
    carried_groups: int
    carried_episodes: int
    carried_tokens: int
    older_version_tokens: int  # those of the carried tokens that an older version sampled
    stale_dropped_groups: int


class StepTrained(_Event, tag="step_trained"):
    """The trainer has taken a step on the groups with these ids."""

    step: int
    groups: list[str]
    report: StepReport
    seconds: StepSeconds


class Evaluated(_Event, tag="evaluated"):
    """A version of the policy has played the tasks of an evaluation set."""

    version: int
    set: str
    groups: list[GroupSummary]
    scoring: str | None = None  # a digest of the set, the reward and the settings; format 1 has none


class LossMeasured(_Event, tag="loss_measured"):
    """The evaluation of supervised training: the mean loss of a held-out set's tokens."""

    version: int
    set: str
    loss: float | None
    rows: int
    errors: int  # rows that could not be scored
    scoring: str | None = None  # as in `Evaluated`


# In an island's log


class ElasticJoin(_Event, tag="elastic_join"):
    """This island has joined the pool."""

    island: str
    round: int


class PushSent(_Event, tag="push_sent"):
    """This island is sending the change of its weights up to `step`, relative to the weights of `round`."""

    step: int
    round: int
    bytes: int


class GlobalApplied(_Event, tag="global_applied"):
    """This island has applied a merged round to its weights."""

    round: int
    own: bool  # whether the round holds a push of its own
    bytes: int


class ProgressDiscarded(_Event, tag="progress_discarded"):
    """This island has given up its later steps, which the syncer did not take."""

    after_step: int


class FinalCut(_Event, tag="final_cut"):
    """This island holds the pool's final weights."""

    round: int
    digest: str | None


class ElasticLeave(_Event, tag="elastic_leave"):
    """This island has left the pool."""

    reason: str
    sent: bool  # whether its message to the syncer went out
    not_sent: str | None = None  # why it did not


# In a syncer's log


class PoolJoin(_Event, tag="pool_join"):
    """An island has entered the pool, and has a session until it leaves."""

    session: str
    island: str  # tells apart two runs that have had one name
    name: str
    reason: str  # "joined" or "rejoined"
    round: int
    groups: int  # that a push of its will hold
    data: str  # a digest of its tasks


class TasksLeased(_Event, tag="tasks_leased"):
    """The tasks at these positions are an island's to train."""

    session: str
    tasks: list[int]


class PushAccepted(_Event, tag="push_accepted"):
    """An island's push is on the syncer's disk, and the next round will hold it."""

    session: str
    island: str
    name: str
    push: str  # its id
    round: int  # whose weights it is relative to
    step: int  # the island's last step in it
    tasks: list[int]  # that it trained
    dropped: list[int]  # tasks that it gave up
    bytes: int


class RoundMerged(_Event, tag="round_merged"):
    """The waiting pushes have been merged into the pool's weights."""

    round: int
    shares: dict[str, float]  # each push's weight, by its id
    names: list[str]  # of the islands that pushed
    pool: int  # how many islands were training
    groups: int
    bytes_in: int  # of the pushes
    bytes: int  # of the merged change
    seconds: float


class PoolLeave(_Event, tag="pool_leave"):
    """An island's session has ended, and its leased tasks are free again."""

    session: str
    island: str
    name: str
    reason: str


class IslandRefused(_Event, tag="island_refused"):
    """The syncer has refused an island's request."""

    name: str
    cause: str
    in_a_row: int = 0  # refusals of this island so far, this one included


# Given by a reader, and never written


class DamagedLine(Record, tag_field="event", tag="damaged"):
    """Stands in for a line that is damaged or missing."""

    text: str  # says which, for the user


class UnknownEvent(Record, tag_field="event", tag="unknown"):
    """Stands in for an event of a kind that a later release has added."""

    kind: str
    time: float | None = None


Evaluation = Evaluated | LossMeasured
PoolChange = PoolJoin | TasksLeased | PushAccepted | RoundMerged | PoolLeave

LoggedEvent = (
    RunStarted
    | RunResumed
    | CheckpointSaved
    | RunFinished
    | RunStopped
    | Notice
    | GroupStarted
    | GroupSettled
    | GroupDropped
    | CarryOver
    | StepTrained
    | Evaluation
    | ElasticJoin
    | PushSent
    | GlobalApplied
    | ProgressDiscarded
    | FinalCut
    | ElasticLeave
    | PoolChange
    | IslandRefused
)
Event = LoggedEvent | DamagedLine | UnknownEvent


def kind_of(event: Event | type[Event]) -> str:
    """The event's name on disk and in messages, such as "step_trained"."""
    return str(event.__struct_config__.tag)


def time_of(event: Event | None) -> float | None:
    """When the event happened, if that is known."""
    if event is None or isinstance(event, DamagedLine):
        return None
    return event.time
