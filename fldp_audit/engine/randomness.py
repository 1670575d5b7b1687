"""All randomness that privacy rests on."""

import math
import os
from typing import NoReturn, TypeVar

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

_PAIRS_AT_ONCE = 1 << 16  # near the cache, yet long enough for threads not to wait on each other
_ZEROS = memoryview(bytes(8 * _PAIRS_AT_ONCE))
_TAIL_BITS = 8

Word = TypeVar("Word", np.uint32, np.uint64)


class SecureRandom:
    """AES-256 in counter mode under a fresh key from the operating system.

    Guarantee: the key cannot be chosen, read, copied or stored, so no run can be replayed.
    One instance serves one thread.
    """

    def __init__(self) -> None:
        self._stream = Cipher(algorithms.AES(os.urandom(32)), modes.CTR(bytes(16))).encryptor()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A noise generator cannot be copied or stored.")

    def words(self, count: int, kind: type[Word]) -> NDArray[Word]:
        """Uniform unsigned integers."""
        words = np.empty(count, kind)
        raw = words.data.cast("B")
        for start in range(0, len(raw), len(_ZEROS)):
            piece = raw[start : start + len(_ZEROS)]
            self._stream.update_into(_ZEROS[: len(piece)], piece)
        return words

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Uniform on (0, 1), with 52 random bits."""
        return ((self.words(count, np.uint64) >> np.uint64(12)) + 0.5) * 2.0**-52

    def coins(
        self, chance: NDArray[np.float64] | float, shape: tuple[int, ...]
    ) -> NDArray[np.bool_]:
        """Independent coins, each true with `chance` rounded down to a multiple of 2⁻³²."""
        limit = np.floor(np.multiply(chance, 2.0**32))
        return np.asarray(self.words(math.prod(shape), np.uint32).reshape(shape) < limit)

    def _exponential(self, count: int) -> NDArray[np.float32]:
        words = self.words(count, np.uint32)
        # The tail is memoryless, so it is a fresh draw shifted up. That leaves no largest value.
        tail = np.flatnonzero(words >= 2**32 - 2 ** (32 - _TAIL_BITS))
        words[tail] = 0
        values = words.astype(np.float32)
        values += 0.5
        values *= -(2.0**-32)
        torch.from_numpy(values).log1p_().neg_()  # NumPy's is six times slower without AVX-512
        if len(tail):
            values[tail] = _TAIL_BITS * math.log(2) + self._exponential(len(tail))
        return values

    def fill_normal(self, out: NDArray[np.float32], scale: float = 1.0) -> None:
        """Fill the flat array `out` with N(0, scale²) by Box and Muller's method, with full tails.

        Each value is a product of two independent draws, so the floats that can occur have no
        gaps of the kind that Mironov (2012) used to see through noise.
        """
        for start in range(0, len(out), 2 * _PAIRS_AT_ONCE):
            piece = out[start : start + 2 * _PAIRS_AT_ONCE]
            pairs = (len(piece) + 1) // 2
            radius = self._exponential(pairs)
            np.sqrt(radius, out=radius)
            radius *= math.sqrt(2) * scale
            angle = self.words(pairs, np.uint32).view(np.int32).astype(np.float32)
            angle *= math.pi * 2.0**-31
            np.multiply(np.cos(angle), radius, out=piece[:pairs])
            rest = len(piece) - pairs
            np.multiply(np.sin(angle[:rest]), radius[:rest], out=piece[pairs:])

    def normal(self, shape: tuple[int, ...]) -> NDArray[np.float32]:
        values = np.empty(shape, np.float32)
        self.fill_normal(values.reshape(-1))
        return values
