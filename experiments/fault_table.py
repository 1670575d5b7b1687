"""How often `verify` catches each fault, and how often it accuses honest code."""

import time

from fldp_audit.accountants import epsilon
from fldp_audit.experiments.faults import FAULTS, ClientUpdate
from fldp_audit.experiments.notebook import Notebook, Result, Table
from fldp_audit.verification import verify

_RECORDS, _ROUNDS, _DELTA = 1000, 20, 1e-5
_MECHANISM = _SAMPLE_RATE, _NOISE, _STEPS = 0.1, 1.0, 10
_TRIALS = 20
_KINDS = {"honest": "No fault"} | FAULTS


def _trial(kind: str) -> Result:
    claim = epsilon(
        sample_rate=_SAMPLE_RATE, noise_multiplier=_NOISE, steps=_STEPS * _ROUNDS, delta=_DELTA
    )
    started = time.monotonic()
    found = verify(
        ClientUpdate(*_MECHANISM, kind if kind in FAULTS else None),
        records=_RECORDS,
        rounds=_ROUNDS,
        epsilon=claim,
        delta=_DELTA,
        sample_rate=_SAMPLE_RATE,
        noise_multiplier=_NOISE,
        steps_per_round=_STEPS,
    )
    return {
        "kind": kind,
        "verdict": found.verdict,
        "problems": found.problems,
        "seconds": time.monotonic() - started,
    }


def conduct(notebook: Notebook) -> list[Table]:
    parts = {
        f"{kind}-{trial}": kind
        for trial in range(1 if notebook.quick else _TRIALS)
        for kind in _KINDS
    }
    results = notebook.measure(parts, lambda _, kind: _trial(kind))
    rows = []
    for kind, name in _KINDS.items():
        if own := [each for each in results if each["kind"] == kind]:
            caught = sum(each["verdict"] == "violation" for each in own)
            rows.append(
                [name, f"{caught} of {len(own)}", f"{max(each['seconds'] for each in own):.0f}"]
            )
    return [Table("Faults caught by verify", ["Fault", "Violations", "Longest call, s"], rows)]
