"""The accounting commands, which never import torch."""

import math
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fldp_audit.cli import accounting_options
from fldp_audit.cli.accounting_options import events_of, read_schedule, scheme_options, take_scheme
from fldp_audit.cli.frame import Answer, command
from fldp_audit.cli.options import PATH, given
from fldp_audit.cli.streams import echo
from fldp_audit.common.errors import Refusal
from fldp_audit.presentation.rounding import percent, rounded_down, rounded_up
from fldp_audit.study import flag

if TYPE_CHECKING:
    from fldp_audit.accountants import AnyEvent, PoissonClaim, Scheme, Setting, TradeOff


def _risk(curve: "TradeOff") -> tuple[dict[str, Any], list[str]]:
    fit, tpr = curve.gaussian_fit(), float(curve.tpr(0.01))
    values = {
        "mu": fit.mu,
        "mu_regret": fit.regret,
        "advantage": curve.advantage,
        "tpr_at_1pct_fpr": tpr,
    }
    return values, [
        f"μ-GDP: μ = {rounded_up(fit.mu, 4)}, which overstates error rates by at most"
        f" {fit.regret:.2g}.",
        f"No attack has an advantage over {percent(curve.advantage, up=True)}, or a TPR over"
        f" {percent(tpr, up=True)} at 1% FPR.",
    ]


def _assumptions(events: list["AnyEvent"], scheme: "Scheme", asked: dict[str, Any]) -> list[str]:
    from fldp_audit.accountants.shuffling import epochs_begun, steps_per_epoch

    lines = []
    if "opacus_checkpoint" in asked:
        lines.append(
            f"The checkpoint has {sum(event.steps for event in events):,} steps. It does not say"
            f" how batches were drawn, and this ε is for --sampling {scheme.sampling}."
        )
    shuffled = [each for each in events if each.type == "shuffled-gaussian" and each.sample_rate]
    if shuffled:
        begun = sum(epochs_begun(each.sample_rate, each.steps) for each in shuffled)
        lines.append(
            f"Epochs begun: {begun:,}, of up to {steps_per_epoch(shuffled[0].sample_rate):,} steps each."
        )
        if "passes" not in asked:
            lines.append("If a pass over the data ever starts again before its end, give --passes.")
    return lines


@command
@accounting_options.sample_rate
@click.option("--noise-multiplier", type=float, help="The noise, in clip norms.")
@accounting_options.steps
@click.option("--delta", type=float, required=True, help="May be 0 for Laplace noise.")
@accounting_options.accountant
@click.option("--risk", is_flag=True, help="Also give μ-GDP and the best possible attack.")
@scheme_options
@accounting_options.records
@accounting_options.noise_schedule
@click.option(
    "--opacus-checkpoint",
    type=PATH,
    metavar="FILE",
    help="Take the rates, the noise and the steps from this file. No code in it runs.",
)
@click.option(
    "--passes",
    type=int,
    help="For shuffled batches: how many passes over the data were begun, such as one a round.",
)
@click.option(
    "--best-of",
    type=float,
    metavar="N",
    help="Release only the best of a secret, logarithmic number of such runs, N on average.",
)
def epsilon(
    delta: float, accountant: str, risk: bool, best_of: float | None, **options: Any
) -> Answer:
    """An upper bound on ε for DP-SGD."""
    from fldp_audit.accountants import Bound, Selection, TradeOff, get_accountant
    from fldp_audit.accountants.domination import dominating
    from fldp_audit.accountants.neighbours import ZERO_OUT

    asked, chosen = given(options), get_accountant(accountant)
    scheme, neighbours = take_scheme(asked)
    events = events_of(scheme, asked)
    if best_of is not None and accountant != "prv":
        raise Refusal(f"The accountant {accountant!r} cannot account for --best-of. 'prv' can.")
    bound = chosen.epsilon(events, delta, neighbours=neighbours)
    values: dict[str, Any] = {}
    lines = _assumptions(events, scheme, asked)
    if risk or best_of is not None:
        curve = TradeOff.of(events, neighbours=neighbours)
    if best_of is not None:
        curve = Selection(best_of).curve(curve)
        trials, one = math.ceil(best_of), bound.epsilon
        bound, composed = Bound(curve.epsilon(delta), delta, bound.method), None
        with suppress(Refusal):  # all the runs together may have too many steps
            together = dominating(events, neighbours) * trials
            composed = chosen.epsilon(together, delta).epsilon
        values = {"epsilon_of_one": one, "epsilon_composed": composed}
        lines.append(
            f"That is for the best of {best_of:g} runs on average. One run has"
            f" {rounded_up(one, 5)}, and {trials} composed have {rounded_up(composed, 5)}."
        )
    if risk:
        figures, sentences = _risk(curve)
        values, lines = values | figures, lines + sentences

    values = {
        "epsilon": bound.epsilon,
        "delta": delta,
        "accountant": bound.method,
        "epsilon_at_least": bound.at_least,
        **asdict(neighbours),
        **values,
    }
    relation = "" if neighbours == ZERO_OUT else f" for {neighbours}"
    claim = f"ε = {rounded_up(bound.epsilon, 5)} at δ = {delta:g}{relation}, by {bound.method}."
    if bound.at_least:
        claim += f" No valid ε is below {rounded_down(bound.at_least, 5)}."
    return Answer(values, lambda: echo("\n".join([claim, *lines])))


