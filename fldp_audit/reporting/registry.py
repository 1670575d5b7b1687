"""A run as a record for the OpenDP deployments registry.

It follows the schema in opendp/deployments-registry-data at commit c1d3d309.
"""

import re
from dataclasses import replace
from typing import Any

import yaml

from fldp_audit.common.errors import Refusal
from fldp_audit.presentation.plain_text import visible_lines
from fldp_audit.presentation.rounding import rounded_up
from fldp_audit.reporting.federation import who_held_the_rows
from fldp_audit.reporting.first_page import banners, conditions, not_covered
from fldp_audit.reporting.markup import markdown_text
from fldp_audit.reporting.report import Report, RunReport
from fldp_audit.reporting.statement import guarantee_facts, method_facts

_NOT_STATED = "Not stated"
_SECTORS = "Technology", "Healthcare", "Education", "Government", "Energy", "Finance"


class _Paragraphs(str):
    """Written as a block, which a person can edit."""


yaml.SafeDumper.add_representer(
    _Paragraphs,
    lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", str(text), style="|"),
)


def _text(*parts: str | None) -> str:
    paragraphs = ("\n".join(visible_lines(part or "")) for part in parts)
    return "\n\n".join(filter(None, paragraphs)) or _NOT_STATED


def _escaped(value: Any) -> Any:
    """The registry shows its strings as Markdown, and users' text must stay text."""
    if isinstance(value, dict):
        return {key: _escaped(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    if not isinstance(value, str):
        return value
    text = "\n".join(markdown_text(line.strip()) for line in value.split("\n"))
    return _Paragraphs(text) if "\n" in text else text


def _only_run(report: Report) -> RunReport:
    if len(report.runs) > 1:
        raise Refusal(
            f"A registry record describes one run, not {len(report.runs)}. Name only one."
        )
    (run,) = report.runs
    if run.analysis is None:
        raise Refusal("This run has no privacy guarantee, so there is nothing to register.")
    if report.verdict == "violation":
        raise Refusal(
            "The audit found a violation, so this run's guarantee must not be registered."
        )
    return replace(run, measurements=None)


def _basic(run: RunReport, description: str, day: str) -> dict[str, Any]:
    about, given = run.description, run.description.disclosure
    sector = (given.sector or "").strip().capitalize()
    return {
        "name": _text(given.title or f"{about.model} on {about.data}"),
        "data_curators": [_text(given.organisation)],
        "description": description,
        "intended_use": _text(given.purpose),
        "data_product_type": "Machine learning model",
        "data_product_region": _text(given.region),
        "publication_date": day,
    } | ({"data_product_sector": sector} if sector in _SECTORS else {})


def _deployment(run: RunReport, day: str) -> dict[str, Any]:
    assert run.analysis
    given, facts = run.description.disclosure, dict(guarantee_facts(run, run.analysis))
    facts |= method_facts(run)

    def said(*names: str) -> str:
        return _text(*map(facts.get, names))

    def labelled(*names: str) -> str:
        return _text(*(f"{name}: {facts[name]}" for name in names if name in facts))

    return {
        "basic": _basic(run, said("Released", "Data"), day),
        "dp_flavor": {
            "name": "Approximate DP",
            "data_domain": _text(facts["Data"], f"Data collection: {_text(given.data_source)}"),
            "unprotected_quantities": _text(*not_covered(run), facts["Side channels"]),
        },
        "privacy_loss": {
            "privacy_unit": said("Unit of privacy"),
            "privacy_unit_description": said("Adjacency"),
            "privacy_parameters": {
                "epsilon": float(rounded_up(run.analysis.epsilon, 4)),
                "delta": float(rounded_up(run.plan.delta)),
            },
            "privacy_parameters_description": _text(
                said("Kind of guarantee", "Privacy loss", "As Gaussian DP", "Weaker observers"),
                *conditions(run),
            ),
        },
        "deployment_model": {
            "model_name": "Federated",
            "model_name_description": _text(who_held_the_rows(run), facts["Participation"]),
            "actors": _text(
                facts["Trust model"], f"Who receives the model: {_text(given.recipients)}"
            ),
            "release_type": "One release",
            "release_type_description": _text(
                said("Released", "Earlier run"),
                f"Earlier releases: {_text(given.earlier_releases)}",
            ),
            "data_source_type": "Static",
            "access_type": "Non-interactive",
        },
        "accounting": {
            "post_processing": said("Query model"),
            "composition": labelled("Accountant", "Independent check", "Evaluation"),
        },
        "implementation": {
            "preprocessing_and_hyperparameter_tuning": _text(
                said("Preprocessing", "Tuning"), f"Tuning on this data: {_text(given.tuning)}"
            ),
            "mechanisms": _text(
                labelled("Mechanism", "Training", "Randomness", "Versions"),
                f"Security and access control: {_text(given.security)}",
            ),
            "justification": _text(given.justification),
        },
        "administrative": {
            "registry_authors": [_text(given.contact or given.organisation)],
            "sources": (
                f"The report of fldp-audit on run {run.description.run_id}, whose model has the"
                f" SHA-256 {run.model_sha256}."
            ),
            "notes": _text(
                *(f"{each.title}. {each.text}" for each in banners(run)),
                "The publication date is the day on which this record was written.",
            ),
        },
    }


def render_registry(report: Report) -> str:
    """Of the edition that may be published."""
    run = _only_run(report)
    about = run.description
    words = re.findall("[a-z0-9]+", f"{about.disclosure.title or 'run'} {about.run_id[:8]}".lower())
    record = {
        "url_slug": "-".join(words),
        "status": "Draft",
        "tier": 3 if about.disclosure.justification else 2,
        "deployment": _escaped(_deployment(run, report.written)),
    }
    return str(yaml.safe_dump(record, sort_keys=False, allow_unicode=True, width=100))
