"""The keys and certificates that Flower needs for TLS and for knowing its nodes."""

import re
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)

from fldp_audit.common.errors import Refusal

_LIFETIME = timedelta(days=3650)
_ADDRESS = re.compile(
    r"(?:\[(?P<ipv6>[0-9a-fA-F:]+)\]|(?P<host>[A-Za-z0-9][A-Za-z0-9.-]*)):(?P<port>[0-9]{1,5})"
)
_SIGNS_CERTIFICATES = x509.KeyUsage(
    key_cert_sign=True,
    crl_sign=False,
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    encipher_only=False,
    decipher_only=False,
)


class Tls(NamedTuple):
    authority: bytes
    certificate: bytes
    key: bytes


def host_and_port(address: str) -> tuple[str, int]:
    if not (found := _ADDRESS.fullmatch(address)) or not 0 < int(found["port"]) < 2**16:
        raise Refusal(
            f"Give the address as HOST:PORT, such as hub.example.org:9092, not as {address!r}."
        )
    return found["host"] or found["ipv6"], int(found["port"])


def new_node_key() -> tuple[bytes, str]:
    """The private key and the public one, each as Flower reads it."""
    key = ec.generate_private_key(ec.SECP384R1())
    public = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    return key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()), public.decode()


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"fldp-audit {name}")])


def new_tls(host: str) -> Tls:
    """The authority's key is thrown away, so it vouches for this one server alone."""
    authority, server = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    today = datetime.now(UTC)

    def issued(
        name: str, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> bytes:
        draft = x509.CertificateBuilder(
            _named("authority"),
            _named(name),
            key.public_key(),
            x509.random_serial_number(),
            today - timedelta(days=1),
            today + _LIFETIME,
        )
        draft = draft.add_extension(x509.BasicConstraints(key is authority, None), critical=True)
        for each in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()),
        ):
            draft = draft.add_extension(each, critical=False)
        return draft.sign(authority, SHA256()).public_bytes(Encoding.PEM)

    try:
        name: x509.GeneralName = x509.IPAddress(ip_address(host))
    except ValueError:
        name = x509.DNSName(host)
    loopback = x509.IPAddress(ip_address("127.0.0.1"))
    return Tls(
        issued("authority", authority, _SIGNS_CERTIFICATES),
        issued("superlink", server, x509.SubjectAlternativeName({name, loopback})),
        server.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )
