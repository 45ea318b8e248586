"""The [islands] section: several runs that train one policy through a syncer."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from skerry.config.types import Address, Section, Url, ZeroToBelowOne

IslandName = Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]


class IslandsConfig(Section):
    """Several runs (islands) that train one policy. Each sends its change of the weights (a push) to the syncer, which
    merges the pushes in rounds. `syncer` to `patience` are for an island, `tls` is for both, and the rest are for the
    syncer."""

    syncer: Url | None = None
    """The syncer's URL. Setting it makes this run an island."""
    name: IslandName | None = None
    """This island's name. No two islands of a syncer may have the same."""
    sync_every: PositiveInt = 2
    """The number of steps between this island's pushes. A push is put off until the one before it has been merged."""
    lead_cap: PositiveInt | None = None
    """After a push, this island takes at most `lead_cap - 1` more steps, and then waits until the push is merged. By
    default it never waits."""
    patience: PositiveFloat = 600.0
    """Seconds for which this island keeps trying to reach the syncer before it stops."""
    tls: bool | None = None
    """Encrypt the traffic, with a certificate that both sides derive from `SKERRY_TOKEN`. By default on, except on a
    loopback address."""
    listen: Address = "127.0.0.1:7433"
    """The host and port that the syncer listens on."""
    rounds: PositiveInt | None = None
    """The number of rounds after which training ends. By default `steps / sync_every`, rounded up."""
    quorum: PositiveInt | None = None
    """The number of pushes that a round needs. By default, more than half of the islands must push. The first round
    waits for the full number, and later rounds need no more pushes than there are islands."""
    grace: NonNegativeFloat = 10.0
    """Seconds that a round waits for the other islands once it has its quorum."""
    max_lag: PositiveInt = 8
    """The syncer refuses a push that is based on weights more than this many rounds old."""
    lease: PositiveFloat = 60.0
    """Seconds of silence after which the syncer drops an island, and gives its tasks to the others."""
    merge: Literal["average", "nesterov", "rda"] = "average"
    """How a round's pushes are combined. "average" takes their weighted mean. "nesterov" adds Nesterov momentum to that
    (as in DiLoCo). "rda" averages their norms and their directions separately."""
    outer_lr: PositiveFloat = 1.0
    """The outer learning rate: the factor on each round's merged change."""
    momentum: ZeroToBelowOne = 0.9
    """The momentum of `merge = "nesterov"`."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if (self.syncer is None) != (self.name is None):
            raise ValueError("an island needs both islands.syncer and islands.name")
        if self.differs_from_default("momentum") and self.merge != "nesterov":
            raise ValueError('islands.momentum needs islands.merge = "nesterov"')
        return self
