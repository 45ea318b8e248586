"""TLS between islands and syncer. Both derive one certificate from the secret, so none is handed out or renewed."""

import datetime
import hashlib
import ssl
import tempfile

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

SERVER_NAME = "skerry-syncer"


def server_context(secret: str) -> ssl.SSLContext:
    key = _key(secret)
    context = _context(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile(buffering=0) as file:  # `ssl` reads a key only from a file
        file.write(_certificate(key) + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        context.load_cert_chain(file.name)
    return context


def client_context(secret: str) -> ssl.SSLContext:
    """A context that trusts only a syncer with the same secret."""
    context = _context(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=_certificate(_key(secret)).decode())
    return context


def _context(protocol: int) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context


def _key(secret: str) -> Ed25519PrivateKey:
    # Slow on purpose: anyone may fetch the certificate, and test guesses against it.
    seed = hashlib.scrypt(secret.encode(), salt=SERVER_NAME.encode(), n=2**15, r=8, p=1, maxmem=2**26, dklen=32)
    return Ed25519PrivateKey.from_private_bytes(seed)


def _certificate(key: Ed25519PrivateKey) -> bytes:
    name = x509.Name.from_rfc4514_string(f"CN={SERVER_NAME}")
    builder = (
        x509.CertificateBuilder()
        .issuer_name(name)
        .subject_name(name)
        .public_key(key.public_key())
        .serial_number(1)
        .not_valid_before(datetime.datetime(2020, 1, 1))
        .not_valid_after(datetime.datetime(9999, 1, 1))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
    )
    return builder.sign(key, None).public_bytes(Encoding.PEM)
