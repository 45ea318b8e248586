"""The settings of islands and their syncer."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from skerry.config.types import Address, Section, Url

Name = Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]


class IslandsConfig(Section):
    syncer: Url | None = None
    """The syncer's URL, which makes this run an island."""
    name: Name | None = None
    """This island's name in the pool."""
    sync_every: PositiveInt = 2
    """An island pushes after this many steps, or later if its last push is not merged by then."""
    lead_cap: PositiveInt | None = None
    """An island takes at most this many steps, less one, on top of its own unmerged push. By default it never waits."""
    patience: PositiveFloat = 600.0
    """Seconds for which an island goes on trying to reach the syncer."""
    tls: bool | None = None
    """Encrypt the traffic, with a certificate that both sides derive from SKERRY_TOKEN. By default off loopback."""
    listen: Address = "127.0.0.1:7433"
    """The syncer's address."""
    rounds: PositiveInt | None = None
    """Merges until the run ends. By default steps / sync_every."""
    quorum: PositiveInt | None = None
    """Pushes that a round needs, by default from more than half of the pool. The first round waits for this many, and
    later ones for no more than the pool has."""
    grace: NonNegativeFloat = 10.0
    """Seconds for which a round with a quorum waits for the rest of the pool."""
    max_lag: PositiveInt = 8
    """A push that starts from weights more than this many rounds old is refused."""
    lease: PositiveFloat = 60.0
    """Seconds of silence after which an island is out of the pool, and its tasks go back."""
    merge: Literal["average", "nesterov", "rda"] = "average"
    """Plain averaging, that with Nesterov momentum, or radial-directional averaging."""
    outer_lr: PositiveFloat = 1.0
    """The factor on each round's merged change."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """For "nesterov"."""

    @model_validator(mode="after")
    def _island_has_both(self) -> Self:
        if (self.syncer is None) != (self.name is None):
            raise ValueError("an island needs both islands.syncer and islands.name")
        if self.momentum != 0.9 and self.merge != "nesterov":
            raise ValueError('islands.momentum needs islands.merge = "nesterov"')
        return self
