"""Train with federated differential privacy, attack the result, and report what privacy there is."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fldp_audit.common.errors import Failure, Refusal

if TYPE_CHECKING:
    from fldp_audit.api import Run, audit, check, load_estimator, load_model, predict, run, train
    from fldp_audit.api.sweeping import sweep
    from fldp_audit.api.upgrading import upgrade
    from fldp_audit.api.verifying import assert_private, verify
    from fldp_audit.engine.batch_norm import replace_batch_norm
    from fldp_audit.external import Exposure, attack
    from fldp_audit.flower.recorder import UpdateRecorder
    from fldp_audit.operating.joining import init_coordinator, init_site, pin_cards
    from fldp_audit.operating.serving import serve_site, serve_superlink
    from fldp_audit.operating.studies import approve_study, refuse_study, show_site
    from fldp_audit.reporting import recheck, write_report
    from fldp_audit.store.balances import init_cohort, show_cohort
    from fldp_audit.study import Study
    from fldp_audit.surveys import survey

# Loaded on first use, so that the accountants and `--help` never wait for torch.
_HOMES = {
    "Run": "api",
    "audit": "api",
    "check": "api",
    "load_estimator": "api",
    "load_model": "api",
    "predict": "api",
    "run": "api",
    "train": "api",
    "assert_private": "api.verifying",
    "verify": "api.verifying",
    "replace_batch_norm": "engine.batch_norm",
    "Exposure": "external",
    "attack": "external",
    "UpdateRecorder": "flower.recorder",
    "recheck": "reporting",
    "write_report": "reporting",
    "Study": "study",
    "survey": "surveys",
    "sweep": "api.sweeping",
    "init_cohort": "store.balances",
    "show_cohort": "store.balances",
    "upgrade": "api.upgrading",
    "init_site": "operating.joining",
    "init_coordinator": "operating.joining",
    "pin_cards": "operating.joining",
    "show_site": "operating.studies",
    "approve_study": "operating.studies",
    "refuse_study": "operating.studies",
    "serve_site": "operating.serving",
    "serve_superlink": "operating.serving",
}

__all__ = [
    "Exposure",
    "Failure",
    "Refusal",
    "Run",
    "Study",
    "UpdateRecorder",
    "approve_study",
    "assert_private",
    "attack",
    "audit",
    "check",
    "init_cohort",
    "init_coordinator",
    "init_site",
    "load_estimator",
    "load_model",
    "pin_cards",
    "predict",
    "recheck",
    "refuse_study",
    "replace_batch_norm",
    "run",
    "serve_site",
    "serve_superlink",
    "show_cohort",
    "show_site",
    "survey",
    "sweep",
    "train",
    "upgrade",
    "verify",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
