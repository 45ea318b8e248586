"""The messages that an island and the syncer send each other."""

import hashlib
import ipaddress
import os
from http import HTTPStatus
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from skerry.config.islands import IslandName
from skerry.errors import UsageError

PROTOCOL = 2
FRAGMENT_BYTES = 2**22
SHORTEST_TOKEN = 16
MOST_LEASES = 2**20  # that one island holds

# What the syncer's refusals mean. After the first, an island gives up, and after the others it can join again.
MISMATCH = HTTPStatus.CONFLICT  # it does not fit the pool
OUT_OF_POOL = HTTPStatus.GONE  # its lease has expired, or it has fallen too far behind
TOO_LARGE = HTTPStatus.REQUEST_ENTITY_TOO_LARGE
BAD_PUSH = HTTPStatus.UNPROCESSABLE_ENTITY
LAST_ROUND_IS_OVER = HTTPStatus.LOCKED

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Message(BaseModel):
    model_config = ConfigDict(strict=True)


# From an island


class Join(Message):
    """Asks for a session in the pool. The answer is a `Welcome`."""

    name: IslandName
    island: Annotated[str, Field(max_length=100)]  # tells apart two runs that have had one name
    groups: PositiveInt  # that a push of its will hold
    settings: dict[str, Any]  # those that the pool must share
    data: Annotated[str, Field(max_length=100)]  # a digest of its tasks


class Beat(Message):
    """A heartbeat. The answer is a `Status`, as soon as there is news."""

    round: NonNegativeInt  # the latest that it knows of


class Lease(Message):
    """Asks for the island's tasks number `seen` up to `wanted`, so that asking again gives the same `Leased`."""

    seen: NonNegativeInt
    wanted: NonNegativeInt


class Commit(Message):
    """Says that a push has been uploaded, and what it holds."""

    round: NonNegativeInt  # of the weights that its change is relative to
    step: PositiveInt
    tasks: Annotated[list[int], Field(min_length=1)]  # that it trained
    dropped: list[int]  # tasks that it gave up
    digest: Digest  # of the file


class Leave(Message):
    """Ends a session."""

    reason: Literal["finished", "stopped", "failed"]
    digest: Digest | None = None  # of its final weights


# From the syncer


class Status(Message):
    """Where the pool stands, and this island in it."""

    round: int  # the latest that is merged
    rounds: int  # until the run ends
    snapshot: int  # the latest round whose whole weights can be fetched
    push: str | None  # the island's latest that was accepted
    merged_in: int | None  # the round that holds that push
    accepted_step: int  # the island's last step in that push
    final_digest: str | None  # of the weights, once the last round is merged


class Welcome(Status):
    """The start of a session."""

    session: str
    lease: float  # the seconds of silence after which a session ends
    start_digest: str  # of the weights before the first round


class Leased(Message):
    """Tasks that are the island's to train, by their positions."""

    tasks: list[int]


class Done(Message):
    """The answer to a request that needs none."""


def token() -> str:
    """The pool's secret, from the environment."""
    secret = os.getenv("SKERRY_TOKEN", "").strip()
    if len(secret) < SHORTEST_TOKEN or not (secret.isascii() and secret.isprintable()):
        raise UsageError(
            f"Set SKERRY_TOKEN to one secret of at least {SHORTEST_TOKEN} ASCII characters, for the syncer and all "
            "islands. `openssl rand -hex 32` makes one."
        )
    return secret


def needs_tls(host: str, setting: bool | None) -> bool:
    """What `islands.tls` means for this host. Unset, it is on for all but loopback."""
    if setting is not None:
        return setting
    try:
        return not ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host != "localhost"


def file_digest(path: os.PathLike[str] | str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
