"""What an island and the syncer send each other, and how each knows the other."""

import datetime
import hashlib
import ipaddress
import os
import ssl
import tempfile
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from skerry.config.islands import IslandName
from skerry.errors import UsageError

PROTOCOL = 2
FRAGMENT_BYTES = 2**22
TLS_NAME = "skerry-syncer"
SHORTEST_TOKEN = 16
MOST_LEASES = 2**20  # that one island holds

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Message(BaseModel):
    model_config = ConfigDict(strict=True)


class Join(Message):
    name: IslandName
    island: Annotated[str, Field(max_length=100)]  # tells apart two runs that have had one name
    groups: PositiveInt  # that a push of its will hold
    settings: dict[str, Any]
    data: Annotated[str, Field(max_length=100)]


class Beat(Message):
    round: NonNegativeInt  # the latest that it knows of


class Lease(Message):
    """For the tasks numbered from `seen` up to `wanted`, so that asking again gives the same ones."""

    seen: NonNegativeInt
    wanted: NonNegativeInt


class Commit(Message):
    round: NonNegativeInt  # of its anchor
    step: PositiveInt
    tasks: Annotated[list[int], Field(min_length=1)]
    dropped: list[int]
    digest: Digest  # of the file


class Leave(Message):
    reason: Literal["finished", "stopped", "failed"]
    digest: Digest | None = None  # of its final weights


def token() -> str:
    secret = os.getenv("SKERRY_TOKEN", "").strip()
    if len(secret) < SHORTEST_TOKEN or not (secret.isascii() and secret.isprintable()):
        raise UsageError(
            f"Set SKERRY_TOKEN to one secret of at least {SHORTEST_TOKEN} ASCII characters, for the syncer and all "
            "islands. `openssl rand -hex 32` makes one."
        )
    return secret


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def tls(secret: str, is_server: bool) -> ssl.SSLContext:
    """Both sides derive the one certificate from the secret, so there is none to hand out or to renew."""
    from cryptography import x509
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    # Slow on purpose: anyone may fetch the certificate, and test guesses against it.
    seed = hashlib.scrypt(secret.encode(), salt=TLS_NAME.encode(), n=2**15, r=8, p=1, maxmem=2**26, dklen=32)
    key, name = Ed25519PrivateKey.from_private_bytes(seed), x509.Name.from_rfc4514_string(f"CN={TLS_NAME}")
    unsigned = (
        x509.CertificateBuilder().issuer_name(name).subject_name(name).public_key(key.public_key()).serial_number(1)
    )
    unsigned = unsigned.not_valid_before(datetime.datetime(2020, 1, 1)).not_valid_after(datetime.datetime(9999, 1, 1))
    certificate = unsigned.add_extension(x509.SubjectAlternativeName([x509.DNSName(TLS_NAME)]), False).sign(key, None)
    public = certificate.public_bytes(forms.Encoding.PEM)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    if is_server:
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(public + key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption()))
            context.load_cert_chain(file.name)
    else:
        context.load_verify_locations(cadata=public.decode())
    return context


def file_digest(path: os.PathLike[str] | str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
