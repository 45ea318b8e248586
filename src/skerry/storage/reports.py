"""The reports that events carry: of a finished group, of a training step, and of the step's time.

A number that was not finite is stored as null. So it is NaN or infinite in a new report, and None in one that was read.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0)]


class Record(msgspec.Struct, omit_defaults=True):
    """A typed JSON object of the event log.

    A field that has its default value is not stored, and a stored key that is no field is ignored. So a new field
    needs a default, and then older and newer releases can read each other's logs.
    """


class GroupSummary(Record, kw_only=True):
    """What the metrics need to know of a finished group. Each list has an entry for each episode."""

    reward: list[float | None]
    success: list[float | None]
    parts: dict[str, list[float | None]]  # of the reward, by name
    drop_reason: list[str | None]
    tokens: list[Count]  # that were sampled
    turns: list[Count]
    samples: list[Count]
    truncated: list[bool]
    spoiled: list[bool] | None = None  # format 1 has no such list
    logprob: list[float | None]  # of all sampled tokens together; None if the episode was dropped
    oldest_version: int | None  # of the policies that sampled its usable episodes
    stored: Count  # the group's offset in its episode store

    def is_spoiled(self, episode: int) -> bool:
        """Whether the episode with this index failed, and so has no score of its own."""
        return self.spoiled is not None and self.spoiled[episode]


class UpdateReport(Record, kw_only=True):
    """The optimizer updates that one model, the policy or the critic, got in a training step."""

    lr: float | None
    losses: Sequence[float | None]  # one for each update that was applied
    grad_norms: Sequence[float | None]  # likewise
    skipped_updates: int  # whose gradient was not finite
    token_sums: Mapping[str, float | None]  # each diagnostic's sum over the trained tokens, whose count is "tokens"


class CriticReport(UpdateReport, kw_only=True):
    """The critic's part of a training step."""

    explained_variance: float | None = None  # unknown if all returns are equal


class StepReport(UpdateReport, kw_only=True):
    """The trainer's report of a step. The inherited fields are the policy's."""

    packed_tokens: int  # that were computed
    unpacked_tokens: int  # that would have been computed if sequences shared no prefix
    critic: CriticReport | None = None


class StepSeconds(Record, kw_only=True):
    """Where a step's time went."""

    step: float  # the whole step
    wait: float  # for the batch
    train: float
    islands_wait: float | None = None  # on an island: for the syncer
    islands_codec: float | None = None  # on an island: to encode its push and apply the pool's rounds
