"""From format 1 to format 2, on plain JSON. Folders and reports both go through `run`.

Format 1 kept exact measurements and every site's name in `shared/`. Here they are parted from what
may be published.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fldp_audit.schema.codes import HASHED_SLOTS
from fldp_audit.schema.schema import fewest_units, numbered
from fldp_audit.store.files import damaged, read_json
from fldp_audit.study import AuditOptions
from fldp_audit.study.options import BUILT_IN_DATA

Json = dict[str, Any]

ORIGINALS = "private/format-1"  # where an upgrade keeps the old files

_MALFORMED = KeyError, TypeError, IndexError, AttributeError, ValueError
_STANDING = "An earlier audit of this run found a violation."


class Migrated(NamedTuple):
    """The files of format 2, by name."""

    shared: dict[str, Json]
    private: dict[str, Json]


def _published_names(old: Json, is_public: bool) -> dict[str, str]:
    clients = old["clients"]
    protects = old["clip_norm"] is not None and not is_public
    needed = fewest_units(sum(each["units"] for each in clients)) if protects else 0
    names = [e["name"] if e["units"] >= needed else numbered(k) for k, e in enumerate(clients)]
    if len(set(names)) < len(names):
        names = list(map(numbered, range(len(names))))
    return dict(zip((each["name"] for each in clients), names, strict=True))


def _plan(old: Json, names: Mapping[str, str], seed: int) -> Json:
    mechanism = {key: old[key] for key in ("learning_rate", "momentum", "clip_norm")}
    mechanism |= {"type": "dp-sgd"}
    if old["local_work"]:
        mechanism |= old["local_work"] | {"type": "clipped-updates"}
    counts = old["preprocessing"]
    return old | {
        "trust": {"type": old["trust"], "colluders": old["colluders"], "dropouts": old["dropouts"]},
        "mechanism": mechanism,
        "clients": [each | {"name": names[each["name"]]} for each in old["clients"]],
        "preprocessing": counts and counts | {"passes": counts["steps"]},
        "seed": seed,
    }


def _account(old: Json, names: Mapping[str, str]) -> Json:
    spent = old["spent"]
    event = spent["each_round"] | {"type": "sampled-gaussian"}
    charges = [{"purpose": "training", "event": event, "count": spent["rounds"]}]
    if counts := spent["preprocessing"]:
        event = {"type": "gaussian", "noise_multiplier": counts["noise_multiplier"]}
        charges.insert(0, {"purpose": "preprocessing", "event": event, "count": counts["steps"]})
    return {"client": names[old["client"]], "trained": {"charges": charges}}


def columns(codes: list[Json]) -> Json:
    """The schema's part on columns, from the codes that the run ended up with."""
    blind: Json = {"estimated": False, "range": None, "flags_missing": False, "buckets": []}
    declared = [e | blind | {"shared_slots": HASHED_SLOTS} if e["estimated"] else e for e in codes]
    return {"columns": declared, "record_shape": [len(codes)]} if codes else {}


def _schema(about: Json, plan: Json, training: Json | None, is_public: bool) -> Json:
    """An unfinished run did not store its records' shape. That is filled in when it goes on."""
    given = {name for name, value in about["options"].items() if value}
    return {
        "task": {"type": "classification", "label": about["label"], "classes": about["classes"]},
        "unit": plan["unit"],
        "clients": plan["clients"],
        "record_shape": training["input_shape"] if training else [],
        "sites_per_person": plan["sites_per_person"],
        "public_data": is_public,
        "clients_are_sites": given & {"client_column", "clients", "partition"} == {"client_column"},
    } | columns(training["codes"] if training else [])


def history(old: list[Json]) -> list[Json]:
    return [
        {"round": each["round"], "metrics": {"accuracy": each["accuracy"], "loss": each["loss"]}}
        for each in old
    ]


