"""The guarantee in full, with what NIST SP 800-226 and the OpenDP deployments registry ask for."""

import shlex
from collections.abc import Iterator

from fldp_audit.presentation.blocks import Block, Command, Facts, Heading, Note, Paragraph
from fldp_audit.presentation.plain_text import counted
from fldp_audit.presentation.rounding import percent, rounded_down, rounded_up
from fldp_audit.privacy.ledger import SLACK
from fldp_audit.privacy.plan import Plan
from fldp_audit.privacy.units import UNITS
from fldp_audit.reporting import federation
from fldp_audit.reporting.analysis import Analysis
from fldp_audit.reporting.report import RunReport
from fldp_audit.study import flag

_DISCLOSURES = {
    "organisation": "Data curator",
    "contact": "Contact",
    "sector": "Sector",
    "region": "Region",
    "purpose": "Intended use",
    "data_source": "Data collection",
    "recipients": "Who receives the model",
    "justification": "Why these parameters",
    "tuning": "Tuning on this data",
    "earlier_releases": "Earlier releases",
    "security": "Security and access control",
}
_MOST_COLUMNS = 40


def _participation(plan: Plan) -> str:
    if plan.client_sample_rate < 1:
        return f"Each site joins each round in secret, with chance {plan.client_sample_rate:.4g}."
    if plan.schedule:
        return (
            f"{plan.clients_per_round:,} sites take part in each round. The schedule is public, and"
            " no privacy is credited to it."
        )
    return "Every site takes part in every round."


def _preprocessing(run: RunReport) -> str:
    if not (counts := run.plan.preprocessing):
        return "Nothing was learned from the private rows before training."
    estimated = sum(code.estimated for code in run.training.encoding(run.schema).with_label)
    learned = []
    if estimated:
        learned.append(f"ranges or categories of {counted(estimated, 'column')}")
    if run.plan.centring and run.plan.centring.is_measured:
        learned.append("means of the inputs and the label")
    return (
        f"The {' and the '.join(learned)} were estimated from noisy counts, with σ ="
        f" {counts.noise_multiplier:.4g} in each of {counted(counts.passes, 'round')}. The ε above"
        f" includes this; training alone has ε = {rounded_up(run.ledger.worst_guarantee().training_epsilon)}."
    )


def _earlier(plan: Plan) -> list[tuple[str, str]]:
    if not plan.earlier:
        return []
    cost = (
        f"The ε above covers both, and counts that run as μ = {rounded_up(plan.earlier.mu)} in"
        " Gaussian DP."
    )
    free = "Its data was public, so it costs nothing."
    return [
        (
            "Earlier run",
            f"Training started from the model of run {plan.earlier.run_id}."
            f" {cost if plan.earlier.mu else free}",
        )
    ]


def _tuning(plan: Plan) -> list[tuple[str, str]]:
    if not (tuning := plan.tuning):
        return []
    method = (
        "Each setting was tried once. The ε above covers all the trials, and counts the others as"
        f" μ = {rounded_up(tuning.mu)} in Gaussian DP."
    )
    if tuning.mean_trials:
        method = (
            f"By private selection: a secret number of trials, {tuning.mean_trials:g} on average,"
            f" each took a setting at random and had at most μ = {rounded_up(tuning.mu)} in"
            " Gaussian DP. The ε above covers whoever sees the best trial alone. The figures on"
            " the accountant and on training are of this one trial."
        )
    return [
        (
            "Tuning",
            f"This run had the best noisy score among {counted(tuning.settings, 'setting')}. {method}",
        )
    ]


def _observers(run: RunReport) -> list[tuple[str, str]]:
    if not run.plan.cover or run.ledger.selection:
        return []
    names = {"client": counted(run.plan.trust.colluders, "curious site"), "public": "the public"}
    claims = " and ".join(
        f"{rounded_up(run.ledger.worst_guarantee(each.observer).epsilon, 4)} against {names[each.observer]}"
        for each in run.plan.cover
    )
    return [
        (
            "Weaker observers",
            f"Whoever sees only sums faces the other sites' noise too, so ε is {claims}. That"
            " assumes that those sites add their noise, and that neither they nor the server pass"
            " on what they know.",
        )
    ]


def _swap(analysis: Analysis) -> str:
    swap = analysis.swap
    assert swap
    return (
        f"For swapping one unit's data for other data, ε = {rounded_up(swap.epsilon, 4)} at δ ="
        f" {rounded_up(swap.delta)}, and no test has a true positive rate over"
        f" {percent(swap.tpr_at_1pct_fpr, up=True)} at 1% false positives."
    )


def _evaluation(run: RunReport) -> str:
    if not (counts := run.plan.evaluation):
        if run.schema.public_data:
            return "The data is public, so its measurements are exact and cost nothing."
        return "No count of the held-out rows was released."
    released = f"The held-out rows were counted once, with σ = {counts.noise_multiplier:.4g}."
    if UNITS[run.plan.unit].is_whole_site:
        return f"{released} They belong to their sites, so the ε above includes this."
    epsilon = rounded_up(run.ledger.worst_guarantee().held_out_epsilon)
    return f"{released} They are in no other release of this run, and have ε = {epsilon}."


