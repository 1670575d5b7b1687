"""The evidence behind page one, for an expert."""

from collections.abc import Iterator

from fldp_audit.auditing.findings import Audit, Finding, Rate
from fldp_audit.presentation.blocks import Block, Bullets, Figures, Heading, Paragraph, Table
from fldp_audit.presentation.rounding import percent, rounded_down, rounded_up
from fldp_audit.reporting import figures
from fldp_audit.reporting.first_page import best_membership
from fldp_audit.reporting.report import RunReport

_MOST_ROWS = 20


def _training(run: RunReport, drawn: bool) -> Iterator[Block]:
    yield Heading("Training and accounting", new_page=True)
    if drawn:
        by_round = (
            [figures.epsilon_by_round(run.analysis)]
            if run.analysis and run.analysis.by_round
            else []
        )
        yield Figures(figures.learning(run) + by_round)
    baselines = run.audit and run.audit.baselines
    alone = {each.name: each.accuracy for each in baselines.sites_alone} if baselines else {}
    rows = []
    for index in run.ledger.by_exposure()[:_MOST_ROWS]:
        client, claim = (
            run.plan.clients[index],
            run.ledger.guarantee(run.ledger.accounts[index], "public"),
        )
        numbers = (
            f"{client.units:,}",
            f"{claim.sample_rate:.4g}",
            f"{claim.noise_multiplier:.4g}",
            f"{claim.steps:,}",
        )
        rows.append(
            [client.name, *numbers, rounded_up(claim.epsilon, 4), percent(alone.get(client.name))]
        )
    yield Table(["Site", "Units", "Sample rate", "σ", "Steps", "ε", "Accuracy alone"], rows)
    if len(run.plan.clients) > _MOST_ROWS:
        yield Paragraph(
            f"These are the {_MOST_ROWS} worst-off of {len(run.plan.clients):,} sites. The JSON"
            " report has them all.",
            small=True,
        )


def _canaries(run: RunReport, audit: Audit, drawn: bool) -> Iterator[Block]:
    findings = [each for each in audit.findings if each.family == "canary"]
    if not findings:
        return
    yield Heading("The worst case: canaries")
    yield Paragraph(
        "A canary is a made-up record that is as conspicuous as a record can be. We trained a"
        " small twin of this run many times, with and without one, and let each observer guess"
        " which. “ε at least” holds for any mechanism. “As stated mechanism” also assumes Gaussian"
        f" noise on Poisson batches. All these bounds hold together with {audit.confidence:.0%}"
        f" confidence, and a verdict of violation is false at most {audit.false_alarm_rate:.1%} of"
        " the time."
    )
    rows = [
        [
            each.observer,
            each.client or "–",
            f"{each.trials:,}",
            rounded_up(each.claimed_epsilon),
            rounded_down(each.epsilon_lower_bound),
            rounded_down(each.epsilon_mechanism_bound),
            (
                "violation"
                if each.violation
                else (
                    "–"
                    if each.detectable_noise_shortfall is None
                    else f"{each.detectable_noise_shortfall:.0%}"
                )
            ),
        ]
        for each in findings
    ]
    yield Table(
        [
            "Observer",
            "Site",
            "Runs",
            "Claimed ε",
            "ε at least",
            "As stated mechanism",
            "Missing noise it would find",
        ],
        rows,
        2,
    )
    notes = [f"{'Passed' if check.passed else 'FAILED'}: {check.summary}" for check in audit.checks]
    if notes := notes + [f"FAILED: {each.summary}" for each in findings if each.violation]:
        yield Bullets(notes)
    if drawn:
        of_worst = [each for each in findings if each.client == findings[0].client]
        caption = (
            "Canary attacks on the worst-off site. An untrusted observer's curve that is clearly"
            " above the black line breaks the claim."
        )
        explained = [each for each in of_worst if each.gap]
        yield Figures(
            [
                figures.rocs(of_worst, run.allowed_roc, caption),
                *([figures.gap(explained)] if explained else []),
            ]
        )


def _rate(rate: Rate) -> str:
    if rate.tpr is None or rate.interval is None:
        return "too few rows"
    return f"{percent(rate.tpr)} ({100 * rate.interval[0]:.1f}–{100 * rate.interval[1]:.1f})"


