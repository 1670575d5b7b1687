import random
from types import SimpleNamespace

import pytest

from fldp_audit.experiments.verifying import clients, dp_sgd
from fldp_audit.verification import match, seeds
from fldp_audit.verification.clock import Clock


@pytest.fixture(autouse=True)
def seeded_and_by_counts(monkeypatch):
    """As if every call took 10 ms, so that a slow machine makes as many."""
    keys = SimpleNamespace(randbits=random.Random(2).getrandbits)
    for module in clients, dp_sgd, seeds:
        monkeypatch.setattr(module, "secrets", keys)
    monkeypatch.setattr(Clock, "elapsed", lambda clock: 0.01 * clock.calls)
    monkeypatch.setattr(match, "_SHARPENING_CALLS", 12)  # these come after the verdict
