"""How often `verify` catches each fault, and how often it passes honest code."""

import warnings
from collections import defaultdict
from statistics import median

from fldp_audit.api.verifying import verify
from fldp_audit.experiments.notebook import Notebook, Result, Table
from fldp_audit.experiments.verifying.cases import Case, planted
from fldp_audit.experiments.verifying.packages import released

_TRIALS = 20


def _trial(_: str, case: Case) -> Result:
    found = verify(case.function, **case.options)
    return {
        "verdict": found.verdict,
        "reasons": [item for _, items in found.lists() for item in items],
        "detectable_noise_shortfall": found.detectable_noise_shortfall,
        "seconds": found.seconds,
    }


def _table(title: str, cases: dict[str, Case], results: list[Result]) -> Table:
    by_case = defaultdict(list)
    for each in results:
        by_case[each["name"].rpartition("-")[0]].append(each)
    rows = []
    for name, case in cases.items():
        if own := by_case[name]:
            right = "no-violation-found" if case.is_honest else "violation"
            powers = [each["detectable_noise_shortfall"] or 1 for each in own]
            rows.append(
                [
                    case.title,
                    "Passes" if case.is_honest else "Violation",
                    f"{sum(each['verdict'] == right for each in own)} of {len(own)}",
                    f"{median(powers):.0%}" if case.is_honest else "–",
                    f"{median(each['seconds'] for each in own):.1f}",
                ]
            )
    return Table(
        title,
        ["Function", "Right verdict", "Given in", "Missing noise it would find", "Seconds"],
        rows,
        2,
    )


def conduct(notebook: Notebook) -> list[Table]:
    with warnings.catch_warnings(action="ignore"):  # Opacus has several for each engine
        groups = {"Planted faults and honest code": planted(), "Released packages": released()}
    parts = {
        f"{name}-{trial}": case
        for trial in range(1 if notebook.quick else _TRIALS)
        for cases in groups.values()
        for name, case in cases.items()
    }
    results = notebook.measure(parts, _trial)
    return [
        table for title, cases in groups.items() if (table := _table(title, cases, results)).rows
    ]
