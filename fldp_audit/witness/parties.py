"""The witnesses of a real federation, one at each site and one at the coordinator, taken together."""

from collections.abc import Sequence

from fldp_audit.findings.testimony import ASPECTS, Examination, SiteWord
from fldp_audit.privacy.plan import Plan


def rounds_to_examine(plan: Plan, site: int | None) -> int:
    return sum(site is None or site in plan.invited(index) for index in plan.released_rounds)


def joined(plan: Plan, own: Examination, words: Sequence[SiteWord]) -> Examination:
    """Every problem counts, and the power and the rounds examined are those of the weakest witness."""
    problems, limits, starts = dict(own.problems), list(own.limits), own.starts
    rounds = own.rounds
    values = [own.noise_values] if plan.server_noise_multiplier else []
    for site, word in enumerate(words):
        due, seen = rounds_to_examine(plan, site), word.examination
        seen = seen or Examination(
            {"rounds": "No witness saw the training."},
            rounds=0,
            noise_values=0,
            starts=1,
            limits=[],
        )
        for aspect, problem in seen.problems.items():
            problems.setdefault(
                aspect if aspect in ASPECTS else "rounds", f"{word.site}: {problem}"
            )
        limits += [f"{word.site}: {limit}" for limit in seen.limits]
        rounds, starts = rounds - max(due - seen.rounds, 0), max(starts, seen.starts)
        if due and not plan.server_noise_multiplier:
            values.append(max(seen.noise_values, 0))
    ordered = {aspect: problems[aspect] for aspect in ASPECTS if aspect in problems}
    return Examination(
        ordered,
        max(rounds, 0),
        min(values, default=0),
        starts,
        limits,
        witnesses=own.witnesses,
        is_wary=any(e.examination and e.examination.is_wary for e in words),
    )