def _auc(finding: Finding) -> str:
    low, high = finding.auc_interval or (0, 1)
    return f"{finding.auc:.2f} ({low:.2f}–{high:.2f})"


def _subgroups(run: RunReport) -> Iterator[Block]:
    best = best_membership(run, trusted=True) or best_membership(run)
    if not best or not best.membership:
        return
    details = best.membership
    groups = [
        (f"{kind} {each.name}", each)
        for kind, own in (("Class", details.by_class), ("Site", details.by_client))
        for each in own[:10]
    ]
    text = f"The strongest was {best.attack}, by the {best.observer}."
    if details.holder_accuracy is not None:
        text += (
            f" It names the site that holds a member {details.holder_accuracy:.0%} of the time,"
            f" where chance gives {details.holder_chance:.0%}."
        )
    yield Paragraph(text + " These are its most exposed classes and sites." * bool(groups))
    if groups:
        rows = [
            [name, f"{each.members:,}", f"{each.auc:.2f}", percent(each.tpr_at_1pct_fpr)]
            for name, each in groups
        ]
        yield Table(["Group", "Members", "AUC", "TPR at 1% FPR"], rows)


def _membership(run: RunReport, audit: Audit, drawn: bool) -> Iterator[Block]:
    findings = [(each, each.membership) for each in audit.findings if each.membership]
    if not findings:
        return
    yield Heading("Real rows: membership inference")
    counts = max((details for _, details in findings), key=lambda details: details.members)
    shadows = max(details.shadow_models for _, details in findings)
    yield Paragraph(
        f"Each attack tried to tell {counts.members:,} training rows from {counts.non_members:,}"
        " that were held out at random"
        + f", some with the help of {shadows} shadow models"
        * bool(shadows)
        + ". An AUC of 0.5 is chance. Brackets give 95% intervals, each on its own; the best of"
        " many attacks tends to look better than it is."
    )
    rows = [
        [
            each.observer,
            each.attack,
            _auc(each),
            *(
                text
                for rate in details.rates
                for text in (_rate(rate), percent(rate.allowed, up=True))
            ),
        ]
        for each, details in findings
    ]
    yield Table(
        ["Observer", "Attack", "AUC", "TPR at 1% FPR", "Allowed", "TPR at 0.1% FPR", "Allowed"],
        rows,
        2,
    )
    if drawn:
        best = {
            each.observer: each
            for each, _ in sorted(
                findings, key=lambda pair: (pair[0].tpr_at_1pct_fpr or 0, pair[0].auc or 0)
            )
        }
        yield Figures(
            [
                figures.rocs(
                    list(best.values())[::-1],
                    run.allowed_roc,
                    "Each observer's best attack on real rows.",
                )
            ]
        )
    yield from _subgroups(run)


def _properties(audit: Audit) -> Iterator[Block]:
    findings = [(each, each.property) for each in audit.findings if each.property]
    if not findings:
        return
    yield Heading("Sites: property inference")
    yield Paragraph(
        f"The {findings[0][0].observer} tried to learn one group's share of a site's data."
        f" {findings[0][0].summary}"
    )
    rows = [
        [
            each.observer,
            _auc(each),
            "no limit" if leak.auc_allowed is None else rounded_up(leak.auc_allowed, 2),
            f"{100 * leak.share_error:.1f} points (chance {100 * leak.share_error_by_chance:.0f})",
            (
                "–"
                if leak.onset_accuracy is None
                else f"{leak.onset_accuracy:.0%} (chance {leak.onset_chance:.0%})"
            ),
        ]
        for each, leak in findings
    ]
    yield Table(
        ["Observer", "AUC, low or high", "Allowed", "Error of the share", "Round of arrival found"],
        rows,
    )


def evidence(run: RunReport, *, drawn: bool = True) -> Iterator[Block]:
    yield from _training(run, drawn)
    if run.audit:
        yield from _canaries(run, run.audit, drawn)
        yield from _membership(run, run.audit, drawn)
        yield from _properties(run.audit)
        earlier = [
            f"Earlier audits of this run said: {', '.join(run.audit.earlier_verdicts)}."
        ] * bool(run.audit.earlier_verdicts)
        if notes := run.audit.skipped + earlier:
            yield Heading("Notes on the audit")
            yield Bullets(notes)