def _audit(old: Json, names: Mapping[str, str]) -> tuple[Json, Json]:
    """The publishable part, and the part on real rows."""
    findings = [e | {"client": e["client"] and names[e["client"]]} for e in old["findings"]]
    checks = old["checks"]
    for name, shown in names.items():  # a failed check names its client
        checks = [e | {"summary": e["summary"].replace(repr(name), repr(shown))} for e in checks]
    public = old | {
        "findings": [each for each in findings if each["family"] == "canary"],
        "checks": checks,
        "skipped": [],
        "baselines": None,
    }
    if "violation" in old["earlier_verdicts"] and old["verdict"] != "violation":
        public |= {"verdict": "violation", "summary": _STANDING, "earlier_problems": [_STANDING]}
    if baselines := old["baselines"]:
        alone = [each | {"score": each["accuracy"]} for each in baselines["sites_alone"]]
        baselines = baselines | {"sites_alone": alone}
    on_rows = [each for each in findings if each["family"] != "canary"]
    return public, {"findings": on_rows, "skipped": old["skipped"], "baselines": baselines}


def run(old: Mapping[str, Json], *, is_public: bool) -> Migrated:
    """From the JSON files of a format 1 `shared/`, by name."""
    about, training = old["run.json"]["description"], old.get("training.json")
    names = _published_names(old["run.json"]["plan"], is_public)
    plan = _plan(old["run.json"]["plan"], names, about["options"].get("seed", 0))
    options = {k: value for k, value in about["options"].items() if k not in AuditOptions.names()}
    day = about["started"][: len("YYYY-MM-DD")]
    manifest = {
        "description": about | {"options": options, "first_format": 1, "started": day},
        "schema": _schema(about, plan, training, is_public),
        "plan": plan,
        "format": 2,
    }
    new = Migrated({"run.json": manifest}, {})
    if training is None:
        return new
    measured = new.shared if is_public else new.private
    accounts = [_account(each, names) for each in old["ledger.json"]["accounts"]]
    new.shared["ledger.json"] = old["ledger.json"] | {"accounts": accounts}
    new.shared["training.json"] = training | {"held_out_tallies": None}
    measured["measurements.json"] = {
        "test_rows": training["test_rows"],
        "site_names": list(names),
        "history": history(training["history"]),
    }
    for name in (name for name in old if name.startswith("audit")):
        new.shared[name], measured[name.replace("audit", "attacks")] = _audit(old[name], names)
    return new


def folder(shared: Path) -> Migrated:
    """After an upgrade that was cut short, the old files are among the originals."""
    is_public = False  # `shared/` alone cannot tell the built-in "heart" from a user's own
    with suppress(OSError, *_MALFORMED):
        if (shared.parent / ORIGINALS).is_dir():
            shared = shared.parent / ORIGINALS / "shared"
        is_public = (
            read_json(shared.parent / "private/study.json")["study"]["data"] in BUILT_IN_DATA
        )
    old = {path.name: read_json(path) for path in shared.glob("*.json")}
    try:
        return run(old, is_public=is_public)
    except _MALFORMED as problem:
        raise damaged(shared, repr(problem)) from problem


def _run_report(old: Json) -> Json:
    files = {"run.json": old, "ledger.json": old["ledger"], "training.json": old["training"]}
    new = run(files | ({"audit.json": old["audit"]} if old["audit"] else {}), is_public=False)
    both, manifest = new.shared | new.private, new.shared["run.json"]
    published = (each["name"] for each in manifest["plan"]["clients"])
    names = dict(zip(both["measurements.json"]["site_names"], published, strict=True))
    audit, analysis = both.get("audit.json"), old["analysis"]
    if audit:
        attacks = both["attacks.json"]
        audit = audit | attacks | {"findings": audit["findings"] + attacks["findings"]}
    return manifest | {
        "ledger": both["ledger.json"],
        "guarantees": [
            each | {"client": names[each["client"]], "held_out_epsilon": 0.0}
            for each in old["guarantees"]
        ],
        "analysis": analysis and analysis | {"worst_client": names[analysis["worst_client"]]},
        "training": both["training.json"],
        "quality": None,
        "audit": audit,
        "measurements": both["measurements.json"],
    }


def report(old: Json) -> Json:
    """A format 1 report holds exact measurements, so it is a confidential edition."""
    runs = [_run_report(each) for each in old["runs"]]
    return old | {"format": 2, "edition": "confidential", "disjoint": False, "runs": runs}
