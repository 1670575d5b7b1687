"""What privacy and federation cost. These models are scored and then discarded."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fldp_audit.auditing.owned_run import OwnedRun
from fldp_audit.common.progress import Progress
from fldp_audit.federation.preprocessing import binnings_for, refined
from fldp_audit.federation.transcript import evenly
from fldp_audit.findings import Baseline, Baselines
from fldp_audit.models.architecture import Architecture
from fldp_audit.privacy.plan import Plan
from fldp_audit.schema import Codes
from fldp_audit.sites import counting
from fldp_audit.sites.local_training import LocalTraining, Replicas

_MOST_SITES = 16
_FEWEST_STEPS_ALONE = 60


def _exact_codes(run: OwnedRun, plan: Plan, codes: Codes) -> Codes:
    rows = np.concatenate(run.holdings.split.members)
    weights = run.holdings.row_weights(rows, plan.sites_per_person)
    for number in range(plan.preprocessing.passes if plan.preprocessing else 0):
        binnings = binnings_for(codes, number)
        counts = counting.histograms(run.holdings.dataset, rows, weights, binnings)
        codes = refined(codes, binnings, counts, noise_std=0.0, total=float(weights.sum()))
    return codes


def train_baselines(
    run: OwnedRun, plan: Plan, architecture: Architecture, progress: Progress
) -> Baselines:
    """The same model and rows under `plan`, which has no privacy: together, and at each site alone."""
    holdings, training, private = run.holdings, run.training, run.plan.mechanism.clip_norm
    if private:
        codes = _exact_codes(run, plan, architecture.schema.columns)
        training = LocalTraining(plan, architecture.trainer(codes), holdings.records(codes))
    trainer, plan = training.trainer, training.plan
    start = trainer.layout.weights_of(trainer.model)
    features, labels = training.records.take(torch.from_numpy(holdings.split.test).to(start.device))

    def score(weights: Tensor) -> float:
        outputs = trainer.predict(weights[None], features)[0]
        return run.task.metrics(outputs, labels)[run.task.headline]

    together = run.final
    if private:
        federation, together = Replicas(training, holdings.trained), start
        for index in range(plan.rounds):
            together = federation.round(together[None], index)[0]
            progress("Training without privacy", index + 1, plan.rounds, "")

    sites = np.array(evenly(_MOST_SITES, len(plan.clients)))
    cohort = training.cohort([holdings.trained[k] for k in sites], sites)
    cohort = replace(cohort, steps=np.maximum(cohort.steps * plan.rounds, _FEWEST_STEPS_ALONE))
    alone: dict[int, float] = {}
    for models, updates in training.updates(start, cohort, sites):
        for site, update in zip(sites[models].tolist(), updates, strict=True):
            alone[site] = score(start + update)
        progress("Training each site alone", len(alone), len(sites), "")
    names = holdings.names
    return Baselines(score(together), [Baseline(names[k], alone[k]) for k in sorted(alone)])
