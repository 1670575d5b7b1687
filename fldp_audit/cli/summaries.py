"""Runs and audits, for people at a terminal."""

import math

from fldp_audit.auditing.findings import Audit
from fldp_audit.cli.terminal import VERDICT_STYLES, say, show_table
from fldp_audit.federation.ledger import Guarantee
from fldp_audit.presentation.rounding import percent, rounded_down, rounded_up

_MOST_CLIENTS = 12


def show_guarantees(guarantees: list[Guarantee]) -> None:
    """One line a client, the worst-off first. Observers differ only where one is trusted."""
    public = sorted(
        (each for each in guarantees if each.observer == "public"), key=lambda each: -each.epsilon
    )
    if math.isinf(public[0].epsilon):
        say("Not private: there is no guarantee against anyone.", "bold red")
        return
    rows = [
        [
            each.client,
            rounded_up(each.epsilon, 4),
            rounded_up(each.delta),
            f"{each.noise_multiplier:.4g}",
            f"{each.sample_rate:.4g}",
            f"{each.steps:,}",
        ]
        for each in public[:_MOST_CLIENTS]
    ]
    exposed = any(math.isinf(each.epsilon) for each in guarantees)
    against = (
        "other clients and the public" if exposed else "the server, other clients and the public"
    )
    show_table(
        ["Client", "ε", "δ", "σ", "Sample rate", "Steps"],
        rows,
        title=f"Each {public[0].unit}, against {against}",
    )
    if len(public) > _MOST_CLIENTS:
        say(
            f"The other {len(public) - _MOST_CLIENTS:,} clients are no worse off. --json lists them"
            " all."
        )
    if exposed:
        say("The server is trusted: against it, ε is ∞.", "bold yellow")
    if public[0].training_epsilon < public[0].epsilon:
        say(
            "This includes estimating ranges and categories. Training alone has ε ="
            f" {rounded_up(public[0].training_epsilon)}."
        )


def show_findings(audit: Audit) -> None:
    canaries = [each for each in audit.findings if each.family == "canary"]
    if canaries:
        rows = [
            [
                each.attack,
                each.observer,
                each.client or "–",
                rounded_up(each.claimed_epsilon),
                rounded_down(each.epsilon_lower_bound),
                rounded_down(each.epsilon_mechanism_bound),
            ]
            for each in canaries
        ]
        header = ["Game", "Observer", "Client", "Claimed ε", "ε at least", "As stated mechanism"]
        show_table(header, rows, left=(0, 1, 2), title="Canaries, at 95% confidence")
    if others := [each for each in audit.findings if each.family != "canary"]:
        rows = [
            [
                each.attack + (f" {each.property.group}" if each.property else ""),
                each.observer,
                f"{each.auc:.3f}",
                percent(each.tpr_at_1pct_fpr),
                percent(each.membership.rates[0].allowed, up=True) if each.membership else "–",
            ]
            for each in others
        ]
        show_table(
            ["Attack", "Observer", "AUC", "TPR at 1% FPR", "Allowed"],
            rows,
            left=(0, 1),
            title="Attacks on real rows",
        )
    for note in [each.summary for each in others if each.property][:1] + audit.skipped:
        say(note, "dim")


def show_verdict(audit: Audit) -> None:
    say(f"{audit.verdict}: {audit.summary}", VERDICT_STYLES[audit.verdict])
    for problem in audit.problems:
        say(f"- {problem}")
    if audit.verdict != "violation" and "violation" in audit.earlier_verdicts:
        say("An earlier audit found a violation, which still stands.", VERDICT_STYLES["violation"])


def closing_cells(accuracy: float, claimed: float, audit: Audit) -> list[str]:
    finding = audit.headline
    bounds = (
        (finding.epsilon_lower_bound, finding.epsilon_mechanism_bound) if finding else (None, None)
    )
    return [percent(accuracy), rounded_up(claimed), *map(rounded_down, bounds), audit.verdict]


CLOSING_HEADER = ["Accuracy", "Claimed ε", "Audited ε at least", "As stated mechanism", "Verdict"]
