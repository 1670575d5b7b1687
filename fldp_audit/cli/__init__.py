"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import atexit
import gc
import os

from fldp_audit.cli import (
    accounting,
    attacking,
    auditing,
    cohorts,
    experiments,
    federation,
    predicting,
    reporting,
    training,
    verifying,
)
from fldp_audit.cli.frame import Program

# Torch's idle threads spin for so long that a busy machine makes a run several times slower.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
# Imports make a million objects that stay. Python would search them for garbage again and again,
# and once more as it ends.
gc.set_threshold(50_000)
atexit.register(gc.freeze)

main = Program(
    "fldp-audit",
    help=(
        "Train with federated differential privacy, attack the result, and report what privacy"
        " there is."
    ),
    commands=[
        training.run,
        training.train,
        predicting.predict,
        training.init,
        training.check,
        training.sweep,
        cohorts.cohort,
        federation.site,
        federation.coordinator,
        auditing.audit,
        verifying.verify,
        attacking.attack,
        reporting.report,
        reporting.recheck,
        reporting.upgrade,
        accounting.epsilon,
        accounting.calibrate,
        accounting.compare,
        experiments.survey,
        experiments.experiment,
    ],
)
