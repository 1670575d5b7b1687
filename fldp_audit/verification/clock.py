"""The time that an audit of a function has."""

import time

from fldp_audit.verification.subject import Subject


class Clock:
    def __init__(self, subject: Subject, seconds: float) -> None:
        self.seconds, self._subject = seconds, subject
        self._started, self._calls_before = time.monotonic(), subject.calls

    @property
    def calls(self) -> int:
        return self._subject.calls - self._calls_before

    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def is_within(self, share: float) -> bool:
        return self.elapsed() < share * self.seconds

    def calls_left(self) -> float:
        """At the pace so far."""
        elapsed = max(self.elapsed(), 1e-6)
        return max(self.seconds - elapsed, 0) / elapsed * max(self.calls, 1)
