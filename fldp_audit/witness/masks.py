"""Whether what leaves a site is what the witness saw, rounded and masked as the proof has it."""

import math
from collections.abc import Iterator

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fldp_audit.federation.masking import MaskKeys
from fldp_audit.federation.messages import Request, TrainingRequest
from fldp_audit.witness.noise import Test
from fldp_audit.witness.tails import size_is_off
from fldp_audit.witness.terms import Terms

_CERTAIN = np.array(np.inf)
_BITS, _STD, _REACH, _POINTS_A_DEVIATION = 62, 3.0, 32, 64
_BLUR = 0.2  # deviations, by which a discrete Gaussian may differ from a continuous one


class Masks:
    def __init__(self, terms: Terms, keys: MaskKeys) -> None:
        self._terms, self._keys = terms, keys

    def _share_std(self, request: Request) -> float:
        terms, plan = self._terms, self._terms.plan
        if isinstance(request, TrainingRequest):
            return float((np.abs(terms.scales) * terms.noise_multipliers).min() * terms.clip_norm)
        counts = plan.counts_for(request.purpose)
        assert counts
        return counts.noise_multiplier * math.sqrt(
            request.histograms / terms.honest_clients(len(plan.clients))
        )

    def _unmasked(self, request: Request, words: np.ndarray) -> np.ndarray:
        plan, (site, secret, keys, study) = self._terms.plan, self._keys
        is_scheduled = plan.schedule and isinstance(request, TrainingRequest)
        for other in plan.invited(request.number) if is_scheduled else plan.everyone:
            if other != site:
                own, theirs = (
                    X25519PrivateKey.from_private_bytes(secret),
                    X25519PublicKey.from_public_bytes(keys[other]),
                )
                named = "mask {} {} {} {} ".format(
                    *sorted((site, other)), request.purpose, request.number
                )
                key = HKDF(SHA256(), 32, study, named.encode() + request.digest()).derive(
                    own.exchange(theirs)
                )
                stream = (
                    Cipher(algorithms.AES(key), modes.CTR(bytes(16)))
                    .encryptor()
                    .update(bytes(words.nbytes))
                )
                words = (np.subtract if other > site else np.add)(
                    words, np.frombuffer(stream, "<u8")
                )
        return words

    def tests(self, request: Request, seen: np.ndarray, sent: np.ndarray) -> Iterator[Test]:
        wrong = "What was sent is not the noisy value, rounded and masked."
        if sent.dtype != np.uint64 or sent.shape != seen.shape or (sent >> _BITS).any():
            yield wrong, _CERTAIN
            return
        if not (std := self._share_std(request)):
            return
        exact = np.nan_to_num(seen.astype(float), nan=0, posinf=0, neginf=0)
        unmasked, evidence = self._unmasked(request, sent), [_CERTAIN]
        # Within round-off of a power of two, either grid will do.
        for power in {
            math.floor(math.log2(std * each / _POINTS_A_DEVIATION)) for each in (1 - 1e-9, 1 + 1e-9)
        }:
            whole = np.floor(centres := exact / 2.0**power)
            steps = (unmasked - np.fmod(whole, 2**_BITS).astype(np.int64).view(np.uint64)) << (
                64 - _BITS
            )
            errors = ((steps.view(np.int64) >> (64 - _BITS)) - (centres - whole)) / _STD
            if np.abs(errors).max() <= _REACH / _STD:
                evidence.append(size_is_off(errors @ errors, len(errors), _BLUR))
        yield wrong, np.array(min(evidence))
