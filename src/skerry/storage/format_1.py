"""Checks of lines without a checksum, as format 1 wrote them. Damage to one shows only as a wrong key or type."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

Number = float | None  # one that was not finite is null
Count = Annotated[int, Field(ge=0)]


class Timed(TypedDict):
    time: float


class Started(Timed):
    format: int
    step: int
    steps: int
    success_threshold: float
    fixed: dict[str, Any]
    vocabulary: NotRequired[str]  # a syncer has none


class Resumed(Started):
    tape_offset: Count


class GroupStarted(Timed):
    group: str
    task: int
    size: Count
    version: int


class Summary(TypedDict):
    reward: Annotated[list[Number], Field(min_length=1)]
    success: list[Number]
    parts: dict[str, list[Number]]
    drop_reason: list[str | None]
    tokens: list[Count]
    turns: list[Count]
    samples: list[Count]
    truncated: list[bool]
    logprob: list[Number]
    oldest_version: int | None
    stored: Count


class GroupSettled(Timed, Summary):
    group: str


class GroupDropped(Timed):
    group: str
    reason: str


class Updates(TypedDict):
    lr: Number
    losses: list[Number]
    grad_norms: list[Number]
    skipped_updates: int
    token_sums: dict[str, Number]


class CriticReport(Updates):
    explained_variance: NotRequired[Number]


class Report(Updates):
    packed_tokens: int
    unpacked_tokens: int
    critic: NotRequired[CriticReport | None]


class Seconds(TypedDict):
    step: float
    wait: float
    train: float
    islands_wait: NotRequired[float]
    islands_codec: NotRequired[float]


class AtStep(Timed):
    step: int


class StepTrained(AtStep):
    groups: list[str]
    report: Report
    seconds: Seconds


class Finished(AtStep):
    steps: int


def _has_equal_lists(summary: Any) -> Any:
    lists = [value for value in [*summary.values(), *summary["parts"].values()] if isinstance(value, list)]
    if len({*map(len, lists)}) > 1:
        raise ValueError("each list has an entry for each episode")
    return summary


class Evaluated(Timed):
    version: int
    set: str
    groups: Annotated[list[Annotated[Summary, AfterValidator(_has_equal_lists)]], Field(min_length=1)]


class LossMeasured(Timed):
    version: int
    set: str
    loss: Number
    rows: Annotated[int, Field(gt=0)]
    errors: int


class Notice(Timed):
    text: str


class IslandJoined(Timed):
    island: str
    round: int


class Discarded(Timed):
    after_step: int


class Refused(Timed):
    name: str
    cause: str


class PoolLeave(Timed):
    session: str
    name: str
    reason: str


class PoolJoin(PoolLeave):
    island: str
    groups: int
    data: str


class Leased(Timed):
    session: str
    tasks: list[int]


class PushAccepted(Leased):
    push: str
    island: str
    name: str
    step: int
    dropped: list[int]
    bytes: int


class RoundMerged(Timed):
    round: int
    shares: dict[str, float]
    names: list[str]
    pool: int
    groups: int
    bytes_in: int
    bytes: int
    seconds: float


class StoredMessage(TypedDict):
    role: str


class StoredEpisode(TypedDict):
    # The tokens kept and added, the ids, their log-probs and versions, and why the turn ended.
    turns: list[tuple[Count, list[int], list[int], list[Number], list[int], Literal["stop", "length"]]]
    messages: list[StoredMessage]
    branches: list[list[StoredMessage]]
    reward: Number
    success: Number
    parts: dict[str, Number]
    info: dict[str, Any]
    drop_reason: str | None
    error: str | None
    turn_rewards: list[Number]
    images: list[str]
    limited: bool


class StoredTask(TypedDict):
    position: int
    row: dict[str, Any]
    prompt: Any
    answer: Any


class StoredGroup(TypedDict):
    format: Literal[1]
    id: str
    task: StoredTask
    attempt: int
    version: int
    episodes: list[StoredEpisode]
    images: dict[str, str]


SHAPES: dict[str, Any] = {
    "run_started": Started,
    "run_resumed": Resumed,
    "group_started": GroupStarted,
    "group_settled": Annotated[GroupSettled, AfterValidator(_has_equal_lists)],
    "group_dropped": GroupDropped,
    "rl_rollout_carry_over": AtStep,
    "step_trained": StepTrained,
    "evaluated": Evaluated,
    "loss_measured": LossMeasured,
    "checkpoint_saved": AtStep,
    "run_finished": Finished,
    "run_stopped": Timed,
    "notice": Notice,
    "elastic_join": IslandJoined,
    "push_sent": Timed,
    "global_applied": Timed,
    "final_cut": Timed,
    "progress_discarded": Discarded,
    "elastic_leave": Timed,
    "island_refused": Refused,
    "pool_join": PoolJoin,
    "pool_leave": PoolLeave,
    "tasks_leased": Leased,
    "push_accepted": PushAccepted,
    "round_merged": RoundMerged,
}
EVENTS = {kind: TypeAdapter(shape) for kind, shape in SHAPES.items()}
GROUP = TypeAdapter(StoredGroup)


def is_event(record: dict[str, Any]) -> bool:
    kind = record.get("event")
    return isinstance(kind, str) and kind in EVENTS and _fits(EVENTS[kind], record)


def is_group(record: dict[str, Any]) -> bool:
    try:
        # A strict check takes only a tuple as a tuple.
        episodes = [episode | {"turns": [*map(tuple, episode["turns"])]} for episode in record["episodes"]]
    except (KeyError, TypeError):
        return False
    return _fits(GROUP, record | {"episodes": episodes})


def _fits(shape: TypeAdapter[Any], record: dict[str, Any]) -> bool:
    try:
        shape.validate_python(record, strict=True)
    except ValidationError:
        return False
    return True
