"""Secure aggregation by pairwise masks (Bonawitz et al. 2017), on integers with discrete Gaussian noise.

No mask is ever opened, so a sum needs every site of its round. docs/privacy.md has the proof.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from fldp_audit.common.arrays import Floats
from fldp_audit.engine.randomness import SecureRandom
from fldp_audit.federation.messages import Request, TrainingRequest
from fldp_audit.privacy.plan import Plan

Words = NDArray[np.uint64]

MODULUS = 2**62
# In grid points. With it, a sum of rounded values depends on their exact sum alone, to within 1e-37.
ROUNDING_STD = 3.0
_REACH = 30  # grid points; the chance of more is under 1e-22
_GRID_POINTS_A_DEVIATION = 64  # of a share's noise, to which the rounding so adds at most 0.12%
_GRID_WITHOUT_NOISE = 2.0**-28


def grid_of(plan: Plan, request: Request) -> float:
    """A power of two, so that dividing by it is exact."""
    if isinstance(request, TrainingRequest):
        plan = plan.with_clip_norm(request.clip_norm)
        std = float((plan.client_weights * plan.update_noise_stds).min())
    else:
        counts = plan.counts_for(request.purpose)
        assert counts
        std = counts.noise_std(plan.counts_noise(counts).client, request.histograms)
    if not std:
        return _GRID_WITHOUT_NOISE
    return float(2.0 ** math.floor(math.log2(std / _GRID_POINTS_A_DEVIATION)))


def discrete_gaussian(centres: Floats) -> Words:
    """For each centre an integer near it, modulo `MODULUS`. Rejection makes it exact in float64."""
    random, whole = SecureRandom(), np.floor(centres)
    fractions, steps = centres - whole, np.empty(len(centres), np.int64)
    left = np.arange(len(centres))
    while len(left):
        tried = (random.words(len(left), np.uint64) % (2 * _REACH + 2)).astype(np.int64) - _REACH
        chances = np.exp(-((tried - fractions[left]) ** 2) / (2 * ROUNDING_STD**2))
        steps[left] = tried
        left = left[random.uniform(len(left)) >= chances]
    return ((np.fmod(whole, MODULUS).astype(np.int64) + steps) % MODULUS).astype(np.uint64)


class MaskKeys(NamedTuple):
    site: int
    secret: bytes
    public: Sequence[bytes]  # each site's key for this study
    study: bytes  # names all that the sites agreed


class Masker:
    """One site's side."""

    def __init__(self, plan: Plan, keys: MaskKeys) -> None:
        own = X25519PrivateKey.from_private_bytes(keys.secret)
        self._plan, self._site, self._study = plan, keys.site, keys.study
        self._shared = {
            other: own.exchange(X25519PublicKey.from_public_bytes(key))
            for other, key in enumerate(keys.public)
            if other != keys.site
        }

    def _mask(self, other: int, request: Request, size: int) -> Words:
        """For this request and this pair alone, even if a third site offers a copy of one's key."""
        first, second = sorted((self._site, other))
        context = (
            f"mask {first} {second} {request.purpose} {request.number} ".encode() + request.digest()
        )
        key = HKDF(SHA256(), 32, self._study, context).derive(self._shared[other])
        stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        return np.frombuffer(stream.update(bytes(8 * size)), "<u8")

    def masked(self, request: Request, values: np.ndarray) -> Words:
        """Guarantee: the masked values of all the round's honest sites show no more than their sum, and
        that is a post-processing of the exact sum of their `values`. Assumes one call for each request.
        """
        exact = np.nan_to_num(values.astype(float), nan=0, posinf=0, neginf=0)
        words = discrete_gaussian(exact / grid_of(self._plan, request))
        for other in self._plan.costs(request.purpose, request.number).keys() - {self._site}:
            mask = self._mask(other, request, len(words))
            words = words + mask if other > self._site else words - mask
        return words % np.uint64(MODULUS)


def unmasked_sum(plan: Plan, request: Request, shares: Sequence[Words]) -> Floats:
    total = np.sum(shares, axis=0, dtype=np.uint64) + np.uint64(MODULUS // 2)
    centred = (total % np.uint64(MODULUS)).astype(np.int64) - MODULUS // 2
    return np.asarray(centred * grid_of(plan, request))
