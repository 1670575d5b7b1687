"""What privacy and federation cost in accuracy. These models are scored and then discarded."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from fldp_audit.auditing.evidence import FinishedRun
from fldp_audit.auditing.findings import Baseline, Baselines
from fldp_audit.common.arrays import Indices
from fldp_audit.common.progress import Progress
from fldp_audit.federation.planning import make_plan
from fldp_audit.federation.rounds import Federations, cohort_of
from fldp_audit.federation.setup import Workbench
from fldp_audit.federation.watching import evenly

_MOST_SITES = 16
_FEWEST_STEPS_ALONE = 60


def train_baselines(run: FinishedRun, progress: Progress) -> Baselines:
    """The same model, rows and rounds without privacy, together and at each site alone."""
    setup, private = run.bench.setup, run.plan.clip_norm is not None
    # A learning rate that was chosen for clipped gradients does not suit plain ones.
    rates: dict[str, Any] = {"learning_rate": None, "server_learning_rate": None} if private else {}
    study = replace(
        setup.study,
        epsilon=None,
        noise_multiplier=None,
        stop_at_epsilon=None,
        no_privacy=True,
        rounds=run.plan.rounds if setup.study.stop_at_epsilon else setup.study.rounds,
        dropout_rate=0.0,
        **rates,
    )
    plan = make_plan(study, setup.shape, setup.unit)
    bench = Workbench.of(setup, plan, setup.preprocess(plan))
    start, held_out = bench.initial_weights(), bench.held_out()

    federation, together = (
        Federations(bench.clients, setup.holdings),
        start[None] if private else run.final[None],
    )
    for index in range(plan.rounds if private else 0):
        together = federation.round(together, index)
        progress("Training without privacy", index + 1, plan.rounds, "")

    sites = np.array(evenly(_MOST_SITES, len(plan.clients)))
    cohort = cohort_of(plan, [setup.holdings[k] for k in sites], sites)
    cohort = replace(cohort, steps=np.maximum(cohort.steps * plan.rounds, _FEWEST_STEPS_ALONE))
    alone: dict[int, float] = {}

    def receive(models: Indices, updates: Tensor) -> None:
        for model, update in zip(models, updates, strict=True):
            alone[sites[model]] = bench.score((start + update)[None], held_out)[0]
        progress("Training each site alone", len(alone), len(sites), "")

    bench.clients.send(start, cohort, sites, receive)
    return Baselines(
        bench.score(together, held_out)[0],
        [Baseline(plan.clients[k].name, alone[k]) for k in sorted(alone)],
    )
