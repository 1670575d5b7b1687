"""Each party's keys, the card that shows them to the others, and the channel between two parties."""

import os
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, Self, TypeVar

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import Field

from fldp_audit.common import serial
from fldp_audit.findings.testimony import digest

CARD_FORMAT = 1
Role = Literal["site", "coordinator"]
Key = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Signed = TypeVar("Signed")

_NONCE_BYTES = 12


def new_secret() -> str:
    return os.urandom(32).hex()


def exchange_key_of(secret: str) -> str:
    key = X25519PrivateKey.from_private_bytes(bytes.fromhex(secret))
    return key.public_key().public_bytes_raw().hex()


def digest_of(value: Any) -> str:
    return digest(serial.plain(value))


@dataclass(frozen=True, kw_only=True)
class Card:
    """It holds no secret. Whoever pins it must have had it, or its fingerprint, from the party itself."""

    format: int = CARD_FORMAT
    role: Role
    name: str
    signing_key: Key
    exchange_key: Key
    node_key: str | None = None  # by which the superlink knows a site's node
    address: str | None = None  # of a coordinator's superlink
    certificate: str | None = None  # of the authority that vouches for that address

    @property
    def fingerprint(self) -> str:
        return digest_of(self)[:32]


def _to_sign(statement: Any) -> bytes:
    unsigned = replace(statement, signature="")
    return f"fldp-audit {type(statement).__name__} {digest_of(unsigned)}".encode()


def is_signed_by(statement: Any, signing_key: str) -> bool:
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(signing_key))
        key.verify(bytes.fromhex(statement.signature), _to_sign(statement))
    except (InvalidSignature, ValueError):
        return False
    return True


@dataclass(frozen=True)
class Keys:
    signing: Key = field(repr=False)
    exchange: Key = field(repr=False)

    @classmethod
    def new(cls) -> Self:
        return cls(new_secret(), new_secret())

    @property
    def _signer(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(bytes.fromhex(self.signing))

    def card(self, role: Role, name: str, **more: Any) -> Card:
        signing_key = self._signer.public_key().public_bytes_raw().hex()
        exchange_key = exchange_key_of(self.exchange)
        return Card(
            role=role, name=name, signing_key=signing_key, exchange_key=exchange_key, **more
        )

    def signed(self, statement: Signed) -> Signed:
        signature = self._signer.sign(_to_sign(statement)).hex()
        return replace(statement, signature=signature)  # type: ignore[type-var]


class Channel:
    """Guarantee: only the holders of the two cards' keys can read or forge a message, and a reply opens
    only for the message that it answers. Whoever carries them can still drop or repeat them.
    """

    def __init__(self, keys: Keys, own: Card, other: Card) -> None:
        secret = X25519PrivateKey.from_private_bytes(bytes.fromhex(keys.exchange))
        shared = secret.exchange(
            X25519PublicKey.from_public_bytes(bytes.fromhex(other.exchange_key))
        )

        def cipher(sender: Card, receiver: Card) -> AESGCM:
            context = f"fldp-audit channel {sender.fingerprint} {receiver.fingerprint}"
            return AESGCM(HKDF(SHA256(), 32, None, context.encode()).derive(shared))

        self._outward, self._inward = cipher(own, other), cipher(other, own)

    def seal(self, content: bytes, answering: bytes = b"") -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._outward.encrypt(nonce, content, answering[:_NONCE_BYTES])

    def open(self, sealed: bytes, answering: bytes = b"") -> bytes | None:
        try:
            return self._inward.decrypt(
                sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], answering[:_NONCE_BYTES]
            )
        except (InvalidTag, ValueError):
            return None