@command
@accounting_options.sample_rate
@accounting_options.steps
@click.option("--epsilon", type=float, help="The target.")
@click.option("--delta", type=float)
@accounting_options.accountant
@click.option(
    "--noise-multiplier", type=float, help="In place of --steps: find the most steps at this noise."
)
@click.option(
    "--advantage",
    type=float,
    help="In place of ε: the most that an attack's TPR may exceed its FPR.",
)
@click.option("--tpr", type=float, help="In place of ε: the highest TPR allowed at --fpr.")
@click.option("--fpr", type=float)
@scheme_options
@accounting_options.records
@accounting_options.noise_schedule
def calibrate(accountant: str, **options: Any) -> Answer:
    """The least noise, or the most steps, that meets a target."""
    from fldp_audit import accountants
    from fldp_audit.accountants.limits import MAX_STEPS
    from fldp_audit.accountants.shuffling import steps_per_epoch

    asked = given(options)
    scheme, neighbours = take_scheme(asked)
    if "sample_rate" not in asked:
        raise Refusal("Missing option --sample-rate.")
    names = asked.keys() - {"sample_rate"}
    asked |= {"scheme": scheme, "neighbours": neighbours}
    if names == {"noise_multiplier", "epsilon", "delta"}:
        scheme.event(asked["sample_rate"], 1.0, 1)  # checks the rate
        is_in_epochs = scheme.sampling == "shuffle" and asked["sample_rate"]
        block = min(steps_per_epoch(asked["sample_rate"]), MAX_STEPS) if is_in_epochs else 1
        steps = block * accountants.calibrate_rounds(
            accountant=accountant, steps_per_round=block, **asked
        )
        return Answer({"steps": steps}, lambda: click.echo(f"At most {steps:,} steps."))
    if names == {"noise_schedule", "epsilon", "delta"}:
        asked["noise_multipliers"] = read_schedule(asked.pop("noise_schedule"))
        factor = accountants.calibrate_schedule(accountant=accountant, **asked)
        advice = f"Multiply the schedule by {rounded_up(factor, 5)}."
        return Answer({"factor": factor}, lambda: click.echo(advice))
    if names == {"steps", "epsilon", "delta"}:
        sigma = accountants.calibrate(accountant=accountant, **asked)
    elif names in ({"steps", "advantage"}, {"steps", "tpr", "fpr"}) and accountant == "prv":
        sigma = accountants.calibrate_to_risk(**asked)
    else:
        raise Refusal(
            "Give --epsilon and --delta with one of --steps, --noise-multiplier and "
            "--noise-schedule. "
            "Or, with the accountant prv, give --steps with --advantage or with --tpr and --fpr."
        )
    return Answer(
        {"noise_multiplier": sigma}, lambda: click.echo(f"Noise multiplier: {rounded_up(sigma, 5)}")
    )


