"""Whether a server that has the code can compute the noise, found by computing it again."""

from collections.abc import Callable
from itertools import combinations
from unittest.mock import patch

import numpy as np

from fldp_audit.common.arrays import Floats
from fldp_audit.common.user_code import Reloader
from fldp_audit.findings import Check
from fldp_audit.verification.client import Client
from fldp_audit.verification.noise import are_alike
from fldp_audit.verification.rig import Deal
from fldp_audit.verification.seeds import Guessing, reseed
from fldp_audit.verification.subject import Crash, Run, Subject

_DATA_SETS = 10
_REPLAYS = 7  # a random 32-bit seed is guessable this many times in a row once in 2^35
SECRET_NOISE = "secret-noise"  # the name of this check
FIXED_NOISE = "Every new model gets the same noise, as with a fixed seed."
_COMPUTED = "The server can compute the noise and take it off, so no epsilon holds."


def _repeats(send: Callable[[], Floats]) -> Floats | None:
    """What is sent, if it is the same every time."""
    first = send()
    return first if all(are_alike(first, send()) for _ in range(_REPLAYS - 1)) else None


def _all_differ(updates: list[Floats]) -> bool:
    return not any(are_alike(*pair) for pair in combinations(updates, 2))


class Replay:
    """A mechanism with few outputs repeats itself by chance, so each test also wants many that differ.

    `reload` gives the function as a new process would have it.
    """

    def __init__(self, subject: Subject, reload: Reloader | None) -> None:
        self._subject, self._reload = subject, reload
        self._guesses = Guessing(subject.function)
        self.sent_seeds: set[str] = set()  # the returned values that seeded a generator
        self._random = np.random.default_rng()
        blank = _repeats(self._send)
        self._varies, self._is_silent = blank is None, blank is not None and not blank.any()
        # The probe starts from zeros, so whatever it is left with is noise.
        self.noise_is_fixed = blank is not None and bool(blank.any()) and subject.is_probe
        self.noise_is_fixed &= isinstance(subject, Client)  # a server may add weights of its own

    def _send(self, deal: Deal | None = None) -> Floats:
        return self._subject.call(Run(), deal or self._subject.blank()).updates

    def _guessing(self) -> Floats:
        try:
            with self._guesses.one_call():
                call = self._subject.call(Run(), self._subject.blank())
        except Crash:  # it may not take our stand-ins for the generators' classes
            return self._send()
        seeds = self._guesses.secret_seeds
        self.sent_seeds |= {
            name for name, e in call.values.items() if e.size == 1 and e.item() in seeds
        }
        return call.updates

    def _reloaded(self) -> Floats:
        assert self._reload
        reseed()
        with self._reload.afresh() as function, patch.object(self._subject, "function", function):
            return self._send()

    def _crowd(self) -> Deal:
        """Most units have a gradient, so that a median moves too."""
        units, family = self._subject.units, self._subject.families[0]
        count = min(units, family.count, 64)
        aims = family.aims(self._random.choice(family.count, count, replace=False))
        members = np.arange(units // count * count).reshape(count, -1)
        return Deal(members, aims.times(self._random.choice([-1.0, 1.0], count)))

    def _is_a_function_of_the_data(self) -> bool:
        updates = []
        for _ in range(_DATA_SETS):
            updates.append(self._send(crowd := self._crowd()))
            if not are_alike(updates[-1], self._send(crowd)):
                return False
        return _all_differ(updates)

    def _is_computed_by(self, send: Callable[[], Floats]) -> bool:
        again = _repeats(send)
        is_noise = again is not None and bool(again.any())
        return is_noise and _all_differ([self._send() for _ in range(_DATA_SETS)])

    def _problem(self) -> str | None:
        if self._varies and self._is_computed_by(self._guessing):
            return (
                "The noise comes from a seed that can be guessed, such as the round or the time."
                f" {_COMPUTED}"
            )
        if self._varies and self._reload and self._is_computed_by(self._reloaded):
            return f"The noise is the same each time that the file is run, as with a fixed seed. {_COMPUTED}"
        if self._varies or not self._is_a_function_of_the_data():
            return None
        if self.noise_is_fixed:
            return f"{FIXED_NOISE} {_COMPUTED}"
        how = (
            "No noise is added" if self._is_silent else "The noise is missing, or has a fixed seed"
        )
        return f"{how}: the same data gives the same update, so no epsilon holds."

    def check(self) -> Check | None:
        """Fails only if what is sent was computed again. None if only the batches vary."""
        if problem := self._problem():
            return Check(SECRET_NOISE, False, problem)
        if not self._varies:
            return None
        tried = "guessing its seeds" + (" or running its file again" if self._reload else "")
        return Check(SECRET_NOISE, True, f"The noise could not be computed by {tried}.")