def guarantee_facts(run: RunReport, analysis: Analysis) -> list[tuple[str, str]]:
    plan, second = run.plan, analysis.independent
    of_trial = " of this one trial" if run.ledger.selection else ""
    composition = (
        "All rounds are composed together"
        if plan.budget == "whole-run"
        else "The rounds' budgets are added up"
    )
    return [
        (
            "Kind of guarantee",
            (
                "Approximate differential privacy, for all that an untrusted observer sees during"
                " and after training."
            ),
        ),
        (
            "Privacy loss",
            (
                f"ε = {rounded_up(analysis.epsilon, 4)} at δ = {rounded_up(plan.delta)}, for the worst-off"
                f" site, {analysis.worst_client}."
            ),
        ),
        (
            "As Gaussian DP",
            (
                f"μ = {rounded_up(analysis.mu)} at every site, up to a slack of"
                f" {plan.delta if run.ledger.selection else SLACK:g}. That overstates error"
                f" rates by at most {analysis.mu_regret:.1g}. No attack's true positive rate"
                " exceeds its false positive rate by more than"
                f" {percent(analysis.advantage, up=True)}."
            ),
        ),
        (
            "Unit of privacy",
            UNITS[plan.unit].definition.format(sites=counted(plan.sites_per_person, "site")),
        ),
        (
            "Adjacency",
            (
                "Zero-out: one unit's data is replaced by nothing, its place staying."
                f" {_swap(analysis)}"
            ),
        ),
        (
            "Trust model",
            f"{plan.describe_trust(is_real=bool(run.description.federation))} Observers are"
            " curious, but follow the protocol."
            + (
                " The guarantee against the server also holds if it crafts the model."
                if "server" not in plan.trusted
                else ""
            ),
        ),
        *_observers(run),
        ("Participation", f"{_participation(plan)} There are {counted(plan.rounds, 'round')}."),
        (
            "Mechanism",
            f"{plan.mechanism.describe(plan.unit)}"
            f" {plan.clipping.describe() if plan.clipping else ''}".strip(),
        ),
        (
            "Randomness",
            (
                "Noise and sampling come from AES-256 under keys from the operating system, which"
                " are never stored. Arithmetic is in floating point."
            ),
        ),
        (
            "Accountant",
            (
                f"{plan.accountant}. {composition}. The least valid ε{of_trial} lies between"
                f" {rounded_down(analysis.tight.at_least, 5)} and"
                f" {rounded_up(analysis.tight.epsilon, 5)}."
            ),
        ),
        (
            "Independent check",
            (
                f"{second.method} puts it between {rounded_down(second.at_least, 4)} and"
                f" {rounded_up(second.epsilon, 4)}."
            ),
        ),
        *_earlier(plan),
        *_tuning(plan),
        ("Preprocessing", _preprocessing(run)),
        ("Evaluation", _evaluation(run)),
        (
            "Query model",
            (
                "One model from one fixed data set. Using the model afterwards, however often,"
                " costs no more privacy."
            ),
        ),
        (
            "Side channels",
            f"Running time and memory use are not protected. {federation.side_channels(run)}",
        ),
        (
            "Bias",
            (
                "Clipping and noise usually cost small groups and rare classes the most accuracy."
                " The results by site and by --group show it, where the noise allows."
            ),
        ),
    ]


def _command(run: RunReport) -> Command:
    if (parties := run.description.federation) and parties.role != "owner":
        return Command("fldp-audit run STUDY.toml --coordinator COORDINATOR --out DIR")
    words = ["fldp-audit", "run", "--data", run.description.data, "--model", run.description.model]
    for name, value in run.description.options.items():
        for each in value if isinstance(value, list) else [value]:
            words += [flag(name)] if each is True else [flag(name), str(each)]
    return Command(shlex.join([*words, "--out", "DIR"]))


def method_facts(run: RunReport) -> list[tuple[str, str]]:
    about, plan, names = run.description, run.plan, [code.name for code in run.training.codes]
    more = f", and {len(names) - _MOST_COLUMNS:,} more" if len(names) > _MOST_COLUMNS else ""
    inputs = (
        f"the columns {', '.join(names[:_MOST_COLUMNS])}{more}"
        if names
        else f"arrays of shape {run.schema.record_shape}"
    )
    if run.schema.encoder:
        inputs += f", through the fixed encoder {run.schema.encoder.name}"
    return [
        (
            "Data",
            (
                f"{about.data}, at {counted(len(plan.clients), 'site')}. The model predicts"
                f" {run.schema.task.describe()} from {inputs}."
            ),
        ),
        (
            "Released",
            (
                f"The model {about.model}, with {run.training.parameters:,} trained parameters, and"
                " how its inputs are encoded."
            ),
        ),
        (
            "Training",
            (
                f"FedAvg, with {run.schema.task.own_loss or f'the {run.schema.task.loss_name} loss'}."
                f" {plan.mechanism.describe_optimiser()} The server's learning rate is"
                f" {plan.server_learning_rate:g}. {plan.server.describe() if plan.server else ''}"
            ),
        ),
        ("Run", f"{about.run_id}, started {about.started}."),
        ("Versions", ", ".join(f"{name} {version}" for name, version in about.versions.items())),
        ("To repeat this trial" if plan.tuning else "To repeat it", _command(run)),
        (
            "To check it",
            (
                "Write this report with --format json, and run fldp-audit recheck on that file. A"
                " repeat draws new noise and spends privacy again."
            ),
        ),
    ]


def statement(run: RunReport) -> Iterator[Block]:
    yield Heading("The guarantee in full" if run.analysis else "The run in full", new_page=True)
    yield Facts((guarantee_facts(run, run.analysis) if run.analysis else []) + method_facts(run))
    yield Heading("Stated by the data curator")
    given = {
        label: getattr(run.description.disclosure, name) for name, label in _DISCLOSURES.items()
    }
    if any(given.values()):
        yield Facts([(label, Note(text)) for label, text in given.items() if text])
    if missing := [label.lower() for label, text in given.items() if not text]:
        yield Paragraph(
            f"Not stated: {'; '.join(missing)}. They go under [disclosure] in the study file.",
            small=True,
        )
