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
from fldp_audit.witness.tails import CERTAIN, Test, size_is_off
from fldp_audit.witness.terms import Terms

# The proof's numbers, written down again so that a change in the masking shows.
_BITS = 62  # of the modulus
_STD, _REACH = 3.0, 32  # of the rounding, in grid points
_POINTS_A_DEVIATION = 64  # of a share's noise
_BLUR = 0.2  # deviations, by which a discrete Gaussian may differ from a continuous one


def _signed(words: np.ndarray) -> np.ndarray:
    """The integers nearest to zero that equal `words` under the modulus."""
    spare_bits = 64 - _BITS
    return np.asarray((words << spare_bits).view(np.int64) >> spare_bits)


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
        own = X25519PrivateKey.from_private_bytes(secret)
        is_scheduled = plan.schedule and isinstance(request, TrainingRequest)
        for other in plan.invited(request.number) if is_scheduled else plan.everyone:
            if other != site:
                shared = own.exchange(X25519PublicKey.from_public_bytes(keys[other]))
                first, second = sorted((site, other))
                context = f"mask {first} {second} {request.purpose} {request.number} ".encode()
                key = HKDF(SHA256(), 32, study, context + request.digest()).derive(shared)
                stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
                mask = np.frombuffer(stream.update(bytes(words.nbytes)), "<u8")
                words = words - mask if other > site else words + mask
        return words

    def tests(self, request: Request, seen: np.ndarray, sent: np.ndarray) -> Iterator[Test]:
        wrong = "What was sent is not the noisy value, rounded and masked."
        if sent.dtype != np.uint64 or sent.shape != seen.shape or (sent >> _BITS).any():
            yield wrong, CERTAIN
            return
        if not (std := self._share_std(request)):
            return
        exact = np.nan_to_num(seen.astype(float), nan=0, posinf=0, neginf=0)
        unmasked, evidence = self._unmasked(request, sent), [CERTAIN]
        # Within round-off of a power of two, either grid will do.
        finest = (std * each / _POINTS_A_DEVIATION for each in (1 - 1e-9, 1 + 1e-9))
        for power in {math.floor(math.log2(each)) for each in finest}:
            centres = exact / 2.0**power
            whole = np.floor(centres)
            steps = _signed(unmasked - np.fmod(whole, 2**_BITS).astype(np.int64).view(np.uint64))
            errors = (steps - (centres - whole)) / _STD
            if np.abs(errors).max() <= _REACH / _STD:
                evidence.append(size_is_off(errors @ errors, len(errors), _BLUR))
        yield wrong, np.array(min(evidence))