def _setting(folder: Path | None, options: dict[str, Any]) -> "Setting":
    from fldp_audit.accountants import Neighbours, Setting

    if folder is None:
        for name in ("records", "batch_size", "rounds", "delta"):
            if name not in options:
                raise Refusal(f"Give a run folder, or settings that include {flag(name)}.")
        records = options["records"] if "max_batch_size" in options else options.pop("records")
        scheme, neighbours = take_scheme(options)
        return Setting.of_epochs(records=records, scheme=scheme, neighbours=neighbours, **options)
    if own := [name for name in options if name not in ("adjacency", "group_size")]:
        raise Refusal(f"A run folder has its own settings, so {flag(own[0])} does not apply.")
    from fldp_audit.privacy.ledger import Ledger
    from fldp_audit.store.shared import SharedFolder

    plan = SharedFolder(folder).manifest.plan
    if plan.tuning and plan.tuning.mean_trials:
        raise Refusal("This run was picked by private selection, which only prv can account for.")
    if options and plan.other_runs:
        raise Refusal(
            f"The other runs that this one includes are known only for zero-out of one unit, so "
            f"{flag(next(iter(options)))} does not apply."
        )
    setting = Ledger.forecast(plan).worst_setting(None if options else plan.epsilon)
    return replace(setting, neighbours=Neighbours(**options))


def _if_claimed_as_poisson(claim: "PoissonClaim") -> str:
    return (
        f"Claiming Poisson sampling would state ε = {rounded_up(claim.epsilon_claimed)} at"
        f" σ = {rounded_up(claim.noise_multiplier, 4)}. For these batches the true ε is between"
        f" {rounded_down(claim.epsilon_at_least)} and {rounded_up(claim.epsilon)}."
    )


@command
@click.argument("folder", required=False, type=PATH, metavar="[DIR]")
@click.option("--records", type=int, help="One client's records.")
@click.option("--batch-size", type=int, help="The size of a batch, or its mean if Poisson.")
@click.option("--rounds", type=int)
@click.option("--local-epochs", type=float, help="[default: 1]")
@click.option("--delta", type=float)
@click.option("--epsilon", type=float, help="A target, for which each accountant finds its noise.")
@click.option("--noise-multiplier", type=float, help="Or one noise, for which each states its ε.")
@click.option(
    "--plot", type=PATH, metavar="FILE", help="Draw ε over the rounds, as PNG, SVG or PDF."
)
@scheme_options
def compare(folder: Path | None, plot: Path | None, **options: Any) -> Answer:
    """Each accountant under each budget, for settings or a run's worst-off client."""
    from fldp_audit import accountants
    from fldp_audit.cli import terminal

    setting = _setting(folder, given(options))
    rows, claim = accountants.compare(setting), accountants.poisson_claim(setting)
    if plot:
        from fldp_audit.reporting.accounting_figures import plot_comparison

        plot_comparison(setting, rows, plot)

    def show() -> None:
        cells = [
            [
                row.accountant,
                row.budget,
                rounded_up(row.noise_multiplier, 4),
                rounded_up(row.epsilon),
                rounded_up(row.epsilon_spent),
                row.comment,
            ]
            for row in rows
        ]
        terminal.show_table(
            ["Accountant", "Budget", "σ", "ε stated", "ε spent", ""], cells, left=(0, 1, 5)
        )
        if claim:
            echo(_if_claimed_as_poisson(claim))

    return Answer({"rows": rows} | ({"poisson_claim": claim} if claim else {}), show)
